"""What to tell the user about the files that a trial wrote, or could not write."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping

from autobs.core.oom import Cause
from autobs.core.protocol import FILES_FOLDER, WRITTEN_FOLDER, Failure
from autobs.core.units import MIB, format_bytes

_WORTH_KEEPING = 16 * MIB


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
        refused = re.search(r"(?i)permission denied|readonly database|unable to open database", line)
        if not (refused or re.search(r"(?i)no such file|does not exist", line)):
            continue
        paths = [
            os.path.abspath(word)
            for word in re.findall(r"[\w.~+-]*[/.][\w./~+-]*\w|(?<=['\"])[\w ./~+-]+(?=['\"])", line)
        ]
        held = [path for path in paths if not os.path.exists(path) and _is_only_in_overlay(folder, path)]
        if refused or held:
            near = [
                path
                for path in paths
                if os.path.isdir(os.path.dirname(path))
                and (os.path.exists(path) or f"{os.path.basename(path)}'" in line)
            ]
            where = _shown(os.path.dirname(held[-1])) if held else _shown(near[-1]) if near else "PATH"
            return f"trials may not change your files; if this one has to, let it write for real with --keep {where}"
    return ""


def _is_only_in_overlay(folder: str, path: str) -> bool:
    parent = os.path.dirname(path)
    return os.path.exists(_root(folder) + path) or (os.path.isdir(_root(folder) + parent) and not os.path.isdir(parent))
