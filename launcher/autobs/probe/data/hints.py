"""Guesses where a dataset's largest samples are, without decoding any."""

import contextlib
import heapq
import os
import time
from collections.abc import Sequence
from typing import Any

from torch.utils.data import Subset

_FROM_EACH_LIST = 8
_SECONDS = 0.5


def likely_largest(dataset: Any) -> list[int]:
    """Its ends, since it may be sorted, and the largest entries of each list that has one entry for each sample."""
    ends, deadline = [0, len(dataset) - 1], time.monotonic() + _SECONDS
    inner: Any = dataset
    places: Sequence[int] = range(len(dataset))
    while isinstance(inner, Subset):
        inner, places = inner.dataset, [int(inner.indices[place]) for place in places]
    lists = [each for each in (inner, *getattr(inner, "__dict__", {}).values()) if type(each) in (list, tuple)]
    lists += [each for each in getattr(inner, "__dict__", {}).values() if getattr(each, "ndim", None) == 1]
    found = []
    for entries in (each for each in lists if len(each) == len(inner)):
        weights = []
        for index, place in enumerate(places):
            if time.monotonic() > deadline:
                break
            weights.append((_weight(entries[place]), index))
        found += [index for _, index in heapq.nlargest(_FROM_EACH_LIST, weights)]
    return list(dict.fromkeys((*found, *ends)))


def _weight(entry: Any) -> float:
    """The size of the file that it names, or else its length or its value."""
    with contextlib.suppress(OSError, TypeError, ValueError, RuntimeError):
        if isinstance(entry, os.PathLike) or (isinstance(entry, str) and "." in entry[-6:] and os.path.isfile(entry)):
            return os.path.getsize(entry)
        if isinstance(entry, dict | tuple):
            return sum(map(_weight, entry.values() if isinstance(entry, dict) else entry))
        return float(entry) if getattr(entry, "ndim", None) == 0 or isinstance(entry, int | float) else len(entry)
    return 0
