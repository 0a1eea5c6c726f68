"""How far a trial goes. Each `yield` lets the script take one more optimizer step."""

import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from autobs.core.protocol import TrialConfig
from autobs.probe.memory.meter import Meter
from autobs.probe.network import connections, gate
from autobs.probe.rank.reporter import Reporter
from autobs.probe.training import loops
from autobs.probe.training.any_rank import AnyRank
from autobs.probe.training.climb import Climber
from autobs.probe.training.data.loaders import Loaders
from autobs.probe.training.later.lookahead import Lookahead
from autobs.probe.training.timeline import TimelineRecorder

_MOST_RISING_STEPS = 30
_SHORT_RUN_EVALUATION_BATCHES = 4


class TrialSchedule:
    """The phases of a trial: time some steps, train on the worst batch until memory levels off, then go further."""

    def __init__(
        self,
        reporter: Reporter,
        meter: Meter,
        loaders: Loaders,
        timeline: TimelineRecorder,
        lookahead: Lookahead,
        climber: Climber,
        any_rank: AnyRank,
        expects_more: Callable[[], bool],
    ) -> None:
        """`expects_more` tells whether an allocation is known to be still to come."""
        self._reporter, self._meter, self._loaders = reporter, meter, loaders
        self._timeline, self._lookahead, self._any_rank = timeline, lookahead, any_rank
        self._climber, self._expects_more = climber, expects_more
        self.is_timing = False

    def run(self, config: TrialConfig) -> Iterator[None]:
        """Starts after the first step, and returns when the trial has passed."""
        yield from self._run_short(config.steps) if config.is_short_run else self._measure(config)
        report = self._reporter.report
        counts_epochs = config.counting_seconds and not (report.is_inference or report.open_connections)
        if counts_epochs and self._any_rank(self._loaders.main is not None):
            yield from self._lookahead.count_epochs(config)

    def finish(self) -> NoReturn:
        self._any_rank.leave()
        self._meter.gpus.synchronize()
        self._reporter.halt(done=True)

    def finish_with_the_loop(self) -> None:
        loops.when_training_ends(self.training_ended)

    def training_ended(self) -> NoReturn:
        self._timeline.ended()
        self.finish()

    def _run_short(self, steps: int) -> Iterator[None]:
        self._loaders.evaluation_batches = _SHORT_RUN_EVALUATION_BATCHES
        self.finish_with_the_loop()
        while self._reporter.report.steps < steps:
            yield
        self._timeline.takes_marks = False
        self._timeline.update(ran_all_steps=True)

    def _measure(self, config: TrialConfig) -> Iterator[None]:
        if config.timed_steps:
            yield from self._until_level(steps=2)
            yield from self._time(config.timed_steps)
        self._loaders.wants_worst = True
        yield from self._until_level(steps=max(config.steps, self._reporter.report.steps + min(config.steps - 1, 2)))
        self._meter.gpus.survey_cache()
        self._meter.check()
        self._reporter.update(settled=True)
        # What comes later may write through such a connection, as a checkpoint to a database does.
        found = self._any_rank.gather(connections.unguarded(self._any_rank.gather(gate.local_addresses())))
        if found:
            self._reporter.update(open_connections=tuple(sorted(found)))
        else:
            yield from self._climber.run() if self._reporter.report.is_inference else self._lookahead.run(config)

    def _until_level(self, steps: int) -> Iterator[None]:
        peak, rising_steps = self._meter.peak(), 0
        rises = steps > 1
        while self._reporter.report.steps < steps or self._any_rank(rises or self._expects_more()):
            yield
            earlier, peak = peak, self._meter.peak()
            rises = self._meter.is_rise(earlier, peak)
            if rises:
                rising_steps += 1
            if rising_steps > _MOST_RISING_STEPS:
                self._reporter.update(still_rising=True)
                rises = False

    def _time(self, steps: int) -> Iterator[None]:
        self.is_timing, seconds = True, []
        for _ in range(steps):
            self._meter.gpus.synchronize()
            start = time.perf_counter()
            yield
            self._meter.gpus.synchronize()
            seconds.append(time.perf_counter() - start)
        self.is_timing = False
        self._reporter.update(step_seconds=tuple(seconds))
