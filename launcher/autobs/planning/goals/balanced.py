"""The goal `balanced`: the largest size whose run should train as well as the user's own.

The allowed sizes are those that keep the global batch by lowering the accumulation, and above them the whole
multiples that the run's length allows. With whole factors, the script's intervals and checks still divide.
"""

from dataclasses import replace

from autobs.core.scaling import MOST_GROWTH, divisors
from autobs.core.search import smallest_failure
from autobs.planning.goals import choosing, growth_limits
from autobs.planning.goals.choosing import Choice
from autobs.planning.reasons import Reason
from autobs.planning.search.space import Bound, Space


def choose(space: Space) -> Choice:
    script, least = space.script, space.task.options.least_bound
    if script.evidence.is_inference:  # No batch size changes its results.
        return choosing.largest(space)
    if fault := growth_limits.of_a_larger_size(space):
        return choosing.largest(_held(space, Bound(max(script.batch.default, least), fault), []))
    if space.total:  # The script fixes its global batch itself.
        return choosing.largest(replace(space, only=divisors(space.total)))

    full, bound = space.full_size, growth_limits.of_a_larger_global_batch(space)
    multiples = range(2 * full, min(bound.size, MOST_GROWTH * full) + 1, full)
    allowed = [size for size in multiples if size in space.sizes or size in space.sizes.excluded]
    larger = [size for size in allowed if growth_limits.keeps_the_samples(space, size)]
    if allowed and max(allowed) > max(larger, default=full):
        bound = Bound(max(larger, default=full), Reason.SAMPLES())
    if space.sizes.high < 2 * full:
        bound = replace(space.tightest, size=min(space.sizes.high, full))
    return choosing.largest(_held(space, replace(bound, size=max(bound.size, least)), larger))


def _held(space: Space, bound: Bound, larger: list[int]) -> Space:
    """Accumulation makes up for a smaller size. If it cannot be set, the nearest size has to do."""
    exact = replace(space.within(bound), only=(*divisors(space.full_size), *larger))
    if (
        space.script.accumulation.is_adjustable
        and (exact.sizes.above(0) or larger)
        and (exact.sizes.above(0) or 0) <= space.full_size
    ):
        return exact
    near = space.within(replace(bound, size=min(bound.size, max(space.full_size, space.task.options.least_bound))))
    nearest = near.sizes.at_most(near.sizes.high)
    if larger and nearest and nearest < smallest_failure(near.results):
        return replace(exact, only=tuple(sorted({nearest, *larger})))
    return near
