"""Whether the learning rate's curve has followed the batch, as far as the first steps show."""

from collections.abc import Iterator

from autobs.planning.script.facts import Script
from autobs.planning.trials.curves import ROUGH, is_close
from autobs.planning.trials.trial import Trial


def fixed_lengths(script: Script) -> Iterator[tuple[float, str]]:
    """The steps and the name of a warm-up or a decay that has not. It shows even if no number of it can be watched."""
    slopes = [
        (script.step_growth(trial.candidate or script.as_written), _slope(script, trial))
        for _, trial in script.tried
        if len(trial.report.steps) > 2 and not trial.tests and script.is_as_launched(trial.candidate)
    ]
    before = next((slope for growth, slope in slopes if is_close(growth, 1)), 0)
    growth, after = max((pair for pair in slopes if not 2 / 3 < pair[0] < 3 / 2), default=(1, 0))
    if not (before and after):
        return
    # A straight warm-up gets steeper by the growth, and a cosine by its square. Between these, the peak has moved.
    # One that has become a few steps long is rounded too much to tell.
    is_between = 0 < before * growth < 0.1 and 1.25 * growth < after / before < 0.8 * growth**2
    if before > 0 and is_close(after, before, ROUGH):
        yield 1 / before, "the warm-up"
    elif is_between or is_close(after, before, ROUGH):
        yield script.total_steps(script.as_written) or 1, "the learning rate's curve"


def _slope(script: Script, trial: Trial) -> float:
    """The change of the learning rate at the third step, as a share of its peak."""
    curves, lr = trial.curves[script.lr.main_index :], script.lr.expected(trial.candidate or script.as_written)
    return curves[0].slope / lr if lr and curves else 0.0
