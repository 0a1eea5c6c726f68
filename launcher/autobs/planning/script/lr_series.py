"""One parameter group's learning rate in each trial, as numbers that can be compared between trials.

The learning rate changes from step to step, and a schedule's length often follows the loader. So the number for a
trial is the highest learning rate of its steps. If the warm-up outlasted the trial, it is the one that the optimizer
was built with. If the loop ignores that one, only the slope of the warm-up is left.
"""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

from autobs.core.protocol import ParamGroup
from autobs.planning.candidate import Candidate, Role

EXACT, NEAR, ROUGH = 1e-4, 0.03, 0.1  # Tolerances, as shares.
_SHORT_EPOCH = 64  # With fewer batches, a schedule can skip over its peak.
_REFERENCE_SIZES = {256, 512, 1024}  # What a script's own rule usually divides by.


@dataclass(frozen=True)
class Reading:
    """A parameter group in one trial."""

    group: ParamGroup
    candidate: Candidate
    growth: float  # Of the samples in a batch, over the default's.
    batches: int | None = None  # In an epoch.
    warms_up_to_base: bool = False
    replicas: int = 1

    @property
    def nominal(self) -> float:
        return self.group.base or self.group.built

    @property
    def slope(self) -> float:
        first = self.group.first
        return first[-1] - first[-2] if len(first) > 1 else 0.0

    @property
    def may_hide_a_rule(self) -> bool:
        """Whether a rule such as lr * size / 256 would give just the setting here, on one device or over all."""
        size, accum = self.candidate.batch_size, self.candidate.grad_accum or 1
        sizes = {size, size * self.replicas, size * self.replicas * accum}
        return not self.warms_up_to_base and bool(sizes & _REFERENCE_SIZES)


@dataclass(frozen=True)
class Series:
    """The numbers of the trials that have one."""

    values: dict[Reading, float]
    tolerance: float = EXACT
    is_absolute: bool = True  # If not, the numbers are only proportional to the learning rate.


def series_of(readings: Sequence[Reading], resumed: bool = False) -> list[Series]:
    """The ways to read the trials. There are several if a warm-up outlasted one of them."""
    stepped = [each for each in readings if each.group.peak]
    if resumed or not stepped:  # A checkpoint's learning rate says nothing about the settings.
        return [Series({each: each.group.built for each in readings if each.group.built})]
    nominal = Series({each: each.nominal for each in readings if each.nominal})
    moves = len(set(nominal.values.values())) > 1
    if _have_peaked(stepped) and not _is_held_back(stepped):
        return [_peaks(readings, stepped)]
    is_built_with_it = moves or any(each.group.base or not each.group.is_default for each in stepped)
    if is_built_with_it and (moves or not _slopes_differ(stepped)):
        return [nominal]
    ramps = {each: each.slope for each in stepped if each.slope > 0} or {
        each: each.group.first[0] for each in stepped if each.group.first[0]
    }
    by_loader = {each: ramp * (each.batches or 1 / each.growth) for each, ramp in ramps.items()}
    return [
        *_peaks_from_a_setting(stepped),
        Series(ramps, NEAR, is_absolute=False),
        Series(by_loader, ROUGH, is_absolute=False),
    ]


class Ramp(enum.Enum):
    """How a warm-up compares with that of another size, once our own factor is taken out."""

    SAME = enum.auto()
    FOLLOWS_THE_LOADER = enum.auto()  # It grew about as the batch did, but for the rounding of a count of steps.
    FOLLOWS_THE_SIZE = enum.auto()  # It may count samples or whole epochs, or the script may scale its peak.
    OTHER = enum.auto()
    UNKNOWN = enum.auto()  # One of them is over before its second step.


def compare_ramps(base: Reading, other: Reading, factor: float) -> Ramp:
    if other.growth == base.growth or (has_reached_its_setting(other) and not other.may_hide_a_rule):
        return Ramp.SAME
    if base.slope <= 0 or other.slope <= 0:
        return Ramp.UNKNOWN
    start = other.group.first[0] / base.group.first[0] / factor if base.group.first[0] else 0
    steeper, growth = other.slope / base.slope / factor, other.growth / base.growth
    if is_close(start, 1, EXACT) or is_close(steeper, 1, NEAR):
        return Ramp.SAME
    if is_close(steeper, growth, EXACT / 100):
        return Ramp.FOLLOWS_THE_SIZE
    # A short warm-up is rounded the most, and one that starts above zero has less far to go.
    slack = NEAR + (other.slope + other.group.first[0]) / (max(_given(other)) or math.inf)
    return Ramp.FOLLOWS_THE_LOADER if is_close(steeper, growth, min(slack, 2 * ROUGH)) else Ramp.OTHER


def starts_alike(one: ParamGroup, other: ParamGroup) -> bool:
    """Whether the first steps have the same learning rates. A skipped step shifts a warm-up, but leaves its slope."""
    pairs = list(zip(one.first, other.first, strict=False))
    slopes = [later - earlier for earlier, later in zip(*pairs[-2:], strict=True)] if len(pairs) > 1 else [0, 0]
    return not pairs or is_close(*pairs[-1], ROUGH) or (slopes[0] > 0 and is_close(slopes[0], slopes[1], ROUGH))


def overshoots(reading: Reading) -> bool:
    """Whether the steps went above all that the optimizer and the settings were given."""
    return reading.group.peak > max(_given(reading)) * (1 + NEAR)


def is_close(a: float, b: float, tolerance: float = EXACT) -> bool:
    return math.isclose(a, b, rel_tol=tolerance)


def _have_peaked(stepped: Sequence[Reading]) -> bool:
    groups = [each.group for each in stepped]
    rose = [group for group in groups if group.peak > group.first[0]]
    # A warm-up that rises once an epoch looks level in between, and so does a single step.
    is_unseen = any(group.first[1] == group.first[0] for group in rose) or any(len(g.first) < 2 for g in groups)
    return not any(group.is_rising for group in groups) and not (rose and is_unseen)


def _is_held_back(stepped: Sequence[Reading]) -> bool:
    """Whether a scheduler keeps the first epoch at a fixed learning rate, whatever its base."""
    is_fixed = all(each.group.base and is_close(each.group.peak, stepped[0].group.peak) for each in stepped)
    return is_fixed and len({each.nominal for each in stepped}) > 1


def _peaks(readings: Sequence[Reading], stepped: Sequence[Reading]) -> Series:
    is_scheduled = any(len(set(each.group.first)) > 1 for each in stepped)
    values = {each: each.group.peak for each in stepped}
    if is_scheduled and is_close(stepped[0].group.peak, stepped[0].nominal, ROUGH):
        for each in stepped:
            is_short = (each.batches or math.inf) < _SHORT_EPOCH and each.growth > 1
            if is_close(each.group.peak, each.nominal, NEAR) or (is_short and each.group.peak < each.nominal):
                values[each] = each.nominal
    if all(is_close(value, each.nominal) for each, value in values.items()):  # A trial that died sooner counts too.
        values = {each: each.nominal for each in readings if each.nominal}
    return Series(values, NEAR if is_scheduled else EXACT)


def _peaks_from_a_setting(stepped: Sequence[Reading]) -> list[Series]:
    """If only larger sizes got through the warm-up, the first may have been rising to a number that it was given."""
    first, peaked = stepped[0], [each for each in stepped if _have_peaked([each]) and each.growth > stepped[0].growth]
    if not (first.group.is_rising and peaked) or first.candidate.edits_of(Role.LR):
        return []
    values = {edit.setting.value for each in peaked for edit in each.candidate.edits_of(Role.LR)}
    values |= set() if first.group.is_default and not first.group.base else {first.nominal}
    peaks = {each: each.group.peak for each in peaked}
    return [Series({first: value, **peaks}, NEAR) for value in sorted(filter(None, values))]


def _slopes_differ(stepped: Sequence[Reading]) -> bool:
    """Whether a change of a setting showed in the warm-up. If the optimizer's own value stayed, the loop ignores it."""
    edited = [each for each in stepped if each.candidate.edits_of(Role.LR) and each.candidate.lr_scale != 1]
    return any(not is_close(each.slope, stepped[0].slope) for each in edited)


def has_reached_its_setting(reading: Reading) -> bool:
    if reading.warms_up_to_base:
        return True
    return not reading.group.is_rising and any(is_close(reading.group.peak, each, ROUGH) for each in _given(reading))


def _given(reading: Reading) -> list[float]:
    return [reading.nominal, *(edit.value for edit in reading.candidate.edits_of(Role.LR))]
