"""The phases in which the script just trains."""

import math
from collections.abc import Iterator

from autobs.core import demand
from autobs.core.protocol import Phase
from autobs.probe.phases.controls import Controls

_MOST_RISING_STEPS = 30


def warm_up(trial: Controls, length: int) -> Iterator[None]:
    while len(trial.report.steps) < length:
        yield


def worst_batch(trial: Controls, length: int) -> Iterator[None]:
    """The loader keeps giving its worst batch from here on."""
    trial.loaders.wants_worst, taken, rises = True, 0, False
    while taken < length or trial.any_rank((rises and taken < _MOST_RISING_STEPS) or trial.expects_more()):
        yield
        earlier, last = trial.report.steps[-2:]
        taken, rises = taken + 1, trial.meter.check().is_rise(earlier.peak_bytes, last.peak_bytes)
    trial.meter.gpus.survey_cache()
    trial.meter.check()
    trial.loaders.evaluation_batches, trial.loaders.feeds_short_batch = trial.config.evaluation_batches, True
    trial.reporter.update(settled=True)


def watch(trial: Controls, length: int) -> Iterator[None]:
    def goes_on() -> bool:
        steps = [step for step in trial.report.steps if step.phase not in (Phase.OBJECTIVE, Phase.CLIMB)]
        return len(steps) < length and sum(step.batches for step in steps) < (trial.config.most_batches or math.inf)

    while trial.any_rank(goes_on()):
        yield


def shapes(trial: Controls, length: int) -> Iterator[None]:
    for _ in range(length):
        may_grow = demand.may_grow(trial.report.steps, trial.config.largest_input)
        if not trial.any_rank(may_grow and trial.has_time()):
            return
        yield
