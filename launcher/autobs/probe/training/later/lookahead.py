"""How a trial goes on once its steps fit. Each `yield` lets the script take one more optimizer step."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import replace

from autobs.core.protocol import TrialConfig
from autobs.probe.memory.meter import Meter
from autobs.probe.rank.reporter import Reporter
from autobs.probe.training.any_rank import AnyRank
from autobs.probe.training.climb import Climber
from autobs.probe.training.data.loaders import Loaders
from autobs.probe.training.later import periods
from autobs.probe.training.later.demand import Demand, differ
from autobs.probe.training.later.evaluation import Evaluation
from autobs.probe.training.later.intervals import Intervals
from autobs.probe.training.later.periods import Period
from autobs.probe.training.param_groups import ParamGroups
from autobs.probe.training.timeline import TimelineRecorder

_EPOCHS, _WATCHED_EPOCHS = 3, 12
_PREFETCHED_STEPS = 5
_WATCHED_STEPS, _MOST_STEPS = 64, 2000
# What a trial spends on going further: with no sign of anything, to look for one, and to follow one.
_MOMENT, _LOOK_SECONDS, _FOLLOW_SECONDS = 1.0, 5.0, 15.0
_PATIENCE = 30.0  # Only steps of half a second or more are watched for fewer than the full number.


class Lookahead:
    """Watches more steps, climbs, brings periodic work forward, and ends epochs early."""

    def __init__(
        self,
        reporter: Reporter,
        meter: Meter,
        loaders: Loaders,
        groups: ParamGroups,
        timeline: TimelineRecorder,
        evaluation: Evaluation,
        any_rank: AnyRank,
        climber: Climber,
        finish_with_the_loop: Callable[[], None],
    ) -> None:
        """`finish_with_the_loop` ends the trial before what follows the training, such as an upload."""
        self._reporter, self._meter, self._loaders, self._groups = reporter, meter, loaders, groups
        self._timeline, self._evaluation, self._any_rank = timeline, evaluation, any_rank
        self._climber, self._finish_with_the_loop, self.demand = climber, finish_with_the_loop, Demand()
        self._epoch_seconds = 0.0  # What the last end of an epoch took, with its evaluation and checkpoint.
        self._known = 0, 0  # The peak, and the kinds of evaluation, after the last step.
        self.is_watching = self.has_short_intervals = False

    def run(self, config: TrialConfig) -> Iterator[None]:
        self._loaders.evaluation_batches, self._loaders.feeds_short_batch = config.evaluation_batches, True
        self._known = self._meter.peak(), self._evaluation.kinds
        found = periods.find()
        intervals = Intervals(found)
        fixed = [each for each in found if not intervals.holds(each)]
        awaited = {each: self._step_of(each) for each in fixed if not each.counts_epochs}
        yield from self._watch(config, list(awaited.values()))
        self._report_untested(each for each, step in awaited.items() if step >= self._reporter.report.steps)
        yield from self._climb()  # The end of an epoch may be the end of the script.
        yield from self._bring_forward(intervals, ran_periodic_work=len(fixed) < len(found))
        if self._any_rank(self._loaders.main is not None):
            yield from self._end_epochs(config, intervals, [each for each in fixed if each.counts_epochs])
        self._restore(intervals)

    def _watch(self, config: TrialConfig, awaited: Sequence[int]) -> Iterator[None]:
        """Take more steps while something may be still to come, as far as they are cheap."""
        start, first, inputs = time.monotonic(), self._reporter.report.steps, self.demand.inputs

        def lacks_largest_input() -> bool:
            return 0 < inputs.largest < config.largest_input and differ(inputs.largest, config.largest_input)

        def goes_on(steps: int, seconds: float) -> bool:
            affordable = first + _FOLLOW_SECONDS / max(seconds, 1e-6) * max(steps - first, 1)
            may_grow = (steps == first or lacks_largest_input()) if config.largest_input else self.demand.may_grow
            is_warming_up = self._groups.is_warming_up
            wishes = (
                (config.watches_by_steps and (config.watches or is_warming_up) and steps < _WATCHED_STEPS, _PATIENCE),
                (is_warming_up and not config.watches_by_steps, _MOMENT),
                (config.watches and steps < _WATCHED_STEPS, _MOMENT),
                (config.watches and steps < _WATCHED_STEPS // 2, _LOOK_SECONDS),
                (may_grow or steps <= config.reach.step, _FOLLOW_SECONDS),
                (any(steps <= step < affordable for step in awaited), _FOLLOW_SECONDS),
            )
            return steps < _MOST_STEPS and any(wish and seconds < limit for wish, limit in wishes)

        self.is_watching = True
        while self._any_rank(goes_on(self._reporter.report.steps, time.monotonic() - start)):
            before = self._reporter.report.steps
            if self._climber.is_last_chance():
                paused = time.monotonic()
                yield from self._climb(is_early=True)
                start += time.monotonic() - paused
            yield
            if before <= _WATCHED_STEPS < self._reporter.report.steps and not self._reporter.report.has_other_data:
                self._finish_with_the_loop()
            self._note_news(in_epochs=False)
            self._reporter.update(largest_input=0 if inputs.is_constant else inputs.largest)
        self.is_watching = False
        if lacks_largest_input():
            self._meter.check_scaled(config.largest_input / inputs.largest)
            self._report_untested(["the model's largest input, whose memory is only an estimate"])
        elif self.demand.may_grow and not config.largest_input:
            self._report_untested(["enough steps to be sure of the largest, since they differ in shape"])
        if self._reporter.report.steps <= config.reach.step:
            self._report_untested([f"step {config.reach.step} at this size, which needed more than those before it"])

    def _climb(self, is_early: bool = False) -> Iterator[None]:
        was_watching, self.is_watching = self.is_watching, False
        self._climber.is_ruled_out |= not self.demand.inputs.is_constant  # A few steps would miss the largest shape.
        yield from self._climber.run(is_early)
        self.is_watching = was_watching

    def _step_of(self, period: Period) -> int:
        """The step by which its work has come once."""
        report = self._reporter.report
        counts_batches = abs((period.counter or 0) - report.timeline.batches) <= 1
        return period.length // ((report.grad_accum or 1) if counts_batches else 1) + 1

    def _bring_forward(self, intervals: Intervals, ran_periodic_work: bool) -> Iterator[None]:
        """Take a step with every interval at 1."""
        if self._any_rank(bool(intervals)):
            self._reporter.update(was_cut=True, ran_periodic_work=ran_periodic_work)
            self.has_short_intervals, before = True, self._evaluation.count + self._timeline.saves
            intervals.shorten()
            yield
            if self._any_rank(self._evaluation.count + self._timeline.saves > before):
                intervals.restore(also_of_epochs=False)  # If nothing came, they may all count epochs.
            self._known = self._meter.peak(), self._evaluation.kinds

    def _restore(self, intervals: Intervals) -> None:
        intervals.restore()
        self.has_short_intervals = False

    def _end_epochs(self, config: TrialConfig, intervals: Intervals, awaited: Sequence[Period]) -> Iterator[None]:
        """End the first epoch early, and more of them while something may be still to come."""
        start = time.monotonic()
        known = max([config.reach.epoch, *(each.length + 1 for each in awaited)])

        def goes_on(epoch: int, seconds: float) -> bool:
            is_sought = not self._evaluation.kinds and (epoch <= _EPOCHS or self._reporter.report.has_other_data)
            may_show = epoch <= _WATCHED_EPOCHS and (is_sought or config.watches)
            return (may_show and seconds < _LOOK_SECONDS) or (epoch <= known and seconds < _FOLLOW_SECONDS)

        while (yield from self._end_epoch()):
            self._restore(intervals)
            self._note_news(in_epochs=True)
            if self._evaluation.kinds or (
                self._reporter.report.timeline.epochs > _EPOCHS and not self._reporter.report.has_other_data
            ):
                self._finish_with_the_loop()
            if not self._any_rank(goes_on(self._reporter.report.timeline.epochs, time.monotonic() - start)):
                break
        self._report_untested(each for each in awaited if each.length >= self._reporter.report.timeline.epochs)

    def _note_news(self, in_epochs: bool) -> None:
        """Later trials come as far as the last step or epoch that brought something new."""
        (peak, kinds), report = self._known, self._reporter.report
        self._known = self._meter.peak(), self._evaluation.kinds
        if self._known[1] > kinds or (self._meter.is_rise(peak, self._known[0]) and self.demand.inputs.is_constant):
            news = {"epoch": report.timeline.epochs - 1} if in_epochs else {"step": report.steps}
            self._reporter.update(last_news=replace(report.last_news, **news))

    def _report_untested(self, things: Iterable[object]) -> None:
        self._reporter.update(untested=(*self._reporter.report.untested, *map(str, things)))

    def count_epochs(self, config: TrialConfig) -> Iterator[None]:
        """End epochs early until the run ends, or until its loop has shown their number."""
        deadline = time.monotonic() + config.counting_seconds
        self._timeline.update(is_counting=True)
        self._finish_with_the_loop()
        while True:
            timeline = self._reporter.report.timeline
            # Later epochs may still need more memory, so a trial of a size looks at them for as long as it may.
            is_known = timeline.epochs > config.most_epochs or bool(config.is_short_run and timeline.epochs_in_range)
            if self._any_rank(is_known or time.monotonic() + self._epoch_seconds > deadline):
                return
            if not (yield from self._end_epoch()):
                return
            if self._reporter.report.settled:
                self._note_news(in_epochs=True)
            for _ in range(config.steps_in_an_epoch - 1):
                yield

    def _end_epoch(self) -> Generator[None, None, bool]:
        """Take the first step of the next epoch. Returns False if the script has no epochs."""
        loaders, start = self._loaders, time.monotonic()
        loaders.ends_epoch, epoch, main = True, loaders.epochs, loaders.main
        for _ in range(_PREFETCHED_STEPS):
            yield
            if self._any_rank(loaders.epochs > epoch or loaders.main is not main):
                self._epoch_seconds = time.monotonic() - start
                return True
        return False
