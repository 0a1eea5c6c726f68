"""Which batch size gives the most samples a second, from timings."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence

from autobs.core.search import Result
from autobs.core.sizes import Sizes

TIMED_STEPS = 7
EPOCH_SHARE = 1 / 5
NEARLY_AS_FAST = 0.05
_PLATEAU = 0.02
SMALLEST_GROWTH = 1.2  # A size just above the last would measure only noise.


def samples_per_second(samples: int, step_seconds: Sequence[float]) -> float:
    return samples / max(statistics.median(step_seconds), 1e-9)


def throughput(result: Result) -> float:
    """The samples a second on one device."""
    return samples_per_second(result.size, result.step_seconds)


def may_rise(timed: Sequence[Result]) -> bool:
    """Whether a size beyond these rising ones may be faster. Timings are noisy, so two in a row must be no faster."""
    speeds = list(map(throughput, timed))
    return len(speeds) < 3 or max(speeds[-2:]) > max(speeds[:-2]) * (1 + _PLATEAU)


def in_turns(timings: Sequence[Result]) -> dict[int, float]:
    """The seconds of a batch for each size, from rounds that each timed rising sizes.

    The machine's speed changes between rounds more than within one, so only neighbours in a round are compared.
    """
    turns = [(each.size, max(statistics.median(each.step_seconds), 1e-9)) for each in timings]
    ratios: dict[tuple[int, int], list[float]] = defaultdict(list)
    for (low, at_low), (high, at_high) in itertools.pairwise(turns):
        ratios[low, high].append(at_high / at_low)
    sizes = sorted({size for size, _ in turns})
    relative = dict.fromkeys(sizes[:1], 1.0)
    for low, high in itertools.pairwise(sizes):
        relative[high] = relative[low] * statistics.median(ratios[low, high])
    unit = statistics.median([seconds / relative[size] for size, seconds in turns] or [0])
    return {size: unit * relative[size] for size in sizes}


def estimates(timings: Sequence[Result], sizes: Sizes, start: int) -> list[Result]:
    """What trials of the allowed doublings from `start` should show, on the lines between the timed sizes."""
    seconds, found = in_turns(timings), list[Result]()
    for aim in (start * 2**power for power in range(max(seconds, default=0).bit_length() + 1)):
        size = sizes.at_most(aim) or sizes.above(0)
        if not size or (found and size < found[-1].size * SMALLEST_GROWTH):
            continue
        for (low, at_low), (high, at_high) in itertools.pairwise(seconds.items()):
            if low <= size <= high:
                time = at_low + (at_high - at_low) * (size - low) / (high - low)
                found.append(Result(size, True, step_seconds=(time,)))
                break
    return found


def smallest_near_best(timed: Sequence[Result]) -> Result:
    best = max(map(throughput, timed))
    return next(result for result in timed if throughput(result) >= best * (1 - NEARLY_AS_FAST))
