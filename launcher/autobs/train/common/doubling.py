"""The search for the fastest size, by one trial after another: a pure function of the results so far.

A shared machine runs slower for seconds at a time, which the steps of one trial do not show. So a
size that seems no faster is timed again. Its best trial counts, because other jobs can only slow it down.
"""

import itertools
import math
import statistics
from collections import Counter
from collections.abc import Sequence

from autobs.core.search import Result, largest_fit, next_size, smallest_failure
from autobs.core.sizes import Sizes
from autobs.core.speed import NEARLY_AS_FAST, PLATEAU, SMALLEST_GROWTH, smallest_near_best, throughput

UNSTEADY = 0.1
MOST_TIMINGS = 4


def fastest(results: Sequence[Result], sizes: Sizes) -> int | None:
    """The smallest size that is nearly as fast as the best."""
    timed = _best_of_each(results, sizes)
    return smallest_near_best(timed).size if timed else largest_fit(results, sizes)


def next_to_time(results: Sequence[Result], sizes: Sizes, start: int) -> int | None:
    """The size to time next, or None when `fastest` is the answer."""
    if reached := largest_fit(results, sizes):
        return _doubled(results, sizes, start, reached) or _in_doubt(results, sizes)
    ceiling = smallest_failure(results)
    size = sizes.at_most(min(start, ceiling / 2)) or sizes.above(0)
    return size if size and size < ceiling else next_size(results, sizes)


def _unsteadiness(results: Sequence[Result], sizes: Sizes) -> float:
    """The most by which one trial was faster than another of the same size, as a share."""
    return max((throughput(best) / throughput(worst) - 1 for worst, best in _extremes(results, sizes)), default=0)


def _doubled(results: Sequence[Result], sizes: Sizes, start: int, reached: int) -> int | None:
    """The next size in the series of doublings, or None if a larger size cannot be faster or cannot run."""
    ceiling, timed = smallest_failure(results), _best_of_each(results, sizes)
    is_timed = timed and timed[-1].size == reached  # If the script ended too soon, it will at a larger size too.
    if not is_timed or ceiling <= reached * 2 or _has_levelled_off(timed):
        return None
    # Doublings count from `start`, so that one size that is not allowed does not shift all later ones.
    doublings = (start * 2.0**power for power in itertools.count(math.floor(math.log2(reached / start))))
    aim = next(each for each in doublings if each > reached * SMALLEST_GROWTH)
    candidates = (sizes.at_most(aim), sizes.at_most(aim * 2), sizes.above(int(aim)))
    return next((size for size in candidates if size and reached * SMALLEST_GROWTH < size < ceiling), None)


def _in_doubt(results: Sequence[Result], sizes: Sizes) -> int | None:
    """A size to time again, to check that the machine is steady or because its trial may have been slowed down."""
    if not (timed := _best_of_each(results, sizes)):
        return None
    choice, trials = smallest_near_best(timed), Counter(result.size for result in results)
    pair = timed[timed.index(choice) :][:2]  # The choice and the next larger size, which seemed no faster.
    doubts = [each.size for each in pair if len(pair) == 2 and trials[each.size] < 2]
    if (spread := _unsteadiness(results, sizes)) > UNSTEADY:
        for worst, _ in reversed(_extremes(results, sizes)):
            could_win = throughput(worst) * (1 + spread) * (1 - NEARLY_AS_FAST) > throughput(choice)
            if could_win and worst.size != choice.size:
                doubts.append(worst.size)
    return min((size for size in doubts if trials[size] < MOST_TIMINGS), key=trials.__getitem__, default=None)


def _extremes(results: Sequence[Result], sizes: Sizes) -> list[tuple[Result, Result]]:
    """The slowest and the fastest trial of each size, by rising size."""
    top = largest_fit(results, sizes) or 0
    usable = [r for r in results if r.fits and r.step_seconds and r.size <= top and r.size in sizes]
    ordered = sorted(usable, key=lambda result: (result.size, throughput(result)))
    by_size = (list(group) for _, group in itertools.groupby(ordered, key=lambda result: result.size))
    return [(group[0], group[-1]) for group in by_size]


def _best_of_each(results: Sequence[Result], sizes: Sizes) -> list[Result]:
    return [best for _, best in _extremes(results, sizes)]


def _has_levelled_off(timed: Sequence[Result]) -> bool:
    if len(timed) < 2:
        return False
    *earlier, last = timed
    best = max(earlier, key=throughput)
    gain = throughput(last) / throughput(best) - 1
    if gain + math.hypot(_noise(last), _noise(best)) < PLATEAU:
        return True
    # The timings are too noisy to be sure, so it takes two sizes in a row that were no faster.
    return best is not earlier[-1] and gain < PLATEAU


def _noise(result: Result) -> float:
    """About two standard errors of the median, as a share of it."""
    middle = statistics.median(result.step_seconds)
    deviation = statistics.median(abs(seconds - middle) for seconds in result.step_seconds)
    return 4 * deviation / math.sqrt(len(result.step_seconds)) / max(middle, 1e-9)
