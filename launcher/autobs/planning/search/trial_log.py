"""Runs the trials of a launch, keeps them in order, and tells the user about each."""

import math
from collections.abc import Sequence
from typing import Self

from autobs.core.protocol import MOST_COUNTED_EPOCHS, Moment, TrialConfig
from autobs.core.speed import TIMED_STEPS
from autobs.planning.candidate import Candidate, Role
from autobs.planning.diagnostics import explanation
from autobs.planning.diagnostics.progress import Progress
from autobs.planning.goals import Goal
from autobs.planning.options import Options
from autobs.planning.plan import TrialRow
from autobs.planning.script import short_run
from autobs.planning.script.facts import Script
from autobs.planning.script.length import Length
from autobs.planning.search import outcomes
from autobs.planning.search.steps import Try
from autobs.planning.trial import Trial, TrialRunner

_COUNTING_SECONDS = 1.0
_EQUAL_BATCHES, _VARYING_BATCHES = 6, 200  # How many batches of an evaluation a trial runs.


class TrialLog:
    """Every trial of a launch, also those of a search that was set aside."""

    def __init__(self, options: Options, goal: Goal, progress: Progress) -> None:
        self._options, self.progress = options, progress
        self._needs_timing = goal.needs_timing or bool(options.report)
        self._scales_schedule = goal.balances or options.scale_schedule
        self._climb, self._balances = goal.climb, goal.balances
        self._trials: list[Trial] = []
        self._configs: list[TrialConfig] = []
        self._script: Script | None = None  # The latest reading of the current search.
        self._unshown: Try | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """The user sees the last trial and the explanation also when the search fails."""
        self.show(self._script)
        if self._script:
            self.progress.explain(explanation.of_knobs(self._script))

    def run(self, runner: TrialRunner, step: Try) -> Trial:
        if step.candidate is None:
            self._script = None
        what = f"batch size {step.candidate.batch_size}" if step.candidate else "the script as written"
        if step.candidate and step.candidate.tests in (Role.BATCH, Role.ACCUM, Role.STEPS):
            what = "testing settings"
        config = step.config or self._config(step)
        with self.progress.working(f"trial {len(self._trials) + 1}: {what}"):
            trial = runner(step.candidate, config)
        self._trials.append(trial)
        self._configs.append(config)
        self._unshown = step
        if step.candidate is None:
            self.progress.first_trial(trial)
        return trial

    def show(self, script: Script | None) -> None:
        """Show the last trial as `script` reads it, unless that has been done."""
        self._script, step, self._unshown = script, self._unshown, None
        if step:
            trial = self._trials[-1]
            self.progress.trial(outcomes.row(trial, script), outcomes.warnings(trial, script))
            self.progress.explain(explanation.of_trial(trial, step.reason, script))

    def note(self, text: str) -> None:
        self.show(self._script)
        self.progress.note(text)

    def run_and_show(self, runner: TrialRunner, step: Try) -> Trial:
        """For a trial outside a search."""
        trial = self.run(runner, step)
        self.show(None)
        return trial

    def last_of(self, *candidates: Candidate | None) -> tuple[Trial, TrialConfig]:
        """The latest trial of one of `candidates`, with how far it went."""
        return [pair for pair in zip(self._trials, self._configs, strict=True) if pair[0].candidate in candidates][-1]

    def rows(self, script: Script | None) -> tuple[TrialRow, ...]:
        return tuple(outcomes.row(trial, script) for trial in self._trials)

    @property
    def _earlier(self) -> list[Trial]:
        """The current search's trials that set the size as a launch would."""
        return [trial for _, trial in self._script.tried] if self._script else []

    def _config(self, step: Try) -> TrialConfig:
        candidate, earlier = step.candidate, self._earlier
        if candidate and candidate.tests is Role.STEPS:
            seconds = self._seconds_for_epochs(candidate)
            steps = short_run.steps_to_run(candidate)
            has_counted = any(each.steps_in_an_epoch == 2 and each.counting_seconds for each in self._configs)
            return TrialConfig(
                steps,
                counting_seconds=seconds,
                most_epochs=self._most_epochs(),
                steps_in_an_epoch=3 if has_counted else 2,
                is_short_run=True,
            )
        return TrialConfig(
            steps=self._options.trial_steps,
            timed_steps=TIMED_STEPS if self._needs_timing and not (candidate and candidate.changes_the_curve) else 0,
            watches=not any(each.fits and each.is_complete and not each.report.climb.was_early for each in earlier),
            reach=_reach(earlier),
            largest_input=self._largest_input(candidate),
            evaluation_batches=_VARYING_BATCHES if any(t.report.evaluation_varies for t in earlier) else _EQUAL_BATCHES,
            is_patient=bool(earlier) and not any(each.report.was_abandoned for each in earlier),
            margin_share=step.margin_share,
            climb=self._climb if step.climbs else None,
            counting_seconds=self._counting_seconds(candidate),
            most_epochs=self._most_epochs(),
            watches_by_steps=self._balances,
        )

    def _seconds_for_epochs(self, experiment: Candidate) -> float:
        length = self._script.length if self._script else Length()
        is_needed = short_run.has_small_epochs(experiment) or (self._scales_schedule and length.has_open_epochs)
        # The number decides the plan, so only the time of a hang may end the count.
        return self._options.trial_timeout if is_needed else 0

    def _most_epochs(self) -> int:
        """Beside a budget, they matter only if they are over first."""
        script = self._script
        if not (script and script.length.budgets and (per_epoch := script.steps_per_epoch(script.as_written))):
            return MOST_COUNTED_EPOCHS
        return min(math.ceil((script.total_steps(script.as_written) or 0) / per_epoch) + 1, MOST_COUNTED_EPOCHS)

    def _counting_seconds(self, candidate: Candidate | None) -> float:
        """The first trial that passes tries. If that was quick, the others show whether the size changes them."""
        script = self._script
        if script and candidate and script.length.budgets and script.may_end_with_its_epochs(candidate):
            pairs = zip(self._trials, self._configs, strict=True)
            has_counted = any(t.fits and not t.tests and c.counting_seconds > _COUNTING_SECONDS for t, c in pairs)
            if not has_counted and (seconds := self._seconds_for_epochs(candidate)):
                return seconds
        trials = script.evidence.trials if script else ()
        passed = [each.report.timeline for each in trials if each.fits and each.is_complete]
        return _COUNTING_SECONDS if not passed or passed[0].has_ended else 0

    def _largest_input(self, candidate: Candidate | None) -> int:
        """Steps are cheapest at a small size, so an earlier trial may have seen a larger shape than this one will."""
        script = self._script
        if not (script and candidate) or script.growths or (script.loader and script.loader.batches):
            return 0
        return max((t.report.largest_input * candidate.batch_size // size for size, t in script.tried), default=0)


def _reach(earlier: Sequence[Trial]) -> Moment:
    """As far as any trial met something new, or ran out of memory."""
    moments = [trial.report.last_news for trial in earlier]
    for report in (trial.report for trial in earlier if trial.report.settled and trial.maybe_too_large):
        moments.append(Moment(epoch=report.timeline.epochs) if report.was_cut else Moment(step=report.steps + 1))
    return Moment.latest(moments)
