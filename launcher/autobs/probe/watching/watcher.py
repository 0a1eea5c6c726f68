"""Hands the script watched numbers, and records what it sets them against."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from autobs.core import names
from autobs.core.protocol import MOST_EPOCHS, Sighting, Usage, Use
from autobs.probe.libraries import place_of
from autobs.probe.reporter import Reporter
from autobs.probe.watching import numbers
from autobs.probe.watching.loops import Follow, Loops
from autobs.probe.watching.numbers import Index, Watched

_FIRST_SIGHTINGS, _MOST_USES = 4, 500


@dataclass
class _Progress:
    """How far a loop has come."""

    next_index: int
    marks: set[int]  # The indices that the script waits for, if it may count epochs.


class Watcher:
    """Keeps the last use of each number in a step, and adds it to that place's sightings when the step ends."""

    def __init__(self, reporter: Reporter, is_on: bool) -> None:
        self._reporter, self._is_on, self.loops = reporter, is_on, Loops(self._follower_at)
        self._latest: dict[Use, tuple[float, float]] = {}
        self._sightings: dict[Use, tuple[Sighting, ...]] = {}
        self._hurried: dict[Use, numbers.Key] = {}
        self._counters: tuple[int, ...] = ()  # While intervals are hurried, the values that a counter may have.
        self._accumulation = 0
        self._progress: dict[str, _Progress] = {}
        self.is_in_model = self.ends_loops = False
        numbers.spare_strict_libraries()

    @property
    def uses(self) -> tuple[Use, ...]:
        """Most numbers only ever meet a constant, which says nothing."""
        return tuple(
            replace(use, sightings=seen, marks=self._marks(use, seen[-1].number - 1))
            for use, seen in self._sightings.items()
            if _has_moved(seen) or use.usage in (Usage.LOOP, Usage.FIXED_PERIOD) or _waits_for_an_epoch(use)
        )

    def watched(self, value: Any, name: str) -> Any:
        """For a value that a parser is about to hand to the script. A model's dimensions are left alone."""
        if not self._is_on or type(value) is not int or value < 2:
            return value
        is_a_shape = names.suggest(f"{names.SHAPE}|{names.BATCH}", [name]) and not names.suggest(names.COUNT, [name])
        is_other = is_a_shape or names.suggest(f"{names.ACCUMULATION}|{names.NOT_A_BATCH}", [name])
        return value if is_other else Watched(value, (name,))

    def parsed(self) -> None:
        if self._is_on:
            self._reporter.update(has_watched_numbers=True)
            self.loops.install(with_any_range=False)

    def watch_what_is_held(self, with_loops: bool) -> None:
        """This reaches any config, a module's constants, and a framework's own copy of a setting."""
        from autobs.probe.watching.holders import slots

        for slot in slots() if self._is_on else ():
            is_a_number = type(slot.value) is int and len(slot.name) > 1
            if is_a_number and slot.holder is not None and (slot.is_own or names.suggest(names.COUNT, [slot.name])):
                # A frozen config refuses its own __setitem__.
                dict.__setitem__(slot.holder, slot.key, self.watched(slot.value, slot.name))
        numbers.listener = self._used
        self._reporter.update(has_watched_numbers=self._is_on)
        if with_loops and self._is_on:
            self.loops.install(with_any_range=True)

    @contextlib.contextmanager
    def looking_away(self) -> Iterator[None]:
        """For our own arithmetic with the script's numbers."""
        listener, numbers.listener = numbers.listener, None
        yield
        numbers.listener = listener

    def saw(self, use: Use, number: float, counter: float) -> None:
        self._latest[use] = numbers.plain(number), numbers.plain(counter)

    def stepped(self, batches: int, epoch: int) -> None:
        latest, self._latest = self._latest, {}
        for use, (number, counter) in latest.copy().items():
            if use in self._sightings or len(self._sightings) < _MOST_USES:
                first = self._sightings.get(use, ())[:_FIRST_SIGHTINGS]
                self._sightings[use] = (*first, Sighting(batches, epoch, number, counter))

    def hurry_intervals(self, counters: Iterable[int], accumulation: int) -> None:
        """Until `restore_intervals`, each interval is 1 the next time that the script checks it."""
        self._counters, self._accumulation = tuple(counters), accumulation

    def restore_intervals(self) -> None:
        for key in self._hurried.values():
            numbers.pretended.pop(key, None)
        self._counters = ()

    def marks_ahead(self, loop: Use) -> tuple[int, ...]:
        """The last index is always among them."""
        return self._marks(loop, loop.sightings[-1].number)

    def _marks(self, use: Use, end: float) -> tuple[int, ...]:
        progress = self._progress.get(use.place) if use.usage is Usage.LOOP else None
        return tuple(sorted(each for each in progress.marks if progress.next_index <= each < end)) if progress else ()

    def skip_to(self, loop: Use, index: int) -> None:
        self._progress[loop.place].next_index = index

    def _used(self, usage: Usage, number: Watched, counter: float, frame: FrameType) -> None:
        use = Use(place_of(frame), usage, number.names)
        self.saw(use, number, counter)
        if usage is not Usage.INTERVAL or not self._counters or int(number) == self._accumulation:
            return
        has_grown = _has_moved(self._sightings.get(use, ()))
        if use in self._hurried:
            numbers.pretended.pop(number.key, None)
        elif has_grown or (not self.is_in_model and any(abs(counter - each) <= 1 for each in self._counters)):
            self._hurried[use], numbers.pretended[number.key] = number.key, 1

    def _follower_at(self, frame: FrameType) -> Follow:
        place = place_of(frame)

        def follow(items: Iterable[Any], first: int, limit: int) -> Iterator[Any]:
            use = Use(place, Usage.LOOP, getattr(limit, "names", ()))
            may_skip = isinstance(items, range) and items.step == 1 and len(items) <= MOST_EPOCHS
            progress = self._progress[place] = _Progress(first, {int(limit) - 1} if may_skip else set())
            try:
                for index, item in enumerate(items, first):
                    if self.ends_loops:
                        return
                    if index >= progress.next_index:
                        progress.next_index = index + 1
                        self.saw(use, limit, index)
                        yield Index.of(item, progress.marks) if may_skip else item
            finally:  # Only a loop that is still running at the end of a step counts.
                self._latest.pop(use, None)

        return follow


def _has_moved(sightings: Iterable[Sighting]) -> bool:
    return len({each.counter for each in sightings}) > 1


def _waits_for_an_epoch(use: Use) -> bool:
    """Its counter moves only once an epoch has ended, which a trial may not live to see."""
    return use.usage is Usage.THRESHOLD and names.suggest(names.EPOCHS, use.names)
