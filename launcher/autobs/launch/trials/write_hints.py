"""Builds hints, mostly about --keep, from the files that a trial wrote or could not write.

A trial is a test run of the script in a sandbox, which sends writes to scratch space unless their path is kept.

A write that is "held back" goes to scratch space, and the real file stays as it is.
"""

import itertools
import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from autobs.core.observations import Failure
from autobs.core.oom import Cause
from autobs.core.units import MIB, format_bytes
from autobs.launch.trials import kept_paths

_WORTH_KEEPING = 16 * MIB  # --keep is suggested for a path to which the set-up wrote this much.
# If the set-up took this long, the smaller size is enough for that suggestion.
_LONG_SECONDS, _MORE_THAN_A_LOG = 10, MIB // 4
# The errors of a write that the sandbox has refused, as the kernel and SQLite word them.
_REFUSED = (
    r"(?i:permission denied|read-only file system|value too large for defined"
    r"|readonly database|unable to open database)"
)
_MISSING = r"(?i:no such file|does not exist)"
# A path in an error message is either in quotes (`_QUOTED`), or a word with a slash or a dot (`_BARE`).
_QUOTED = "(?<=['\"\u2018])[^'\"\u2018\u2019]+(?=['\"\u2019])"
_BARE = r"(?<=cannot create )[\w./~+-]+|[\w.~+-]*[/.][\w./~+-]*\w"
_NAMED_AS_A_CHECKPOINT = (
    r"(?i)checkpoint|ckpt|\.distcp$"
    r"|(model|weights|best|last|latest|epoch|state).*\.(pt|pth|safetensors|bin|pkl|pickle|h5|npz|onnx|tar)$"
)
# This wider pattern takes any .pt file, though such a file may also be prepared data.
_MAY_BE_A_CHECKPOINT = rf"{_NAMED_AS_A_CHECKPOINT}|\.(pt|pth|safetensors|pth\.tar)$"
_MOST_NAMES_SEARCHED = 20_000
_MOST_PATHS_LISTED = 8
_IS_A_CACHE = "that is a download or a cache"
_NOT_REDIRECTED = "the script tried to write or delete a file, and the trial refused that to protect your files"
_OTHERWISE = "or do that step by itself before the launch, and let the script skip it"
_PREPARE_FIRST = "if it only prepares data, run that step once before the launch"


class Writes:
    """The writes of the trial in `folder`."""

    def __init__(self, folder: str, kept: Sequence[str]) -> None:
        self._roots = kept_paths.layers(folder)
        self._kept = [os.path.realpath(path) for path in kept]

    def paths(self) -> list[str]:
        """What the trial has written, the nearest to the root first. A folder counts if it is empty."""
        found = [
            os.path.join(parent, name).removeprefix(root).rstrip("/")
            for root in self._roots
            for parent, folders, names in os.walk(root)
            for name in names or ([] if folders else [""])
        ]
        return sorted(filter(None, found), key=lambda path: (path.count("/"), path))

    def early_note(self, sizes: Mapping[str, int], seconds: float) -> tuple[str, ...]:
        """A warning if the trial wrote much, or for long, in the `seconds` before it trained.

        `sizes` has the bytes of each file in its folder.
        """
        (path, size), *others = self._by_size(sizes)
        if size < (_WORTH_KEEPING if seconds < _LONG_SECONDS else _MORE_THAN_A_LOG) or self._is_kept(path):
            return ()
        note = f"each trial spends time writing `{_shown(path)}` again before its first batch"
        if warning := self._checkpoint_warning(path):
            return (f"{note}; {warning}",)
        note += f"; {_add_keep(path)}"
        # A script that finds only a part of its prepared files may skip making the rest.
        rest = (other for other, _ in others if not (self._is_kept(other) or self._checkpoint_warning(other)))
        if listed := ", ".join(map(_shown, itertools.islice(rest, _MOST_PATHS_LISTED))):
            note += f"; then also give a --keep for each file that the same step writes (the trial also wrote {listed})"
        return (note,)

    def overflow(self, sizes: Mapping[str, int], has_stepped: bool) -> Failure:
        """The failure of a trial that has filled its scratch space."""
        path, _ = self._by_size(sizes)[0]
        hints = ["set TMPDIR to a larger disk"]
        if path and not has_stepped and self._is_kept(path):
            hints.append(f"trials write {_shown(path)} in place only if it exists, so prepare it before the launch")
        elif path and not has_stepped:  # Later writes are held back in kept folders too.
            hints.append(f"most of it went to `{_shown(path)}`; {self._keep_advice(path)}")
        summary = f"it wrote {format_bytes(sum(sizes.values()))}, more than a trial's scratch space may hold"
        return Failure(Cause.OTHER, summary, hint="\n".join(hints))

    def refusal_hint(self, output: str, has_stepped: bool) -> str:
        """A hint if native code was refused a write, or missed a folder that exists only in scratch space."""
        hint = ""
        for line in reversed(output.splitlines()):
            if line.startswith("  "):  # A traceback quotes source code.
                continue
            is_refusal = re.search(_REFUSED, line)
            path = _held_back(line, self._roots[:1])
            if not path and is_refusal:
                path = next(filter(_is_in_a_folder, _paths_in(line)), None)
            if not path:
                if is_refusal:
                    hint = f"{_NOT_REDIRECTED}; {_PREPARE_FIRST}"
                continue
            if not os.access(_nearest_existing(path), os.W_OK):  # The real run would be refused too.
                return ""
            name, path = os.path.basename(path), _to_keep(path)
            if not os.path.lexists(path):  # --keep can open only an existing path to such a writer.
                return (
                    f"{_NOT_REDIRECTED}\nif `{_shown(path)}` is only for prepared data or logs, create it before the "
                    f"launch, as the script would, and add --keep {_shown(path)} (trials may then really write "
                    "there); otherwise, run this script without autobs-launch"
                )
            if self._is_kept(path):
                return f"{_NOT_REDIRECTED}; {_PREPARE_FIRST}"
            if has_stepped:
                return (
                    f"{_NOT_REDIRECTED}\nit came after training began, so it may hold what the trial learned; "
                    f"{self._keep_advice(path, 'the real run never reads it back', name)}"
                )
            return f"{_NOT_REDIRECTED}\n{self._keep_advice(path)}\n{_OTHERWISE}"
        return hint

    def missed_by_another_node(self, failure: Failure) -> Failure:
        """`failure`, explained if its node looked for what this trial has written."""
        if not (held := _held_back(failure.summary, self._roots)):
            return failure
        hint = (
            f"another node needs {_shown(held)}, but each node's trial sees only its own writes; before the next "
            f"launch, create the folder that holds it on every node, or {self._keep_advice(_to_keep(held))}"
        )
        return replace(failure, hint=hint, missed_write=True)

    def _keep_advice(self, path: str, condition: str = _IS_A_CACHE, *more: str) -> str:
        """The advice to add --keep `path` if `condition` holds, or a warning if it holds checkpoints.

        `more` are the names of files that the trial tried to write there after training began.
        """
        return self._checkpoint_warning(path, *more) or _add_keep(path, condition)

    def _checkpoint_warning(self, path: str, *more: str) -> str:
        """The warning against --keep `path` if it holds checkpoints, or "". `more` is as for `_keep_advice`."""
        # What a trial wrote before its first step is prepared data, such as PyG's .pt files, unless its name differs.
        of_the_trial = _MAY_BE_A_CHECKPOINT if more else _NAMED_AS_A_CHECKPOINT
        checkpoints = itertools.chain(
            (name for name in (*more, *_names_under(path)) if re.search(_MAY_BE_A_CHECKPOINT, name)),
            (name for root in self._roots for name in _names_under(root + path) if re.search(of_the_trial, name)),
        )
        if checkpoint := next(checkpoints, None):
            return (
                f"`{_shown(path)}` also holds checkpoints, such as {checkpoint}, which --keep {_shown(path)} would "
                "let trials change or delete; give the other files a folder of their own, and keep that one"
            )
        return ""

    def _is_kept(self, path: str) -> bool:
        return any(Path(os.path.realpath(path)).is_relative_to(kept) for kept in self._kept)

    def _by_size(self, sizes: Mapping[str, int]) -> list[tuple[str, int]]:
        """The paths that the trial wrote to, as --keep would name them, with their bytes. The largest is first."""
        totals: Counter[str] = Counter()
        for root, (copy, size) in itertools.product(self._roots, sizes.items()):
            if copy.startswith(root):
                path = copy.removeprefix(root)
                while not os.path.isdir(parent := os.path.dirname(path)):
                    path = parent
                totals[_to_keep(path, is_folder=os.path.isdir(root + path))] += size
        return totals.most_common() or [("", 0)]


def _add_keep(path: str, condition: str = _IS_A_CACHE) -> str:
    """The advice to add --keep `path` if `condition` holds, with what that allows a trial to do."""
    effect = "write there"
    if os.path.isdir(path) and any(_names_under(path)):
        effect = f"change or delete the files that `{_shown(path)}` already holds"
    return f"if {condition}, add --keep {_shown(path)} (trials may then really {effect})"


def _held_back(line: str, roots: Sequence[str]) -> str | None:
    """The path that an error's `line` is about, if it or its folder exists only under one of the `roots`."""
    for path in _paths_in(line) if re.search(f"{_REFUSED}|{_MISSING}", line) else ():
        for root, looked_for in itertools.product(roots, (path, os.path.dirname(path))):
            if os.path.exists(root + looked_for) and not os.path.exists(looked_for):
                return path
    return None


def _to_keep(path: str, is_folder: bool | None = None) -> str:
    """A folder itself, or a file's folder, but never one as wide as the working folder or the home."""
    if is_folder is None:
        is_folder = os.path.isdir(path) or not (os.path.exists(path) or Path(path).suffix)
    parent = os.path.dirname(path)
    is_wide = any(Path(own).is_relative_to(parent) for own in (os.getcwd(), os.path.expanduser("~"), "/tmp"))
    return path if is_folder or is_wide else parent


def _shown(path: str) -> str:
    relative = os.path.relpath(path)
    return shlex.quote(path if relative.startswith("..") else relative)


def _names_under(path: str) -> Iterator[str]:
    names = (name for _, folders, files in os.walk(path) for name in (*files, *folders))
    return itertools.islice([os.path.basename(path)] if os.path.isfile(path) else names, _MOST_NAMES_SEARCHED)


def _paths_in(line: str) -> list[str]:
    """The words of an error that may be paths, likeliest first."""
    words = (*reversed(re.findall(_QUOTED, line)), *reversed(re.findall(_BARE, line[:2000])))
    return [os.path.abspath(word) for word in words if "\0" not in word and not re.search(_REFUSED, word)]


def _is_in_a_folder(path: str) -> bool:
    """Whether `path` could be a file. The name of an exception's class, such as `sqlite3.Error`, could not."""
    return os.path.isdir(os.path.dirname(path)) and not re.search(r"(Error|Exception|\.(cpp|cc|rs|c))$", path)


def _nearest_existing(path: str) -> str:
    return next(str(ancestor) for ancestor in (Path(path), *Path(path).parents) if os.path.exists(ancestor))
