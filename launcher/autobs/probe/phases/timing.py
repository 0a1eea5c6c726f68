"""The phases that time ordinary steps. Nothing is measured inside these steps."""

import contextlib
from collections.abc import Iterator

from autobs.probe.phases.controls import Controls

# Quick steps are timed for longer, since they vary most. They stop short of the end of an epoch or of the run.
_LEAST_SECONDS, _MOST_STEPS, _STEPS_TO_SPARE = 1.0, 200, 24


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
        steps = trial.report.steps[first:]
        is_short = trial.batches < last or sum(step.seconds for step in steps) < _LEAST_SECONDS
        return is_short and len(steps) < _MOST_STEPS and trial.steps_left > _STEPS_TO_SPARE

    with _undisturbed(trial):
        for _ in range(length):
            yield
        while not trial.any_rank(not wants_more()):
            yield


@contextlib.contextmanager
def _undisturbed(trial: Controls) -> Iterator[None]:
    trial.loaders.wants_worst, trial.is_timing = False, True
    yield
    trial.loaders.wants_worst, trial.is_timing = True, False
