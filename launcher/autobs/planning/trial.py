"""One short run of the script, and what it shows on its own. `search/outcomes.py` reads it beside the others."""

import enum
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from autobs.core.arguments import Setting
from autobs.core.oom import Cause
from autobs.core.protocol import Climb, Failure, Moment, Report, Resource, Stage, TrialConfig
from autobs.core.search import Result
from autobs.planning.candidate import Candidate, Role

Item = TypeVar("Item")

# No early end of an epoch explains these errors.
_CERTAIN_BUG = r"(Import|ModuleNotFound|Syntax|Attribute)Error(?!: 'NoneType')"
_NO_STEP = Failure(Cause.OTHER, "it took no optimizer step")


class Verdict(enum.Enum):
    """How a trial ended."""

    FITS = enum.auto()
    TOO_LARGE = enum.auto()
    AMBIGUOUS = enum.auto()  # It was too large only if a smaller size passes.
    TIMEOUT = enum.auto()
    NO_STEP = enum.auto()
    ERROR = enum.auto()


@dataclass(frozen=True)
class Trial:
    """The facts of one trial. The runner only records them, and the verdict follows from them here."""

    candidate: Candidate | None  # None for the script as it was written.
    report: Report  # Of all ranks together.
    stalled: bool = False  # It was ended because it made no progress.
    seconds: float = 0.0
    ranks: int = 1
    output: str = ""  # The end of what the failing rank printed.
    log: str = ""  # Where all of its output is kept.
    notes: tuple[str, ...] = ()  # The runner's warnings.

    @property
    def verdict(self) -> Verdict:
        failure = self.report.failure
        if failure is None or self.late_failure:
            return Verdict.FITS if self.report.steps else Verdict.NO_STEP
        if self.stalled:
            return Verdict.TIMEOUT
        if failure.cause.too_large:
            return Verdict.TOO_LARGE
        return Verdict.AMBIGUOUS if failure.cause is Cause.AMBIGUOUS else Verdict.ERROR

    @property
    def tests(self) -> Role | None:
        """The role whose setting it was to find, if it was an experiment."""
        return self.candidate.tests if self.candidate else None

    def given(self, setting: Setting) -> float | None:
        """The value that its command gave to `setting`, if it was edited."""
        edit = self.candidate.edit_of(setting) if self.candidate else None
        return edit.value if edit else None

    def changes(self, setting: Setting) -> bool:
        return bool(self.candidate and self.candidate.factor_of(setting) != 1)

    @property
    def is_spoilt(self) -> bool:
        """Whether it was an experiment that failed, perhaps for a change of a setting that has another role."""
        is_for_its_size = self.tests is Role.LR and self.is_rejected
        return self.tests is not None and self.verdict is Verdict.ERROR and not is_for_its_size

    @property
    def fits(self) -> bool:
        return self.verdict is Verdict.FITS

    @property
    def is_complete(self) -> bool:
        """Whether it went as far as it meant to. If its climb ended it, it may have met no evaluation yet."""
        return not (self.report.climb.feeding or self.report.climb.failure)

    @property
    def maybe_too_large(self) -> bool:
        return self.verdict in (Verdict.TOO_LARGE, Verdict.AMBIGUOUS, Verdict.TIMEOUT)

    @property
    def failure(self) -> Failure:
        """Why it did not fit. For a trial that fits, the failure is empty."""
        if self.verdict is Verdict.NO_STEP:
            return _NO_STEP
        return self.report.failure if self.report.failure and not self.fits else Failure(Cause.OTHER, "")

    @property
    def warnings(self) -> tuple[str, ...]:
        # These say nothing about the real run. A script that calls next() on an endless loader does not expect its end.
        is_ours = self.tests is Role.STEPS or self.report.timeline.is_counting or "StopIteration" in self._excuse
        excuses = (self._excuse,) if self._excuse and self.fits and not is_ours else ()
        return (*self.notes, *excuses, *self.report.missing_hooks)

    @property
    def lacked(self) -> Resource:
        """What a trial that was too large had too little of."""
        says_shared = re.search(r"/dev/shm|shared memory|Bus error", self.failure.summary)
        return Resource.SHARED_MEMORY if says_shared else self.failure.resource

    @property
    def runs_copies(self) -> bool:
        """Whether its ranks trained apart from each other, on the CPU or on the same GPU."""
        report, gpus = self.report, self.report.gpus_used
        if self.ranks == 1 or report.has_process_group:
            return False
        has_started = report.stage is not Stage.STARTING or self.verdict is Verdict.TOO_LARGE
        return has_started and len(set(gpus)) < len(gpus) if gpus else report.steps > 0

    @property
    def replicas(self) -> int:
        """The ranks that train on different data. Under tensor or pipeline parallelism, several share a batch."""
        report, keys = self.report, self.report.data_keys
        distinct = len(set(keys)) if len(keys) == self.ranks and all(keys) else 0
        found = max(distinct, report.ddp_ranks)
        return found if report.has_process_group and found and self.ranks % found == 0 else self.ranks

    @property
    def is_rejected(self) -> bool:
        """Whether the script itself turned down the size. BatchNorm does so for a batch of one, also a last one."""
        is_single = "more than 1 value per channel" in self.failure.summary
        is_checked = self.wants_a_divisor and not self.late_failure
        return is_checked or (is_single and (self.candidate is not None or self.report.steps > 0))

    @property
    def wants_a_divisor(self) -> bool:
        """Whether the script's own check says that the size must divide, or be a multiple of, a number."""
        failure = self.report.failure
        if self.candidate is None or not failure or failure.cause is not Cause.OTHER:
            return False
        asserted = re.search(r"^\s*assert .*\w\)* ?% ?\(*\w.*\n[ ^~]*\n?Assert", failure.traceback, re.M)
        said = f"{failure.summary}\n{'' if failure.traceback else self.output[-300:]}"
        return bool(asserted or re.search(r"(?i)divisible|divisor|divide\b(?! by zero)|multiple of", said))

    @property
    def late_failure(self) -> Failure | None:
        """An error or a hang that came after its steps. Only other trials tell if the size or the trial caused it."""
        report, failure = self.report, self.report.failure
        if self.stalled:
            return failure if report.settled else None
        if not failure or failure.cause is not Cause.OTHER or re.match(_CERTAIN_BUG, failure.summary):
            return None
        # A large size may come to the end of an epoch by itself.
        is_at_end = bool(self.candidate and report.steps and (report.has_ended_epoch or report.short_batch_of))
        return failure if report.was_cut or is_at_end else None

    @property
    def ending(self) -> str:
        """Equal for trials that ended alike, whatever the numbers in their errors."""
        if self.stalled or self.report.was_abandoned:
            return "no end"
        climb = self.report.climb
        failure = self.report.failure or (None if climb.feeding else climb.failure)  # After it, the size was its own.
        return re.sub(r"\d[\d.e+-]*", "N", failure.summary) if failure else ""

    @property
    def hint_for_hosts(self) -> str:
        """For a trial that has failed, perhaps for want of a server's answer."""
        hosts = self.report.held_hosts
        return bool(hosts) * (
            f"trials change nothing on a server, so what the script sent to {', '.join(hosts)} got no real answer; "
            f"if it needs one, and each trial may really send that, add --allow-host {' --allow-host '.join(hosts)}"
        )

    @property
    def _excuse(self) -> str:
        """The warning for a late failure that is not the size's fault."""
        if not (failure := self.late_failure):
            return ""
        because_of_us = ", perhaps only because a trial cut an epoch or an interval short"
        if self.stalled:
            return f"the script hung{because_of_us}"
        place = "".join(f" ({frame})" for frame in re.findall(r'File ".*", line \d+', failure.traceback)[-1:])
        why = f"; {failure.hint}" if failure.hint else because_of_us
        if self.report.short_batch_of and not failure.hint:
            why = ", on the short last batch of an epoch"
        why += f"; {self.hint_for_hosts}" if self.report.held_hosts else ""
        return f"the script failed after its steps with {failure.summary}{place}{why}"


TrialRunner = Callable[[Candidate | None, TrialConfig], Trial]
"""Runs a candidate: on this node, on all nodes, or faked in a test."""


def merge(reports: Sequence[Report], lead: Report) -> Report:
    """One report for the job: what `lead` saw, with the fullest memory and the slowest steps of any rank."""
    memories = [report.memory for report in reports if report.memory]
    scans = [report.scan for report in reports if report.scan]
    fullest = max(memories, key=lambda memory: memory.load, default=None)
    lead_ran_short = lead.failure and lead.failure.cause is not Cause.OTHER
    return replace(
        lead,
        settings=max((report.settings for report in reports), key=len),
        loader=lead.loader or next((report.loader for report in reports if report.loader), None),
        memory=lead.memory if lead_ran_short and lead.memory else fullest,
        step_seconds=_slowest(reports),
        batch_seconds=max(report.batch_seconds for report in reports),
        climb=_merge_climbs([report.climb for report in (lead, *reports) if report.climb.has_begun]),
        scan=max(scans, key=lambda scan: scan.seen, default=None),
        missing_hooks=_union(report.missing_hooks for report in reports),
        sources=_union(report.sources for report in reports),
        files_read=_union(report.files_read for report in reports),
        weight_files=_union(report.weight_files for report in reports),
        files_written=_union(report.files_written for report in reports),
        strays=_union(report.strays for report in reports),
        closed_configs=_union(report.closed_configs for report in reports),
        held_hosts=_union(report.held_hosts for report in reports),
        has_process_group=any(report.has_process_group for report in reports),
        data_keys=tuple(key for report in reports for key in report.data_keys),
        gpus_used=tuple(gpus for report in reports for gpus in report.gpus_used),
        created_kept_paths=_union(report.created_kept_paths for report in reports),
        resumed=any(report.resumed for report in reports),
        read_stdin=any(report.read_stdin for report in reports),
        evaluated=any(report.evaluated for report in reports),
        still_rising=any(report.still_rising for report in reports),
        evaluation_varies=any(report.evaluation_varies for report in reports),
        ran_periodic_work=any(report.ran_periodic_work for report in reports),
        was_abandoned=any(report.was_abandoned for report in reports),
        untested=_union(report.untested for report in reports),
        largest_input=max(report.largest_input for report in reports),
        last_news=Moment.latest([report.last_news for report in reports]),
        shards=_union(report.shards for report in reports),
        was_cut=any(report.was_cut for report in reports),
    )


def _union(groups: Iterable[Sequence[Item]]) -> tuple[Item, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


def _slowest(ranks: Sequence[Report | Result]) -> tuple[float, ...]:
    return tuple(map(max, zip(*(rank.step_seconds for rank in ranks), strict=False)))


def _merge_climbs(climbs: Sequence[Climb]) -> Climb:
    """For each size, the fullest and the slowest rank count."""

    def worst(results: Sequence[Result]) -> Result:
        return replace(max(results, key=lambda each: (not each.fits, each.load or 0)), step_seconds=_slowest(results))

    failures = [each.failure for each in climbs if each.failure]
    return Climb(
        rungs=tuple(map(worst, zip(*(each.rungs for each in climbs), strict=False))),
        timings=tuple(map(worst, zip(*(each.timings for each in climbs), strict=False))),
        feeding=max((each.feeding for each in climbs), default=0),
        failure=min(failures, key=lambda failure: failure.is_peer_failure, default=None),
        samples=max((each.samples for each in climbs), default=0),
        was_early=any(each.was_early for each in climbs),
    )
