"""Takes steps on the first weights and on the same samples, so that the planner can compare two trials' losses.

Each batch repeats a few samples. That leaves a mean over samples or tokens, and BatchNorm's statistics, as they are
at any size. Without a loader that allows it, the script's own batches have to do, and count as noise.
"""

import itertools
import math
import random
from collections.abc import Iterator
from typing import Any

from autobs.core import noise
from autobs.core.protocol import Objective, Reading
from autobs.probe.data.loader_state import LoaderState
from autobs.probe.phases.controls import Controls

_LEAST_STEPS = 3


def read(trial: Controls, length: int) -> Iterator[None]:
    """It ends early once the loss is steady."""
    repeated, readings = _feed(trial), list[Reading]()
    trial.rewind_generators()  # Two trials of one size then draw the same noise.
    yield  # The script may have fetched a batch ahead.
    trial.gradients.is_reading, batches = True, 0
    for taken in range(1, length + 1):
        yield
        step = trial.report.steps[-1]
        if (reading := trial.gradients.take(step.batches)) and not (step.closes_epoch or step.spans_epochs):
            readings.append(reading)
            trial.reporter.update(objective=Objective(trial.gradients.weights, repeated, tuple(readings)))
        batches += step.batches
        is_over = taken >= _LEAST_STEPS and (batches >= (trial.config.most_batches or math.inf) or not readings)
        if not trial.any_rank(not (is_over or noise.is_steady([each.loss for each in readings]))):
            break
    trial.loaders.replacement = None
    trial.gradients.is_reading = trial.gradients.holds_weights = False
    trial.reporter.update(holds_weights=False)


def _feed(trial: Controls) -> int:
    """Returns how many samples the batches repeat."""
    main, loader = trial.loaders.main, trial.report.loader
    if not (main and main.has_fixed_size and main.is_indexed and loader and loader.dataset_size):
        return 0
    count = min(trial.config.repeated_samples or loader.batch_size, loader.batch_size, loader.dataset_size)
    indices = random.Random(0).sample(range(loader.dataset_size), count)
    if trial.report.other_loaders or main.batch_at(indices[:1]) is None:
        return 0
    trial.reporter.update(has_own_randomness=main.has_own_randomness(indices[:2]))
    endless = itertools.cycle(indices)

    def batch_for(state: LoaderState) -> Any | None:
        return None if state.is_at_short_batch else state.batch_at(list(itertools.islice(endless, loader.batch_size)))

    trial.loaders.replacement = batch_for
    return count
