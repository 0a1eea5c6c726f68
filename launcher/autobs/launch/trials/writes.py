"""What to tell the user about the files that a trial wrote, or could not write."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from autobs.core.oom import Cause
from autobs.core.protocol import FILES_FOLDER, WRITTEN_FOLDER, Failure
from autobs.core.units import MIB, format_bytes

_WORTH_KEEPING = 16 * MIB
_REFUSED = r"(?i:permission denied|readonly database|unable to open database)"
_MISSING = r"(?i:no such file|does not exist)"
_PATH = r"[\w.~+-]*[/.][\w./~+-]*\w|(?<=['\"])[\w ./~+-]+(?=['\"])"


def _root(folder: str) -> str:
    return os.path.join(folder, FILES_FOLDER, WRITTEN_FOLDER)


def _shown(path: str) -> str:
    relative = os.path.relpath(path)
    return shlex.quote(path if relative.startswith("..") else relative)


def _fullest(folder: str, sizes: Mapping[str, int]) -> tuple[str, int]:
    """The new folder, or else the folder of the user's, that got the most."""
    totals: Counter[str] = Counter()
    for copy, size in sizes.items():
        if copy.startswith(_root(folder)):
            path = copy.removeprefix(_root(folder))
            while not os.path.isdir(parent := os.path.dirname(path)):
                path = parent
            is_loose = os.path.isfile(_root(folder) + path) and parent != os.getcwd()
            totals[parent if is_loose else path] += size
    return next(iter(totals.most_common(1)), ("", 0))


def early_note(folder: str, sizes: Mapping[str, int]) -> tuple[str, ...]:
    path, size = _fullest(folder, sizes)
    if size < _WORTH_KEEPING:
        return ()
    return (
        f"each trial fills {_shown(path)} again before its first batch; "
        f"if that is a download or a cache, add --keep {_shown(path)}",
    )


def overflow(folder: str, sizes: Mapping[str, int]) -> Failure:
    path, _ = _fullest(folder, sizes)
    hint = f"let trials write there for real with --keep {_shown(path)}, or " if path else ""
    summary = f"it wrote {format_bytes(sum(sizes.values()))}, more than a trial's scratch space may hold"
    return Failure(Cause.OTHER, summary, hint=f"{hint}set TMPDIR to a larger disk")


def refusal_hint(folder: str, text: str) -> str:
    """Native code is refused, or misses a folder that exists only in the overlay."""
    for line in reversed(text.splitlines()):
        if held := _held_back(folder, line):
            where = _shown(os.path.dirname(held))
        elif re.search(_REFUSED, line):
            where = next((_shown(path) for path in reversed(_paths_in(line)) if _is_surely_a_path(path, line)), "PATH")
        else:
            continue
        return f"trials may not change your files; if this one has to, let it write for real with --keep {where}"
    return ""


def missed_by_another_node(folder: str, failure: Failure) -> Failure:
    """`failure`, explained if its node looked for what the trial in `folder` has written."""
    if not (held := _held_back(folder, failure.summary)):
        return failure
    hint = (
        f"another node needs {_shown(held)}, but each node's trial sees only its own writes; "
        "create its folder first, or --keep that folder if it holds no checkpoints"
    )
    return replace(failure, hint=hint, missed_write=True)


def _paths_in(line: str) -> list[str]:
    return [os.path.abspath(word) for word in re.findall(_PATH, line)]


def _is_surely_a_path(path: str, line: str) -> bool:
    return os.path.isdir(os.path.dirname(path)) and (os.path.exists(path) or f"{os.path.basename(path)}'" in line)


def _held_back(folder: str, line: str) -> str | None:
    """The path that an error's `line` is about, if it or its folder exists only in the overlay."""
    for path in reversed(_paths_in(line)) if re.search(f"{_REFUSED}|{_MISSING}", line) else ():
        for each in (path, os.path.dirname(path)):
            if os.path.exists(_root(folder) + each) and not os.path.exists(each):
                return path
    return None
