"""Whether the global batch may grow, and how far, for the run to train as well as the user's own."""

import math

from autobs.core.scaling import LrScaling
from autobs.planning.candidate import Candidate
from autobs.planning.diagnostics import cost
from autobs.planning.knobs.learning_rate import LrState
from autobs.planning.search.space import Bound, Space

_SAMPLE_TOLERANCE = 0.01
UNFILLED = "the script's batches, which do not grow in proportion to the size"
_MOST_OF_A_WARM_UP = 0.1  # The share of the run that a warm-up may take, if no setting moves it.


def is_too_short(space: Space) -> bool:
    steps = space.script.total_steps(space.script.as_written)
    return bool(steps and cost.safe_growth(steps) < 2)


def trains_adapters(space: Space) -> bool:
    return any(trial.report.trains_adapters for trial in space.script.evidence.trials)


def obstacle(space: Space) -> tuple[str, str] | None:
    """Why the global batch must not grow, and what would allow it."""
    script, options = space.script, space.task.options
    length = script.length
    if trains_adapters(space):
        return "the global batch, which a fine-tune of adapters keeps", ""
    if script.accumulation.rises:
        return "the script's own global batch, which it raises as it runs", ""
    if script.growths and space.full_size > script.batch.default:
        return UNFILLED, ""
    if script.batch.problem:
        return "the size's setting, which is unknown", "to allow more, name it with --batch-arg NAME"
    if length.fixed_steps or length.fixed_batches:
        return "a step budget that cannot be moved", "to allow more, make the number of steps an option of the script"
    if not (length.is_proven and script.total_steps(script.as_written)):
        remedy = "to allow more, make the number of steps an option of the script, or give --default-total-steps N"
        return "the run's length, which no trial showed", remedy + " and --dataset-size N" * (not script.epoch_samples)
    if (script.lr.state is LrState.STUCK or script.lr.has_unscaled_groups) and options.lr_scaling is not LrScaling.NONE:
        return "a learning rate that cannot be scaled", "to allow more, name its setting with --lr-arg NAME"
    if cost.curve_of(script) is cost.Curve.OTHER:
        remedy = "to allow more, derive the lengths of the learning rate's schedule from that of the run"
        return "a schedule that cannot be moved", remedy
    return None


def doubt_of_the_lr(space: Space, numbers: Candidate) -> str:
    """Only the trials of a larger size can raise one. It says what would settle it."""
    lr = space.script.lr
    if space.task.options.lr_scaling is LrScaling.NONE or math.isclose(space.script.step_growth(numbers), 1):
        return ""
    if lr.is_in_doubt:
        return (
            "no trial saw the end of the warm-up; if the script scales its learning rate itself, pass --lr-scaling none"
        )
    is_left = lr.has_own_rule and lr.expected(numbers) in (None, lr.default)
    is_unproven = (
        lr.state is LrState.UNPROVEN or lr.unconfirmed or (lr.reads_variable and not (numbers.lr or lr.settings))
    )
    if is_left or (is_unproven and not space.task.options.lr_arg):
        return "to allow more, name the learning rate's setting with --lr-arg NAME, or pass --lr-scaling none"
    return ""


def most_growth(space: Space) -> Bound:
    script = space.script
    steps = script.total_steps(script.as_written) or 0
    growth = cost.safe_growth(steps)
    if cost.curve_of(script) is cost.Curve.FIXED_WARM_UP:
        most = max(int(steps * _MOST_OF_A_WARM_UP / cost.warm_up_steps(script)), 1)
        if most < growth:
            return Bound(space.full_size * most, "a warm-up that cannot be moved, and would take too much of the run")
    bears = f"bear a global batch {growth} times as large" if growth > 1 else "are too few for a larger global batch"
    said = f"the run's length: {steps:,} steps {bears}" if steps > 1 else "the run's length of one step"
    return Bound(space.full_size * growth, said)


def keeps_the_samples(space: Space, size: int) -> bool:
    """A loader may drop more of a larger last batch, and a script may derive its epochs from the size."""
    script = space.script
    then, now = script.total_samples(script.as_written), script.total_samples(space.to_launch(size))
    return bool(then and now and abs(now / then - 1) <= _SAMPLE_TOLERANCE)
