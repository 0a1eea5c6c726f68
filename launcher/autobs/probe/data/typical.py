"""Builds batches of any size that cost what the loader's own would cost on average.

A padded batch costs as much as its longest sample, so a few random batches would measure mostly luck.
"""

import bisect
import copy
import functools
import random
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from autobs.core.units import MIB
from autobs.probe.data import shapes
from autobs.probe.data.loader_state import LoaderState

_MOST_DIFFERENT_BATCHES = 4
_TINY_ELEMENTS = 128
_SIMULATED_SAMPLES, _LEAST_SIMULATED_BATCHES = 20_000, 200

Pool = tuple[tuple[int, int], ...]  # (number of elements, index in the dataset) of randomly chosen samples, sorted.


class TypicalBatches:
    """A source of average-cost batches to feed in place of the loader's.

    They are built beforehand, so that no timed step waits for them.
    """

    def __init__(self, state: LoaderState, size: int, count: int) -> None:
        """Build batches of `size`, such that any `count` of them in a row have the average cost."""
        start, self.padding = time.perf_counter(), 0.0
        if pool := state.random_samples:
            # The batches are fed in a cycle, so their number must divide `count`.
            kinds = max(number for number in range(1, _MOST_DIFFERENT_BATCHES + 1) if count % number == 0)
            indices, self.padding = typical_indices(pool, size, kinds)
            start = time.perf_counter()
            self._batches = [state.batch_at(list(batch)) for batch in indices]
        else:
            self._batches = [state.batch_of(size, worst=False)]
        self.loading_seconds = (time.perf_counter() - start) / len(self._batches)
        if state.pins_memory:
            self._batches = pin_memory(self._batches)
        self._given = 0

    def __call__(self, state: LoaderState) -> Any | None:
        if state.is_at_short_batch:
            return None
        self._given += 1
        return copy_of(self._batches[self._given % len(self._batches)])


class ShortBatches:
    """A source of cheap batches of short samples, for steps whose cost does not matter.

    It gives None, which keeps the loader's own batch, unless the samples differ in size.
    """

    def __init__(self, size: int | None = None) -> None:
        """Without a `size`, the batches have the loader's own."""
        self._size, self._batch = size, None

    def __call__(self, state: LoaderState) -> Any | None:
        if state.is_at_end or not (state.random_samples and state.has_fixed_size and state.is_indexed):
            return None
        if self._batch is None:
            self._batch = state.batch_at([short_sample(state.random_samples)] * (self._size or state.batch_size or 1))
        return copy_of(self._batch)


def short_sample(pool: Pool) -> int:
    """Return the index of a sample that costs little.

    It is the shortest that is not tiny, or the one a tenth of the way up by size if that is shorter. A tiny sample may
    be empty, or shorter than a convolution's kernel.
    """
    median, _ = pool[len(pool) // 2]
    not_tiny = bisect.bisect_left(pool, (max(median // 10, _TINY_ELEMENTS), 0))
    _, index = pool[min(not_tiny, len(pool) // 10)]
    return index


def copy_of(batch: Any) -> Any:
    """Return a copy that the script may change in place. `deepcopy` alone would copy all that a tensor views."""
    tensors = (leaf for _, leaf in shapes.leaves(batch) if isinstance(leaf, torch.Tensor))
    return copy.deepcopy(batch, {id(tensor): _copy_of_tensor(tensor) for tensor in tensors})


def _copy_of_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Clone the tensor, unless it is a large one on the CPU while a GPU trains.

    Cloning that would take longer than a GPU's step, and the script changes only its copy on the GPU.
    """
    is_moved = torch.cuda.is_initialized() and tensor.is_cpu and tensor.layout is torch.strided
    return tensor.detach() if is_moved and tensor.nbytes > MIB else tensor.detach().clone()


def padding_of(pool: Pool, size: int) -> float:
    """Return the fraction of random batches of `size` that is padding."""
    return typical_indices(pool, size, _MOST_DIFFERENT_BATCHES)[1]


@functools.cache
def typical_indices(pool: Pool, size: int, kinds: int) -> tuple[list[tuple[int, ...]], float]:
    """Return the indices of `kinds` batches that together cost the average, and the fraction of padding.

    The batches go from short to long. Both results come from simulating many random batches of `size`.
    """
    generator = random.Random(0)
    simulated = [
        generator.choices(pool, k=size) for _ in range(max(_SIMULATED_SAMPLES // size, _LEAST_SIMULATED_BATCHES))
    ]
    simulated.sort(key=max)
    parts = (simulated[len(simulated) * part // kinds : len(simulated) * (part + 1) // kinds] for part in range(kinds))
    padded = sum(max(batch)[0] for batch in simulated) * size
    real = sum(elements for batch in simulated for elements, _ in batch)
    return [tuple(index for _, index in _nearest_to_average(part)) for part in parts], 1 - real / max(padded, 1)


def _nearest_to_average(batches: Sequence[list[tuple[int, int]]]) -> list[tuple[int, int]]:
    """Return the batch whose cost is nearest to the average.

    The longest sample decides the cost if a batch is padded, and the sum of the samples if it is packed.
    """
    costs = [(max(batch)[0], sum(elements for elements, _ in batch)) for batch in batches]
    longest, total = (statistics.fmean(column) or 1 for column in zip(*costs, strict=True))
    # The longest sample counts double, since padding is the usual case.
    errors = [2 * abs(cost[0] / longest - 1) + abs(cost[1] / total - 1) for cost in costs]
    return batches[errors.index(min(errors))]
