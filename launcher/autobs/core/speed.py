"""The search for the most samples a second: a pure function of the results so far."""

import math
import statistics
from collections.abc import Sequence

from autobs.core.search import Result, largest_fit, next_size, smallest_failure
from autobs.core.sizes import Sizes

TIMED_STEPS = 7
EPOCH_SHARE = 1 / 5
NEARLY_AS_FAST = 0.05
PLATEAU = 0.02


def samples_per_second(samples: int, step_seconds: Sequence[float]) -> float:
    return samples / max(statistics.median(step_seconds), 1e-9)


def throughput(result: Result) -> float:
    """On one device."""
    return samples_per_second(result.size, result.step_seconds)


def fastest(results: Sequence[Result], sizes: Sizes) -> int | None:
    """The smallest size that is nearly as fast as the best."""
    timed = _timed(results, sizes)
    if not timed:
        return largest_fit(results, sizes)
    best = max(map(throughput, timed))
    return next(result.size for result in timed if throughput(result) >= best * (1 - NEARLY_AS_FAST))


def next_doubling(results: Sequence[Result], sizes: Sizes, start: int) -> int | None:
    """The size to time next, or None when `fastest` is the answer."""
    ceiling = smallest_failure(results)
    reached = largest_fit(results, sizes)
    if reached is None:
        size = sizes.at_most(min(start, ceiling / 2)) or sizes.above(0)
        return size if size and size < ceiling else next_size(results, sizes)
    if ceiling <= reached * 2 or _has_levelled_off(_timed(results, sizes)):
        return None
    size = max(sizes.at_most(reached * 2) or 0, sizes.above(reached) or 0)
    # A bound just above the last size would measure only noise.
    return size if reached * 1.2 < size < ceiling else None


def _timed(results: Sequence[Result], sizes: Sizes) -> list[Result]:
    top = largest_fit(results, sizes) or 0
    usable = (r for r in results if r.fits and r.step_seconds and r.size <= top and r.size in sizes)
    return sorted({result.size: result for result in usable}.values(), key=lambda result: result.size)


def _has_levelled_off(timed: Sequence[Result]) -> bool:
    if len(timed) < 2:
        return False
    *earlier, last = timed
    best = max(earlier, key=throughput)
    gain = throughput(last) / throughput(best) - 1
    if gain + math.hypot(_noise(last), _noise(best)) < PLATEAU:
        return True
    return best is not earlier[-1] and gain < PLATEAU  # Too noisy to be sure, but twice no faster.


def _noise(result: Result) -> float:
    """About two standard errors of the median, as a share of it."""
    middle = statistics.median(result.step_seconds)
    deviation = statistics.median(abs(seconds - middle) for seconds in result.step_seconds)
    return 4 * deviation / math.sqrt(len(result.step_seconds)) / max(middle, 1e-9)
