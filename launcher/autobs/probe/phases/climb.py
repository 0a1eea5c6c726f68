"""Feeds the script larger batches, so that one trial shows the memory and the speed of many sizes.

The script still believes in its own size, so all of this is a prediction. An error ends the trial, and the launcher
keeps what was measured.
"""

import contextlib
import math
import sys
import time
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import Any

import torch

from autobs.core import speed
from autobs.core.search import Result, steepest_slope
from autobs.core.sizes import LARGEST_OF_UNKNOWN_LENGTH
from autobs.probe.data.loader_state import LoaderState
from autobs.probe.phases.controls import Controls

_GROWTHS, _TIMED_GROWTHS = (4, 3, 2, 1.5, 1.25), (2,)
_HIGHEST_LOAD = 0.9  # Running out of memory would cost the rest of the trial.
_MOST_LAG = 3  # The steps by which a script may fetch ahead.
_LEAST_ROUNDS, _MOST_ROUNDS, _STEPS_IN_A_TURN = 3, 12, 3
_TIMED_SECONDS = 20  # Further rounds start only within this time.
_CONTENDER = 0.7  # A size with less than this share of the best speed is not timed again.


def climb(trial: Controls, length: int) -> Iterator[None]:
    """`length` is the most sizes that it tries."""
    report, main = trial.report, trial.loaders.main
    dynamo = sys.modules.get("torch._dynamo.utils")
    has_compiled = bool(dynamo and dynamo.counters.get("stats", {}).get("unique_graphs"))
    # A compiled or captured model would be compiled or captured again for each size.
    is_fixed = has_compiled or trial.meter.gpus.has_replayed or report.other_loaders
    can_climb = main and main.has_fixed_size and report.steps[-1].inputs and trial.meter.can_restart_peak()
    if not trial.any_rank(bool(is_fixed or not (can_climb and report.loader))):
        assert main and report.loader
        yield from _Climb(trial, main, report.loader.batch_size).run(length)


class _Climb:
    def __init__(self, trial: Controls, main: LoaderState, size: int) -> None:
        self._trial, self._main, self._config, self._accum = trial, main, trial.config.climb, trial.accumulation
        seconds = min(step.seconds or math.inf for step in trial.report.steps) / self._accum
        self._rungs = [trial.meter.check(with_workers=True).as_result(size, (seconds,))]
        self._lag = self._samples = 0
        self._fetch_seconds = 0.0

    def run(self, sizes: int) -> Iterator[None]:
        trial, rungs, began = self._trial, self._rungs, time.monotonic()
        if not (size := self._next_size()):
            return
        self._update(rungs=tuple(rungs), feeding=size)
        with trial.meter.set_aside(), _without_autotuning():
            while size and (rung := (yield from self._measure(size))):
                rungs.append(rung)
                self._update(rungs=tuple(rungs))
                size = None if trial.any_rank(not rung.fits or len(rungs) > sizes) else self._next_size()
            if self._config.is_timed and len(rungs) > 1:
                yield from self._time_in_turns(began + _TIMED_SECONDS)
            trial.loaders.replacement = None
            for _ in range(self._lag + 1):  # The script still holds the last large batch and its outputs.
                yield
        self._update(feeding=0, samples=self._samples)

    def _measure(self, size: int) -> Generator[None, None, Result | None]:
        """None if the larger batches do not reach the model."""
        trial, smaller = self._trial, self._trial.report.steps[-1].inputs
        self._feed(size, worst=True)
        trial.meter.restart_peak()
        for lag in range(_MOST_LAG + 1):
            seconds = yield from self._step()
            if not trial.any_rank(trial.report.steps[-1].inputs <= smaller):
                self._lag = max(self._lag, lag)
                break
        else:
            return None
        if self._accum == 1:  # The outputs of one batch are often still alive during the next.
            seconds = min(seconds, (yield from self._step()))
        memory, fits = trial.meter.read()
        return replace(memory.as_result(size, (seconds,)), fits=fits)

    def _next_size(self) -> int | None:
        """The ranks vote on each growth, so they take the same number of steps."""
        rungs, largest, any_rank = self._rungs, self._largest(), self._trial.any_rank
        has_more_to_show = speed.may_rise(rungs) if self._config.is_timed else len(rungs) < 2 or not self._fits(largest)
        if not any_rank(has_more_to_show) or any_rank(self._trial.steps_left <= 2 * (self._lag + 2) + _MOST_LAG):
            return None
        for growth in _TIMED_GROWTHS if self._config.is_timed else _GROWTHS:
            size = min(math.ceil(rungs[-1].size * growth), largest)
            if not any_rank(size < rungs[-1].size * speed.SMALLEST_GROWTH or not self._fits(size)):
                return size
        return None

    def _fits(self, size: int) -> bool:
        own, last = self._rungs[0], self._rungs[-1]
        load = (last.load or 0) + steepest_slope(self._rungs) * (size - last.size)
        return load < _HIGHEST_LOAD and self._trial.meter.host_has_room_for(self._main.last_bytes * size // own.size)

    def _largest(self) -> int:
        config, loader = self._config, self._trial.report.loader
        samples = loader.epoch_samples if loader else None
        bounds = (
            config.largest,
            config.most_growth and config.most_growth * self._rungs[0].size * self._accum,
            int(samples * config.epoch_share) + 1 if samples else LARGEST_OF_UNKNOWN_LENGTH,
        )
        return min(filter(None, bounds))

    def _time_in_turns(self, deadline: float) -> Iterator[None]:
        """A busy spell of the machine then slows all sizes alike."""
        trial, timings = self._trial, list[Result]()
        sizes = [rung.size for rung in self._rungs if not trial.any_rank(not rung.fits)]
        timed_steps = math.ceil(_STEPS_IN_A_TURN / self._accum)
        for round_ in range(_MOST_ROUNDS):
            has_steps = self._trial.steps_left > len(sizes) * (self._lag + 1 + timed_steps) + self._lag + 2
            if trial.any_rank(not has_steps or (round_ >= _LEAST_ROUNDS and time.monotonic() > deadline)):
                return
            for size in sizes:
                self._feed(size, worst=False)
                trial.is_timing, seconds = True, []
                for _ in range(self._lag + 1 + timed_steps):
                    seconds.append((yield from self._step()))
                trial.is_timing = False
                timings.append(Result(size, True, step_seconds=tuple(seconds[-timed_steps:])))
            self._update(timings=tuple(timings))
            speeds = {size: size / seconds for size, seconds in speed.in_turns(timings).items()}
            least = max(speeds.values()) * _CONTENDER * (round_ > 0)
            sizes = [size for size in sizes if trial.any_rank(speeds[size] >= least)]

    def _step(self) -> Generator[None, None, float]:
        """The seconds of a batch, as they would be if the script's own loader had made it."""
        workers, self._fetch_seconds = self._main.loader.num_workers, 0.0
        yield
        step = self._trial.report.steps[-1]
        training = step.seconds - step.waited
        whole = max(training, self._fetch_seconds / workers) if workers else training + self._fetch_seconds
        return whole / self._accum

    def _feed(self, size: int, worst: bool) -> None:
        def batch_for(state: LoaderState) -> Any | None:
            start = time.perf_counter()
            batch = state.batch_of(size, worst)
            self._fetch_seconds += time.perf_counter() - start
            self._samples += size
            return batch

        self._update(feeding=size)
        self._trial.loaders.replacement, self._trial.loaders.growth = batch_for, size / self._rungs[0].size

    def _update(self, **values: Any) -> None:
        self._trial.reporter.update(climb=replace(self._trial.report.climb, **values))


@contextlib.contextmanager
def _without_autotuning() -> Iterator[None]:
    """cuDNN would spend seconds on each new shape."""
    was_on, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    yield
    torch.backends.cudnn.benchmark = was_on
