"""What a parameter group's learning rate depends on: the explanation that fits each pair of trials.

Two trials are compared by the learning rate after the warm-up. If a warm-up outlasted one of them, only its slope is
left, which is steeper too if the warm-up follows the loader.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from autobs.core.arguments import Setting
from autobs.planning.candidate import Candidate
from autobs.planning.trials.curves import EXACT, NEAR, ROUGH, Curve, is_close

_SHORT_EPOCH = 64  # With fewer steps, a schedule can skip over its peak.


@dataclass(frozen=True, eq=False)
class Reading:
    """A parameter group in one trial."""

    curve: Curve
    candidate: Candidate
    growth: float  # Of the samples in a batch, over the default's.
    accumulation: int
    steps_per_epoch: float


@dataclass(frozen=True)
class _Ratio:
    """A factor by which the learning rate may differ between two trials."""

    value: float
    tolerance: float
    may_hide_a_rule: bool = False  # A fixed warm-up to lr * size / 256 has the slope of one that follows the loader.


Pairs = dict[tuple[Reading, Reading], list[_Ratio]]


@dataclass(frozen=True)
class Dependence:
    """The learning rate is proportional to the product of `sources`, and perhaps depends on the batch size too."""

    readings: tuple[Reading, ...]
    levels: dict[Reading, float]  # The learning rate after the warm-up, where that is known or likely.
    pairs: Pairs
    sources: frozenset[Setting] = frozenset()
    unrelated: frozenset[Setting] = frozenset()
    on_size: bool = False
    is_in_doubt: bool = False  # Its warm-up hides whether it depends on the batch size.

    @property
    def has_two_sizes(self) -> bool:
        return any(one.growth != other.growth for one, other in self.pairs)

    @property
    def default(self) -> float | None:
        """Its value in the script as written, if that can be known."""
        for each, level in self.levels.items():
            if not self.on_size or each.growth == 1:
                ours = factor(self.sources, each.candidate)
                return level if ours == 1 else float(f"{level / ours:.7g}")  # The script got our numbers rounded.
        return None


def factor(sources: Iterable[Setting], candidate: Candidate) -> float:
    return math.prod(float(candidate.factor_of(each)) for each in sources)


def explain(readings: Sequence[Reading], suspects: Sequence[Setting], resumed: bool) -> Dependence:
    """A suspect is a source if all of the best explanations have it. Each is a product of at most two."""
    levels = _levels(readings, resumed)
    usable = [each for each in readings if each in levels or (each.curve.slope > 0 and not resumed)]
    pairs = {pair: ratios for pair in itertools.combinations(usable, 2) if (ratios := _ratios(*pair, levels, resumed))}
    products = [frozenset(each) for count in range(3) for each in itertools.combinations(suspects, count)]
    # If the script has a rule of its own that is a usual one, that still shows which suspects feed it.
    for powers in ((0.0,), (0.5, 1.0)):
        fits = [(sources, _fit(pairs, sources, power)) for sources in products for power in powers]
        least = min(error for _, (error, _) in fits)
        if best := [(sources, doubt) for sources, (error, doubt) in fits if error <= least + EXACT < math.inf]:
            in_all, in_any = frozenset.intersection(*dict(best)), frozenset().union(*dict(best))
            on_size, is_in_doubt = powers[0] > 0, any(doubt for _, doubt in best)
            sources, unrelated = in_any if on_size else in_all, frozenset(suspects) - in_any
            break
    else:
        sources, unrelated, on_size, is_in_doubt = frozenset(suspects), frozenset(), True, False
    if on_size and any(len(ratios) > 1 for ratios in pairs.values()):  # The loop has the rule, not the constructor.
        levels = {each: level for each, level in levels.items() if each.curve.known}
    return Dependence(tuple(readings), levels, pairs, sources, unrelated, on_size, is_in_doubt and not on_size)


def _levels(readings: Sequence[Reading], resumed: bool) -> dict[Reading, float]:
    built = {each: each.curve.group.built for each in readings if each.curve.group.built}
    stepped = [each for each in readings if each.curve.peak]
    if resumed or not stepped:  # A checkpoint's learning rate says nothing about the settings.
        return {each: lr for each, lr in built.items() if resumed or not each.curve.group.is_default}
    known = {each: level for each in stepped if (level := each.curve.known)}
    if any(is_close(level, built.get(each, 0)) for each, level in known.items()):
        short = (each for each in known if each.steps_per_epoch < _SHORT_EPOCH and each.growth > 1)
        known |= {each: built[each] for each in short if not each.curve.is_level and known[each] < built.get(each, 0)}
    # The optimizer's own value stands in for the rest, unless the loop sets another.
    moves = len(set(built.values())) > 1
    is_used = all(is_close(level, built.get(each, 0)) for each, level in known.items()) and bool(known or moves)
    is_untested = not any(each.candidate.lr_scale != 1 or each.candidate.tests for each in readings)
    likely = {each: lr for each, lr in built.items() if is_used or (is_untested and not each.curve.group.is_default)}
    return {each: level for each in readings if (level := known.get(each) or (each not in known and likely.get(each)))}


def _ratios(one: Reading, other: Reading, levels: dict[Reading, float], resumed: bool) -> list[_Ratio]:
    a, b = one.curve, other.curve
    of_levels = levels[other] / levels[one] if one in levels and other in levels else None
    if resumed or (a.known and b.known) or a.slope <= 0 or b.slope <= 0:
        return [_Ratio(of_levels, EXACT if a.is_level and b.is_level else NEAR)] if of_levels else []
    steeper, growth = b.slope / a.slope, other.growth * other.accumulation / (one.growth * one.accumulation)
    found = [_Ratio(steeper, NEAR), *([_Ratio(b.first[0] / a.first[0], EXACT)] if a.first[0] and b.first[0] else [])]
    # A short warm-up is rounded the most. One that is over sooner, or that we have moved, is no fixed one.
    rounding = max(each.slope / levels[key] if key in levels else ROUGH for key, each in ((one, a), (other, b)))
    is_shorter = any(x.known and x.steps_to_peak < y.steps_to_peak / 1.2 for x, y in ((a, b), (b, a)))
    has_moved = one.candidate.has_moved_warm_up or other.candidate.has_moved_warm_up
    found.append(
        _Ratio(steeper / growth, NEAR + min(rounding, 2 * ROUGH), not (is_shorter or has_moved or growth == 1))
    )
    agreeing = [each for each in found if of_levels and is_close(each.value, of_levels, each.tolerance)]
    return agreeing[:1] or found


def _fit(pairs: Pairs, sources: frozenset[Setting], power: float) -> tuple[float, bool]:
    """The largest error, which is infinite if some pair contradicts it, and whether a rule may hide behind it."""
    worst, is_in_doubt = 0.0, False
    for (one, other), ratios in pairs.items():
        due = factor(sources, other.candidate) / factor(sources, one.candidate) * (other.growth / one.growth) ** power
        errors = [(abs(each.value / due - 1), each) for each in ratios if is_close(each.value, due, each.tolerance)]
        if not errors:
            return math.inf, False
        error, ratio = min(errors, key=lambda pair: pair[0])
        worst, is_in_doubt = max(worst, error), is_in_doubt or ratio.may_hide_a_rule
    return worst, is_in_doubt
