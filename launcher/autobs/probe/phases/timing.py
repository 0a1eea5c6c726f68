"""The phases that time ordinary steps. Nothing is measured inside these steps."""

import contextlib
import statistics
import time
from collections.abc import Iterator

import psutil

from autobs.core import noise
from autobs.probe.phases.controls import Controls

# Quick steps that vary are timed for longer. They stop short of the end of an epoch or of the run.
_PRECISION, _MOST_SECONDS, _MOST_STEPS, _STEPS_TO_SPARE = 0.03, 1.0, 100, 24


def use_up_prefetched(trial: Controls, length: int) -> Iterator[None]:
    """Workers have filled their queue while the trial paused. `length` is the most batches to wait for."""
    last = trial.batches + min(trial.loaders.main.queued_batches if trial.loaders.main else 0, length)
    with _undisturbed(trial):
        while trial.any_rank(trial.batches < last and trial.steps_left > _STEPS_TO_SPARE):
            yield


def time_steps(trial: Controls, length: int) -> Iterator[None]:
    """It goes on until each worker has given two batches."""
    first, last = (
        len(trial.report.steps),
        trial.batches + (trial.loaders.main.queued_batches if trial.loaders.main else 0),
    )

    def wants_more() -> bool:
        seconds = [step.run_seconds for step in trial.report.steps[first:]]
        is_noisy = noise.standard_error(seconds) > _PRECISION * statistics.fmean(seconds)
        is_short = trial.batches < last or (is_noisy and sum(seconds) < _MOST_SECONDS)
        return is_short and len(seconds) < _MOST_STEPS and trial.steps_left > _STEPS_TO_SPARE

    worked, began = _cpu_seconds(), time.perf_counter()
    with _undisturbed(trial):
        for _ in range(length):
            yield
        while not trial.any_rank(not wants_more()):
            yield
    seconds = time.perf_counter() - began
    trial.reporter.update(busy_cpus=max(_cpu_seconds() - worked, 0) / seconds)


def _cpu_seconds() -> float:
    total = time.process_time()
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(worker.cpu_times()[:2])
    return total


@contextlib.contextmanager
def _undisturbed(trial: Controls) -> Iterator[None]:
    trial.loaders.wants_worst, trial.is_timing = False, True
    yield
    trial.loaders.wants_worst, trial.is_timing = True, False
