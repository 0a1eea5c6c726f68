"""Sets the running script's intervals to 1 for a moment, so that its evaluation and its checkpoint come at once.

They are found in the variables of the calling frames, and in the objects that those hold. That reaches a flag, a
config file, a constant and a framework's own copy alike, and the script has checked the real values before.
"""

import argparse
import ctypes
import re
import sys
import types
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import torch

from autobs.core.arguments import words
from autobs.probe.server import libraries
from autobs.probe.training import loops
from autobs.probe.training.later.periods import Period

_SAVE = r"sav(e|ing)|checkpoint\w*|ckpt|snapshot"
_WORK = rf"\b(eval\w*|val|valid\w*|test\w*|sampl(e|es|ing)|generat\w+|predict\w*|vis\w*|preview|render|{_SAVE})\b"
_INTERVAL = rf"\b(interval|every|freq\w*|period|next)\b|\b(eval\w*|val|valid\w*|{_SAVE}) (steps|epochs)$"
_OTHER_USE = r"accum|\b(activation|gradient|layers?|blocks?|frames?|last)\b|sampl\w+ freq"
_HOLDS_NO_INTERVAL = (
    type, types.ModuleType, types.FunctionType, argparse.ArgumentParser, torch.Tensor, torch.optim.Optimizer,
    torch.utils.data.Dataset,
)  # fmt: skip
_DEEPEST, _LONGEST_LIST, _MOST_ITEMS, _MOST_VALUES = 7, 64, 1000, 50_000


@dataclass(frozen=True)
class _Slot:
    """A place that holds a value."""

    holder: Any  # A dictionary, or a frame.
    key: Any
    value: Any
    name: str
    owner: str  # The name and the class of what holds it.

    def replace(self, old: Any, new: Any) -> None:
        is_frame = isinstance(self.holder, types.FrameType)
        values = self.holder.f_locals if is_frame else self.holder
        current = values.get(self.key) if is_frame else dict.get(values, self.key)
        if type(current) not in (int, float) or current != old:  # The script has put something else there.
            return
        if is_frame:
            values[self.key] = new
            if sys.version_info < (3, 13):  # Until then, f_locals is only a copy.
                ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.holder), ctypes.c_int(0))
        else:
            dict.__setitem__(values, self.key, new)  # A frozen config refuses its own __setitem__.


class Intervals:
    """The intervals that the script holds at this moment."""

    def __init__(self, periods: Sequence[Period]) -> None:
        self._shortened: list[tuple[_Slot, bool]] = []  # Each with whether it counts epochs.
        for slot in (slot for slot in _slots() if type(slot.value) in (int, float) and slot.value > 1):
            seen = [each for each in periods if (each.name, each.length) == (slot.name, slot.value)]
            name = words(slot.name)
            is_named = re.search(_INTERVAL, name) and re.search(_WORK, f"{words(slot.owner)} {name}")
            if seen or (is_named and not re.search(_OTHER_USE, name)):
                counts_epochs = any(each.counts_epochs for each in seen) if seen else "epoch" in name
                self._shortened.append((slot, counts_epochs))

    def __bool__(self) -> bool:
        return bool(self._shortened)

    def holds(self, period: Period) -> bool:
        return any((slot.name, slot.value) == (period.name, period.length) for slot, _ in self._shortened)

    def shorten(self) -> None:
        for slot, _ in self._shortened:
            slot.replace(slot.value, 1)

    def restore(self, also_of_epochs: bool = True) -> None:
        for slot, counts_epochs in self._shortened:
            if also_of_epochs or not counts_epochs:
                slot.replace(1, slot.value)
        self._shortened = [] if also_of_epochs else [each for each in self._shortened if each[1]]


def texts() -> Iterator[tuple[str, str]]:
    """The strings and paths that the script holds at this moment, each with its name."""
    return ((slot.name, str(slot.value)) for slot in _slots() if issubclass(type(slot.value), str | PurePath))


def _slots() -> Iterator[_Slot]:
    """The nearest come first. No code of the script runs, since only dictionaries and lists are read."""
    queue: deque[tuple[_Slot, int]] = deque()
    for frame in loops.calling_frames():
        queue += ((_Slot(frame, key, value, key, ""), 0) for key, value in frame.f_locals.items())
        if frame.f_globals is not frame.f_locals and not libraries.is_library(frame.f_code.co_filename):
            queue += ((_Slot(frame.f_globals, key, value, key, ""), 0) for key, value in frame.f_globals.items())
    visited = set()
    for _ in range(_MOST_VALUES):
        if not queue:
            return
        slot, depth = queue.popleft()
        if type(slot.value) in (int, float, str) or issubclass(type(slot.value), PurePath):
            yield from [slot] if slot.holder is not None else ()
        elif depth < _DEEPEST and id(slot.value) not in visited and not slot.name.startswith("__"):
            visited.add(id(slot.value))
            queue += ((inner, depth + 1) for inner in _inside(slot))


def _inside(slot: _Slot) -> Iterator[_Slot]:
    value, kind = slot.value, type(slot.value)
    if issubclass(kind, _HOLDS_NO_INTERVAL):
        return
    if kind in (list, tuple):
        items = value if len(value) <= _LONGEST_LIST else ()
        yield from (_Slot(None, None, item, slot.name, slot.owner) for item in items)
        return
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        attributes = None
    for holder in (value, attributes):
        if issubclass(type(holder), dict) and dict.__len__(holder) <= _MOST_ITEMS:
            for key, item in list(dict.items(holder)):
                if key in ("_val", "_content"):  # OmegaConf wraps each value in a node.
                    yield _Slot(holder, key, item, slot.name, slot.owner)
                elif type(key) is str and key not in ("_modules", "_parameters"):
                    yield _Slot(holder, key, item, key, f"{slot.name} {kind.__name__}")
