"""`range` and `islice` read their limit in native code, so the user's modules get ones that tell how far they are."""

import itertools
import os
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from autobs.probe import environment, libraries
from autobs.probe.watching.numbers import Watched, plain

Follow = Callable[[Iterable[Any], int, int], Iterator[Any]]  # It gets the items, the first index and the limit.


class _Range(Sequence[int]):
    def __init__(self, numbers: range, iterate: Callable[[], Iterator[int]]) -> None:
        self._numbers, self._iterate = numbers, iterate

    def __iter__(self) -> Iterator[int]:
        return self._iterate()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __reduce__(self) -> Any:
        return self._numbers.__reduce__()


class Loops:
    """The stand-ins are in place only until training starts, by when the loops that matter have begun."""

    def __init__(self, follower_at: Callable[[types.FrameType], Follow]) -> None:
        self._follower_at, self._process = follower_at, os.getpid()
        self._follows_any_range = False
        self._replaced: list[tuple[dict[str, Any], str, Any]] = []
        self._itertools = types.SimpleNamespace(**vars(itertools) | {"islice": self._islice})

    def install(self, with_any_range: bool) -> None:
        """While the model is being built, only a range over a watched number is followed."""
        self._follows_any_range = with_any_range
        modules = [*libraries.user_modules(), *filter(None, [sys.modules.get("tqdm.std")])]
        for names in map(libraries.attributes_of, modules):
            for name, real, ours in (
                ("islice", itertools.islice, self._islice),
                ("itertools", itertools, self._itertools),
                ("range", None, self._range),
            ):
                if names.get(name) is real:
                    self._replaced.append((names, name, real))
                    names[name] = ours

    def remove(self) -> None:
        while self._replaced:
            names, name, real = self._replaced.pop()
            names.update({name: real}) if real else names.pop(name, None)

    def _stands_aside(self) -> bool:
        return environment.is_compiling() or os.getpid() != self._process

    def _range(self, *args: Any) -> Sequence[int]:
        if self._stands_aside() or not (self._follows_any_range or any(isinstance(each, Watched) for each in args)):
            return range(*map(plain, args))
        numbers, follow = range(*args), self._follower_at(sys._getframe(1))
        first, limit = (numbers.start, args[-1]) if len(args) < 3 else (0, len(numbers))
        return _Range(numbers, lambda: follow(numbers, first, limit))

    def _islice(self, items: Iterable[Any], *args: Any) -> Iterator[Any]:
        sliced = itertools.islice(items, *args)
        if self._stands_aside() or len(args) != 1 or args[0] is None:
            return sliced
        return self._follower_at(sys._getframe(1))(sliced, 0, args[0])
