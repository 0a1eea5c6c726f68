"""What a plan costs the run in steps and samples, and what it gains in time."""

import enum
import itertools
import math
import statistics
from collections.abc import Iterator

from autobs.core.units import count, format_seconds
from autobs.planning.candidate import Candidate
from autobs.planning.script.evidence import listing
from autobs.planning.script.facts import Script
from autobs.planning.script.lr_series import is_close
from autobs.planning.script.short_run import Kind
from autobs.planning.search.steps import Done
from autobs.planning.trial import Trial

_STEPS_FOR_A_GROWTH = 500  # docs/scaling.md has the study behind it.
MOST_GROWTH = 32  # Published runs have borne this much, and a far longer budget often stands for no end at all.


def safe_growth(steps: int) -> int:
    """The whole factor by which the global batch of a run of `steps` may grow, for it to train as well."""
    return min(max(math.isqrt(steps // _STEPS_FOR_A_GROWTH), 1), MOST_GROWTH)


class Curve(enum.Enum):
    """What became of the learning rate's curve in a trial of a grown batch."""

    FOLLOWS = enum.auto()  # It is the same over the samples, as far as the first steps show.
    FIXED_WARM_UP = enum.auto()
    OTHER = enum.auto()


def warning(done: Done) -> str | None:
    """One warning for all that the change of the global batch may cost."""
    script, numbers, task = done.space.script, done.candidate, done.space.task
    if (batches := script.length.fixed_batches) and numbers.batch_size != script.batch.default:
        return (
            f"the loop may stop after {batches:,} batches, and the run then sees "
            f"{script.growth(numbers.batch_size):.3g} times its samples; make that number an option of the script"
        )
    if math.isclose(script.step_growth(numbers), 1) or not (costs := list(_costs(script, numbers))):
        return None
    said = f"{', '.join(costs[:-1])}, and {costs[-1]}" if len(costs) > 1 else costs[0]
    if task.balances:
        return said
    remedy = task.other_goal_line or "use --goal balanced"
    return f"{said}; for a run that trains like your own:  {remedy}"


def _costs(script: Script, numbers: Candidate) -> Iterator[str]:
    growth, schedule = script.step_growth(numbers), script.schedule
    before, after = script.total_steps(script.as_written), script.total_steps(numbers)
    samples = (script.total_samples(numbers) or 1) / (script.total_samples(script.as_written) or 1)
    if not (before and after):
        yield (
            f"no trial showed the run's length; if it is counted in steps, the run sees {growth:.3g} times its samples"
        )
    elif before == after and not is_close(samples, 1, 0.02):
        source = f" ({script.length.basis})" if script.length.budgets else ""
        yield f"the run's {count(before, 'step')}{source} now take {samples:.3g} times the samples"
    elif growth > safe_growth(before) * 1.01 or not is_close(samples, 1, 0.02):
        yield f"{count(before, 'step')} become{'s' * (before == 1)} {after:,}"
        if not is_close(samples, 1, 0.02):
            yield f"they take {samples:.3g} times the samples"
    if after and _ends_in_warm_up(script, numbers, after):
        yield "the run ends inside its warm-up"
    elif schedule.is_scaled and curve_of(script) is not Curve.FOLLOWS:
        yield "the learning rate's curve does not follow the batch, so check its lengths and its peak"
    if schedule.left:
        yield f"{listing(schedule.left)} is left, in case the script derives its average's decay from the batch size"
    left = [
        *(each.setting for each in schedule.counts if each.kind in (Kind.WARM_UP, Kind.DECAY)),
        *schedule.averages,
        *(schedule.floors if numbers.lr_scale != 1 else ()),
    ]
    if left and not schedule.is_scaled:
        yield f"{listing(left)} still belong{'s' * (len(left) == 1)} to the old batch"


def _ends_in_warm_up(script: Script, numbers: Candidate, steps: int) -> bool:
    trial, lr = script.passed(numbers.batch_size), script.lr.expected(numbers)
    if not (trial and lr and trial.report.groups[script.lr.main_index :]):
        return False
    group = trial.report.groups[script.lr.main_index]
    if len(group.first) == 1:
        return steps == 1 and warm_up_steps(script) > 0 and group.peak < 0.95 * lr
    rises = [later - earlier for earlier, later in itertools.pairwise(group.first)]
    is_straight = bool(rises) and rises[0] > 0 and is_close(rises[0], rises[-1], 0.01)
    return group.is_rising and is_straight and group.first[0] + rises[0] * (steps - 1) < 0.95 * lr


def warm_up_steps(script: Script) -> float:
    """As written, if it rises in a straight line. 0 if there is none."""
    slope = next((_slope(script, trial) for _, trial in _at_own_batch(script)), 0)
    return 1 / slope if slope > 0 else 0


def curve_of(script: Script) -> Curve:
    """Compares the first steps of the script's own batch with those of the largest that ran with its schedule."""
    own = next((trial for _, trial in _at_own_batch(script)), None)
    grown = [
        (growth, trial)
        for _, trial in script.tried
        if trial.candidate
        and trial.report.steps > 2
        and script.is_as_launched(trial.candidate)
        and not 2 / 3 < (growth := script.step_growth(trial.candidate)) < 3 / 2
    ]
    if not (own and grown):
        return Curve.FOLLOWS
    growth, trial = max(grown, key=lambda pair: pair[0])
    lengths = zip(own.report.timeline.scheduler_lengths, trial.report.timeline.scheduler_lengths, strict=False)
    if any(then == now for then, now in lengths):
        return Curve.OTHER
    before, after = _slope(script, own), _slope(script, trial)
    if before and is_close(after, before, 0.1):
        return Curve.FIXED_WARM_UP if before > 0 else Curve.OTHER
    # A straight warm-up gets steeper by the growth, and a cosine by its square. Between these, the peak has moved.
    # One that has become a few steps long is rounded too much to tell.
    is_between = 0 < before * growth < 0.1 and 1.25 * growth < after / before < 0.8 * growth**2
    return Curve.OTHER if is_between else Curve.FOLLOWS


def _at_own_batch(script: Script) -> Iterator[tuple[int, Trial]]:
    for size, trial in script.tried:
        if trial.report.steps > 2 and is_close(script.step_growth(trial.candidate or script.as_written), 1):
            yield size, trial


def _slope(script: Script, trial: Trial) -> float:
    """The change of the learning rate at the third step, as a share of its peak."""
    groups, lr = trial.report.groups[script.lr.main_index :], script.lr.expected(trial.candidate or script.as_written)
    first = groups[0].first if groups else ()
    return (first[-1] - first[-2]) / lr if lr and len(first) > 1 else 0.0


def gain(done: Done) -> str | None:
    """The time of an epoch before and after, from the timed steps. It is only reported."""
    script, numbers = done.space.script, done.candidate
    before, after = (_seconds(script, each) for each in (script.as_written, numbers))
    if not after or numbers.batch_size == script.batch.default:
        return None
    what = (
        "an epoch" if script.epoch_samples else "the run" if script.total_steps(numbers) else "1,000 of the old steps"
    )
    instead = f" instead of {format_seconds(before)}" if before else "; the default size could not be timed"
    return f"{what} should take {format_seconds(after)}{instead}"


def _seconds(script: Script, numbers: Candidate) -> float | None:
    """Other jobs can only slow a trial down, so the best counts."""
    trials = [trial for size, trial in script.tried if size == numbers.batch_size and trial.fits]
    timings = [statistics.median(trial.report.step_seconds) for trial in trials if trial.report.step_seconds]
    steps = script.steps_per_epoch(numbers) or script.total_steps(numbers) or 1000 / script.step_growth(numbers)
    return min(timings) * steps if timings else None


def basis(script: Script, numbers: Candidate) -> str:
    """What the stated length rests on."""
    if not script.total_steps(numbers):
        return ""
    is_open = script.length.budgets and script.may_end_with_its_epochs(numbers)
    return script.length.basis + (", unless its epochs end first" if is_open else "")


def unconfirmed(script: Script, numbers: Candidate) -> tuple[str, ...]:
    """The changed settings of the schedule that rest on their name alone."""
    edits = numbers.schedule_changes
    return tuple(edit.setting.name for edit in edits if edit.setting in script.schedule.unconfirmed)
