"""Gives a command edited copies of its config files.

A copy lies beside its original, and its name starts alike. So whatever the script finds from the config's folder, or
from its name up to the first dot, stays where it is. `planning/search/same_paths.py` checks the rest by trial.
"""

import contextlib
import glob
import os
import secrets
import stat
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from autobs.core.errors import LaunchError
from autobs.core.protocol import COPY_TAG
from autobs.core.records import digest
from autobs.launch.configs import files
from autobs.launch.system.files import read_text, write_text
from autobs.planning.candidate import Edit

_TAG_LENGTH = 8
_OLD_SECONDS = 7 * 24 * 3600  # A job that was given a dry run's command may wait this long in a queue.


@dataclass(frozen=True)
class Copy:
    """The edited text of one config file, and its place."""

    original: str  # As the command names it.
    text: str
    tag: str

    @property
    def path(self) -> str:
        """What the command gets in place of the original."""
        return self._beside(self.original)

    @property
    def target(self) -> str:
        """Where the text is. If the original is a link, so is `path`, since the script may look beside either end."""
        return self._beside(os.path.realpath(self.original))

    @property
    def can_be_written(self) -> bool:
        return all(os.access(os.path.dirname(each) or ".", os.W_OK) for each in (self.path, self.target))

    def write(self) -> None:
        try:
            if os.path.islink(self.target):  # The text would go to the file that it leads to.
                os.unlink(self.target)
            mode = stat.S_IMODE(os.stat(self.original).st_mode)  # A config may hold a password.
            write_text(Path(self.target), self.text, mode=mode)
            if os.path.realpath(self.path) != self.target:
                Path(self.path).unlink(missing_ok=True)
                with contextlib.suppress(FileExistsError):  # Another node was quicker.
                    os.symlink(self.target, self.path)
        except OSError as error:
            raise LaunchError(
                f"an edited copy of {self.original} could not be written beside it: {error.strerror}",
                "copy its folder to a place where you can write, and name the config there",
            ) from None

    def _beside(self, path: str) -> str:
        stem, suffix = os.path.splitext(path)
        return f"{stem}{COPY_TAG}{self.tag}{suffix}"


def for_the_run(args: Sequence[str], edits: Sequence[Edit]) -> list[Copy]:
    """The text decides the name, so each node and each requeue gets the same file, and no job changes another's."""
    return [Copy(path, text, digest(text)[:_TAG_LENGTH]) for path, text in _edited(args, edits)]


def for_a_trial(args: Sequence[str], edits: Sequence[Edit]) -> list[Copy]:
    """These are removed after the trial, so they must be no run's."""
    return [Copy(path, text, secrets.token_hex(_TAG_LENGTH // 2)) for path, text in _edited(args, edits)]


def old_ones(args: Sequence[str]) -> dict[Path, str]:
    """This user's copies that no launch has written for long, each with its tag. One that was edited is the user's."""
    found = {}
    for original in {each for path in files.named_in(args) for each in (Path(path), Path(path).resolve())}:
        for path in original.parent.glob(f"{glob.escape(original.stem)}{COPY_TAG}*{original.suffix}"):
            with contextlib.suppress(OSError, ValueError):
                tag, facts = COPY_TAG + digest(read_text(path))[:_TAG_LENGTH], path.lstat()
                if (
                    path.stem.endswith(tag)
                    and facts.st_uid == os.getuid()
                    and time.time() - facts.st_mtime > _OLD_SECONDS
                ):
                    found[path] = tag
    return found


def replaced(args: Sequence[str], original: str, path: str) -> tuple[str, ...]:
    return tuple(
        word.removesuffix(original) + path if original in (word, word.partition("=")[2]) else word for word in args
    )


def lines_to_edit(args: Sequence[str], edits: Sequence[Edit]) -> Iterator[str]:
    """What the user would change in the originals to get the copies."""
    for path, text in _edited(args, edits):
        before = files.edited(path, (), args)
        is_as_saved = before == files.read(path)[0]  # JSON is laid out anew.
        for number, (old, new) in enumerate(zip(before.splitlines(), text.splitlines(), strict=False), 1):
            if old != new:
                yield f"{path}{f', line {number}' * is_as_saved}:  {new.strip()}"


def _edited(args: Sequence[str], edits: Sequence[Edit]) -> Iterator[tuple[str, str]]:
    changes = [edit for edit in edits if edit.setting.file and edit.is_a_change]
    for path in dict.fromkeys(edit.setting.file for edit in changes):
        text = files.edited(path, [edit for edit in changes if edit.setting.file == path], args)
        if text != files.edited(path, (), args):  # The user may have written a plan's numbers into the file.
            yield path, text
