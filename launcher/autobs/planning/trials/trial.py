"""A trial: one short run of the user's script, and what it shows on its own.

`search/outcomes.py` reads it beside the other trials.
"""

import enum
import itertools
import re
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from autobs.core import demand
from autobs.core.arguments import Setting
from autobs.core.observations import Failure, Stage, Step
from autobs.core.oom import Cause
from autobs.core.phases import Phase
from autobs.core.protocol import TrialConfig
from autobs.core.report import Report
from autobs.core.speed import WORTHWHILE_WAIT
from autobs.planning.candidate import Candidate, Role
from autobs.planning.trials import accumulation, counters
from autobs.planning.trials.curves import Curve, curve_of

# Ending an epoch early cannot cause these errors. It can leave a variable None, so that AttributeError is excepted.
_CERTAIN_BUG = r"(Import|ModuleNotFound|Syntax|Attribute)Error(?!: 'NoneType')"
# A shorter wait for a batch does not count. Passing a batch between processes takes about a third of this.
_LEAST_WAIT_SECONDS = 0.003
_NO_STEP = Failure(Cause.OTHER, "it took no optimizer step")


class Verdict(enum.Enum):
    """How a trial ended."""

    FITS = enum.auto()
    TOO_LARGE = enum.auto()
    AMBIGUOUS = enum.auto()  # The failure counts as a size that is too large only if a smaller size passes.
    TIMEOUT = enum.auto()
    NO_STEP = enum.auto()
    ERROR = enum.auto()


@dataclass(frozen=True)
class Trial:
    """The facts of one trial. The runner only records them, and the verdict follows from them here."""

    candidate: Candidate | None  # None for the script as it was written.
    report: Report  # The merged report of all ranks.
    stalled: bool = False  # The trial was ended because it made no progress.
    seconds: float = 0.0
    start_seconds: float = 0.0  # The time that the real run would take until its first step is over.
    ranks: int = 1
    output: str = ""  # The end of what the failing rank printed.
    log: str = ""  # The path at which all of the trial's output is kept.
    notes: tuple[str, ...] = ()  # The runner's warnings.
    config: TrialConfig = field(default_factory=TrialConfig)

    @cached_property
    def accumulation(self) -> accumulation.Counted:
        return accumulation.count(self.report.steps)

    @cached_property
    def curves(self) -> tuple[Curve, ...]:
        return tuple(
            curve_of(index, group, self.report.steps) for index, group in enumerate(self.report.optimizer.groups)
        )

    @cached_property
    def step_counts(self) -> tuple[counters.StepCount, ...]:
        return tuple(counters.step_counts(self.report, self.accumulation.batches or 1))

    @property
    def sure_batch_size(self) -> int | None:
        """The batch size of a DataLoader whose batches have one size. An input's first dimension could be anything."""
        loader = self.report.data.loader
        return loader.batch_size if loader and not loader.is_uneven else None

    @property
    def timed_steps(self) -> list[Step]:
        """The timed steps with no other work in them, or all of them if an epoch or the run is too short."""
        steps = [step for step in self.report.steps if step.is_timed]
        steps = steps or [step for step in self.report.steps if step.phase is Phase.WATCH]
        return [step for step in steps if not (step.opens_epoch or step.closes_epoch or step.has_evaluated)] or steps

    @property
    def step_seconds(self) -> float | None:
        """The mean seconds of a timed step. A median would miss that workers deliver their batches in bursts."""
        if not self.timed_steps:
            return None
        return statistics.fmean(step.seconds for step in self.timed_steps) + self._deferred_wait

    @property
    def _deferred_wait(self) -> float:
        """The seconds that a step will wait longer than the timed ones, once the prefetched batches are used up."""
        if self.report.data.other_loaders:  # The draws of a step may then be those of another loader.
            return 0.0
        batch_seconds = self.report.data.loading.worker_seconds
        return max(statistics.fmean([step.drawn * batch_seconds - step.seconds for step in self.timed_steps] or [0]), 0)

    @property
    def interrupted_seconds(self) -> float:
        """The seconds that other processes added to a step.

        That shows only where steps are equal and nothing runs beside them.
        """
        memory, loader, steps = self.report.memory, self.report.data.loader, self.timed_steps
        is_alone = memory and memory.device == "CPU" and not (loader and loader.workers)
        if not (is_alone and len({step.inputs for step in steps}) == 1):
            return 0.0
        undisturbed = sorted(step.seconds for step in steps)[len(steps) // 10]
        return max((self.step_seconds or 0) - undisturbed, 0)

    @property
    def unused_batches(self) -> list[int]:
        """For each ordinary step, the batches that it drew less those that it trained on."""
        steps = (step for step in self.report.steps[2:] if step.phase.traits.is_ordinary)
        within_an_epoch = (step for step in steps if not (step.opens_epoch or step.closes_epoch or step.spans_epochs))
        return [step.drawn - step.batches for step in within_an_epoch]

    @property
    def losses(self) -> list[float]:
        """The losses of the first steps that moved the weights."""
        return [step.loss for step in self.report.steps if step.loss is not None]

    @property
    def update_seconds(self) -> float:
        """The seconds that a step takes after its last backward pass, however many batches it has."""
        return statistics.median([step.updating for step in self.report.steps if step.updating] or [0])

    @property
    def lost_seconds(self) -> float:
        """The seconds that a step loses to loading data. A wait costs nothing while the GPU still has work."""
        waited = statistics.fmean([step.waited for step in self.timed_steps] or [0])
        queued = [step.queued for step in self.report.steps if step.phase is Phase.TIMING and not step.is_timed]
        # The GPU has no work at the first of these steps, since the trial has waited for it.
        return max(waited - statistics.fmean(queued[1:] or queued or [0]), 0) + self._deferred_wait

    @property
    def waits_for_data(self) -> bool:
        """Whether the steps lose enough time to loading data for loader workers to gain some."""
        least = max(WORTHWHILE_WAIT * (self.step_seconds or 0), _LEAST_WAIT_SECONDS * (self.accumulation.batches or 1))
        return self.lost_seconds > least

    @cached_property
    def steps_with_something_new(self) -> list[tuple[int, Step]]:
        """The steps that brought a higher peak or a new kind of evaluation, each with its number."""
        steps = [step for step in self.report.steps if step.phase is not Phase.CLIMB]
        memory = self.report.memory
        has_one_shape = not demand.varying_input(steps)
        return [
            (number, step)
            for number, (before, step) in enumerate(itertools.pairwise(steps), 2)
            if step.evaluations > before.evaluations
            or (has_one_shape and memory and memory.is_rise(before.peak_bytes, step.peak_bytes))
        ]

    @cached_property
    def saw_too_few_shapes(self) -> bool:
        """Whether the steps vary in shape, and the trial ended while a larger one could still come."""
        report = self.report
        has_looked = (
            self.config.awaits_largest_shape and self.is_complete and not (report.ran_whole or report.course.is_brief)
        )
        return has_looked and not report.model.is_inference and demand.may_grow(report.steps, self.config.largest_input)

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
        """The role, such as the batch size, whose setting this trial was run to find. None for an ordinary trial."""
        return self.candidate.tests if self.candidate else None

    def given(self, setting: Setting) -> float | None:
        """The value that the trial gave to `setting`, if it was edited."""
        edit = self.candidate.edit_of(setting) if self.candidate else None
        return edit.value if edit else None

    def changes(self, setting: Setting) -> bool:
        if not self.candidate:
            return False
        return edit.is_a_change if (edit := self.candidate.edit_of(setting)) else self.candidate.factor_of(setting) != 1

    @property
    def is_spoilt(self) -> bool:
        """Whether the trial tested settings and failed, perhaps because it changed one that has another role."""
        is_for_its_size = self.tests is Role.LR and self.is_rejected
        return self.tests is not None and self.verdict is Verdict.ERROR and not is_for_its_size

    @property
    def fits(self) -> bool:
        return self.verdict is Verdict.FITS

    @property
    def is_complete(self) -> bool:
        """Whether the trial went as far as it meant to. If not, it may have met no evaluation yet."""
        # The later epochs are the last phase, so a stop there leaves nothing out.
        was_stopped = self.final_threshold and not self.report.course.is_in_later_epochs
        return not (self.report.climb.feeding or self.report.climb.failure or was_stopped)

    @property
    def final_threshold(self) -> str:
        """The file and line of a `step >= N` check that the trial forced, and after which the script ended or failed.

        A lack of memory does not count. It is "" if there is no such check.
        """
        report = self.report
        if self.late_failure or (report.course.has_ended and not report.course.ended_with_epoch):
            return report.course.passing
        return ""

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
        # A failure that the trial provoked gets no warning, such as StopIteration from a loader that it ended early.
        failure = self.late_failure
        is_ours = self.final_threshold or self.is_counting or (failure and "StopIteration" in failure.summary)
        excuses = (self._late_failure_warning,) if self._late_failure_warning and self.fits and not is_ours else ()
        return (*self.notes, *excuses, *self.report.process.missing_hooks)

    @property
    def is_counting(self) -> bool:
        """Whether the trial had passed, and went on only to count the epochs."""
        return self.report.course.is_counting_epochs and self.report.phase is Phase.EPOCH_ENDS

    @property
    def gave_up_counting(self) -> bool:
        """Whether the trial ran out of time or scratch space while it counted the epochs."""
        has_timed_out = (
            self.report.course.is_counting_epochs and Phase.EPOCH_ENDS in self.report.course.timed_out_phases
        )
        return has_timed_out or (self.is_counting and self.report.course.was_abandoned)

    @property
    def runs_copies(self) -> bool:
        """Whether the ranks trained apart from each other, on the CPU or on the same GPU."""
        report, gpus = self.report, self.report.process.gpus_used
        if self.ranks == 1 or report.process.has_process_group:
            return False
        has_started = report.stage is not Stage.STARTING or self.verdict is Verdict.TOO_LARGE
        if gpus:
            return has_started and len(set(gpus)) < len(gpus)
        return bool(report.steps)

    @property
    def replicas(self) -> int:
        """The ranks that train on different data. Under tensor or pipeline parallelism, several share a batch."""
        report, keys = self.report, self.report.data.data_keys
        distinct = len(set(keys)) if len(keys) == self.ranks and all(keys) else 0
        found = max(distinct, report.process.ddp_ranks)
        return found if report.process.has_process_group and found and self.ranks % found == 0 else self.ranks

    @property
    def is_rejected(self) -> bool:
        """Whether the script itself turned down the size. BatchNorm does so for a batch of one, also a last one."""
        is_single = "more than 1 value per channel" in self.failure.summary
        is_checked = self.wants_a_divisor and not self.late_failure
        return is_checked or (is_single and (self.candidate is not None or bool(self.report.steps)))

    @property
    def wants_a_divisor(self) -> bool:
        """Whether the script's own check says that the size must divide, or be a multiple of, a number."""
        failure = self.report.failure
        if self.candidate is None or not failure or failure.cause is not Cause.OTHER:
            return False
        # This finds a failed line such as `assert total % batch_size == 0` in the traceback.
        asserted = re.search(r"^\s*assert .*\w\)* ?% ?\(*\w.*\n[ ^~]*\n?Assert", failure.traceback, re.M)
        said = f"{failure.summary}\n{'' if failure.traceback else self.output[-300:]}"
        return bool(asserted or re.search(r"(?i)divisible|divisor|divide\b(?! by zero)|multiple of", said))

    @property
    def late_failure(self) -> Failure | None:
        """An error or a hang after the training steps. Only other trials tell if the size or the trial caused it."""
        report, failure = self.report, self.report.failure
        if self.stalled:
            return failure if report.course.settled else None
        if not failure or failure.cause is not Cause.OTHER or failure.is_ours:
            return None
        if re.match(_CERTAIN_BUG, failure.summary) and not report.course.is_in_later_epochs:
            return None
        # A large size may come to the end of an epoch by itself.
        is_at_end = bool(
            self.candidate and report.steps and (report.course.has_ended_epoch or report.data.short_batch_of)
        )
        return failure if report.course.was_cut or is_at_end else None

    @property
    def ending(self) -> str:
        """The trial's error with its numbers masked, so that it is equal for trials that ended alike."""
        if self.stalled:
            return "no end"
        climb = self.report.climb
        # A failure after the climb has ended came at the trial's own size, so it counts.
        failure = self.report.failure or (None if climb.feeding else climb.failure)
        return re.sub(r"\d[\d.e+-]*", "N", failure.summary) if failure else ""

    @property
    def hint_for_hosts(self) -> str:
        """A hint for a trial that may have failed because its writes to a server were held back, or ""."""
        hosts = self.report.outside.held_hosts
        if not hosts or (self.report.failure and self.report.failure.hint):  # Such a failure has a known cause.
            return ""
        return (
            f"trials change nothing on a server, so what the script sent to {', '.join(hosts)} got no real answer; "
            f"if it needs one, and each trial may really send that, add --allow-host {' --allow-host '.join(hosts)}"
        )

    @property
    def _late_failure_warning(self) -> str:
        """The warning for a late failure that is not the size's fault."""
        if not (failure := self.late_failure):
            return ""
        because_of_us = (
            "; the cause may be only that trials end epochs and start evaluations early, so the launch goes on, but "
            "check that the real run cannot fail so"
        )
        if self.stalled:
            return f"in a trial, the script hung after its training steps{because_of_us}"
        why = f"; {failure.hint}" if failure.hint else because_of_us
        if self.report.data.short_batch_of and not failure.hint:
            why = ", on the short last batch of an epoch"
        if self.hint_for_hosts:
            why += f"; {self.hint_for_hosts}"
        return f"in a trial, the script failed after its training steps: {failure.summary}{failure.place}{why}"


TrialRunner = Callable[[Candidate | None, TrialConfig], Trial]
"""Runs a candidate: on this node, on all nodes, or faked in a test."""
