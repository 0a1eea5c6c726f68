"""The phases that time ordinary steps. Nothing is measured inside these steps."""

import contextlib
import time
from collections.abc import Iterator

import psutil

from autobs.probe.phases.controls import Controls

_LEAST_BATCHES = 24  # Quick steps vary, and workers deliver in bursts.
_STEPS_TO_SPARE = 24  # The further steps stop short of the end of an epoch or of the run.


def use_up_prefetched(trial: Controls, length: int) -> Iterator[None]:
    """Workers have filled their queue while the trial paused. `length` is the most batches to wait for."""
    last = trial.batches + min(trial.loaders.main.queued_batches if trial.loaders.main else 0, length)
    with _undisturbed(trial):
        while trial.any_rank(trial.batches < last and trial.steps_left > _STEPS_TO_SPARE):
            yield


def time_steps(trial: Controls, length: int) -> Iterator[None]:
    """It goes on until each worker has given two batches."""
    last = trial.batches + max(trial.loaders.main.queued_batches if trial.loaders.main else 0, _LEAST_BATCHES)
    worked, began = _cpu_seconds(), time.perf_counter()
    with _undisturbed(trial):
        for _ in range(length):
            yield
        while not trial.any_rank(trial.batches >= last or trial.steps_left <= _STEPS_TO_SPARE):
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
