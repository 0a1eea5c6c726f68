"""The last search for a command. If nothing has changed, one trial of its answer takes the place of a search."""

import contextlib
import dataclasses
import json
import os
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import platformdirs
import psutil

import autobs
from autobs.core import variables
from autobs.core.protocol import TrialConfig
from autobs.core.records import digest, load
from autobs.core.search import WORTHWHILE_GAIN, Guess
from autobs.core.units import GIB
from autobs.launch.job import Job
from autobs.launch.plans import keys, sources
from autobs.launch.system.files import read_text, write_text
from autobs.launch.system.gpus import likely_gpus
from autobs.planning.conclusion import guess_from
from autobs.planning.plan import Decision
from autobs.planning.search.proof import trial_of
from autobs.planning.search.steps import Done, Try
from autobs.planning.search.trial_log import TrialLog
from autobs.planning.trial import Trial

_DEATH_SECONDS = 7 * 24 * 3600  # A size that died is avoided only this long, since a neighbour may have caused it.


@dataclass(frozen=True)
class LastSearch:
    """A search's decision, and what it rests on."""

    decision: Decision
    other_goal_line: str  # A note may quote it, and it differs between a dry run and a launch.
    conditions: str  # A digest of what the launcher knows before a trial.
    files: dict[str, str]  # A stamp for each file that the script read.
    # These describe the trial that the decision passed.
    config: TrialConfig
    findings: str
    least_load: float  # With less, memory has become free and a larger size may fit.

    @property
    def step(self) -> Try:
        return Try(self.decision.candidate, "nothing has changed since this size was found", config=self.config)

    def confirmed_by(self, trial: Trial) -> Decision | None:
        """The decision with the memory of `trial`, if that showed all that the earlier trial did."""
        memory, has_new_files = trial.report.memory, sources.stamps(trial.report.files_read).keys() - self.files.keys()
        if not (trial.fits and memory) or has_new_files or memory.load < self.least_load:
            return None
        is_same = _findings(trial) == self.findings
        return replace(self.decision, peak_bytes=memory.peak_bytes, limit_bytes=memory.limit_bytes) if is_same else None


def last_search(job: Job) -> LastSearch | None:
    """None if anything has changed. An explanation and a report describe a search, so they need one."""
    if job.options.explain or job.options.report:
        return None
    with contextlib.suppress(ValueError, LookupError, TypeError):
        last = load(LastSearch, _read(job)["search"])
        if last.conditions == _conditions(job) and sources.stamps(last.files) == last.files:
            warnings, notes = (
                tuple(text.replace(last.other_goal_line, job.other_goal_line) for text in texts)
                for texts in (last.decision.warnings, last.decision.notes)
            )
            return replace(last, decision=replace(last.decision, warnings=warnings, notes=notes))
    return None


def read_guess(job: Job) -> Guess | None:
    with contextlib.suppress(ValueError, OSError):
        guess = load(Guess, _read(job), lenient=True)
        is_old = time.time() - _path(job).stat().st_mtime > _DEATH_SECONDS
        return replace(guess, died_at=None) if is_old else guess
    return None


def save_search(job: Job, done: Done, decision: Decision, log: TrialLog) -> None:
    """Save a search's answer, unless that would erase the record of a run that died."""
    earlier, script = read_guess(job), done.space.script
    if not job.goal.searches or (earlier and earlier.died_at):
        return
    guess, last = guess_from(done), None
    if (proof := trial_of(script, done.candidate)) and not done.limit.may_lift:
        trial, config = log.last_of(done.candidate, proof.candidate)
        read = [*decision.sources, *(path for each in script.evidence.trials for path in each.report.files_read)]
        last = LastSearch(
            decision,
            job.other_goal_line,
            _conditions(job),
            sources.stamps([*read, *trial.report.files_read]),
            replace(config, timed_steps=0, climb=None),
            _findings(trial),
            (guess.load or 0) - WORTHWHILE_GAIN,
        )
    _write(job, dataclasses.asdict(guess) | {"search": last and dataclasses.asdict(last)})


def save_death(job: Job, guess: Guess) -> None:
    _write(job, dataclasses.asdict(guess))


def _conditions(job: Job) -> str:
    options = replace(job.options, dry_run=False, json=False, explain=False, plan=None, report=None)
    return digest(autobs.__version__, options, job.placement, variables.lasting(os.environ))


def _findings(trial: Trial) -> str:
    """All that a trial showed, but for memory and time."""
    report, loader = trial.report, trial.report.loader
    settings = [each for each in report.settings if not each.is_like("seed|port")]  # Each start may draw its own.
    return digest(
        (report.surroundings, settings, report.options, sorted(report.variables_read), report.weight_files),
        (trial.ranks, trial.replicas, trial.ending, report.resumed, report.memory and report.memory.device),
        (replace(loader, mean_batch_size=None) if loader else report.input_extents, report.other_loaders),
        (sorted(map(repr, report.shards)), report.grad_accum, report.timeline.step_limits),
        [(group.built, group.base, group.first) for group in report.groups],
        (report.evaluated, report.evaluation_varies, report.untested, report.still_rising, report.was_abandoned),
        report.scan and (report.scan.varies, report.scan.seen == report.scan.total),
    )


def _read(job: Job) -> Any:
    if job.goal.searches and not job.options.no_cache:
        with contextlib.suppress(ValueError, RecursionError, OSError):
            return json.loads(read_text(_path(job)))
    return {}


def _write(job: Job, content: dict[str, object]) -> None:
    if not job.options.no_cache:
        with contextlib.suppress(OSError):  # The home may be read-only.
            write_text(_path(job), json.dumps(content))


def _path(job: Job) -> Path:
    hardware = likely_gpus() or (os.uname().machine, psutil.virtual_memory().total // GIB)
    folder = platformdirs.user_cache_path("autobs")
    return keys.path(folder, job, keys.search_options(job), job.nproc, job.topology.nodes, hardware)
