"""Guesses where a dataset's largest samples are, without decoding any."""

import contextlib
import heapq
import os
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils.data import Subset

_FROM_EACH_LIST = 8
_MOST_ENTRIES, _MOST_FILES = 300_000, 10_000  # A file's size may have to come from a network disk.


def likely_largest(dataset: Any) -> list[int]:
    """Its ends, since it may be sorted, and the largest entries of each list that has one entry for each sample."""
    inner: Any = dataset
    places: Sequence[int] = range(len(dataset))
    while isinstance(inner, Subset):
        inner, places = inner.dataset, [int(inner.indices[place]) for place in places]
    lists = [each for each in (inner, *getattr(inner, "__dict__", {}).values()) if type(each) in (list, tuple)]
    lists += [each for each in getattr(inner, "__dict__", {}).values() if getattr(each, "ndim", None) == 1]
    found = []
    for entries in (each for each in lists if len(each) == len(inner)):
        most = _MOST_FILES if any(map(_is_a_file, _parts(entries[0]))) else _MOST_ENTRIES
        weights = ((sum(map(_weight, _parts(entries[place]))), index) for index, place in enumerate(places[:most]))
        found += [index for _, index in heapq.nlargest(_FROM_EACH_LIST, weights)]
    return list(dict.fromkeys((*found, 0, len(dataset) - 1)))


def _parts(entry: Any) -> Iterator[Any]:
    if isinstance(entry, dict | tuple):
        for part in entry.values() if isinstance(entry, dict) else entry:
            yield from _parts(part)
    else:
        yield entry


def _is_a_file(entry: Any) -> bool:
    return isinstance(entry, os.PathLike) or (isinstance(entry, str) and "." in entry[-6:] and os.path.isfile(entry))


def _weight(entry: Any) -> float:
    """The size of the file that it names, or else its length or its value."""
    with contextlib.suppress(OSError, TypeError, ValueError, RuntimeError):
        if _is_a_file(entry):
            return os.path.getsize(entry)
        return float(entry) if getattr(entry, "ndim", None) == 0 or isinstance(entry, int | float) else len(entry)
    return 0
