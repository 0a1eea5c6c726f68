"""The search for the fastest size, by one trial after another: a pure function of the results so far."""

from collections import Counter
from collections.abc import Sequence

from autobs.core import speed
from autobs.core.search import Result, smallest_failure

MOST_TIMINGS = 3


def fastest(results: Sequence[Result]) -> int | None:
    """The smallest size that is nearly as fast as the best."""
    timed = _best_of_each(results)
    return speed.smallest_near_best(timed).size if timed else None


def next_to_time(results: Sequence[Result], low: int, high: int) -> int | None:
    """The size to time next, or None when `fastest` is the answer."""
    if not (timed := _best_of_each(results)):
        return None if results else low
    last, choice = timed[-1].size, speed.smallest_near_best(timed)
    doubled = min(2 * last, high)
    if last * speed.SMALLEST_GROWTH < doubled < smallest_failure(results) and speed.may_rise(timed):
        return doubled
    # A shared machine runs slower for seconds at a time, so the sizes around a plateau are timed again, in turns.
    trials = Counter(result.size for result in results)
    near = (each.size for each in timed if 2 * each.size >= choice.size != last and trials[each.size] < MOST_TIMINGS)
    return min(near, key=trials.__getitem__, default=None)


def _best_of_each(results: Sequence[Result]) -> list[Result]:
    """By rising size. The best trial counts, because other jobs can only slow one down."""
    ceiling = smallest_failure(results)
    usable = (each for each in results if each.size < ceiling)
    return list({each.size: each for each in sorted(usable, key=lambda r: (r.size, speed.throughput(r)))}.values())
