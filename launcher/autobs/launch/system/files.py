"""Small text files: read as people save them, and written so that no reader sees half of one."""

import codecs
import contextlib
import os
import tempfile
from pathlib import Path

from autobs.core.errors import UsageError
from autobs.core.units import MIB, format_bytes

_LARGEST = MIB
_MARKS = {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}


def read_text(path: Path) -> str:
    """Raises ValueError that completes the sentence "The file …"."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("is not a file")
        with path.open("rb") as file:
            data = file.read(_LARGEST + 1)
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None
    if len(data) > _LARGEST:
        raise ValueError(f"is larger than {format_bytes(_LARGEST)}")
    try:
        text = data.decode(_MARKS.get(data[:2], "utf-8-sig"))
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str, *, replace: bool = True, mode: int | None = None) -> None:
    """Without `replace`, raises FileExistsError if another writer came first."""
    if stream := _stream(path):
        with open(stream, "w", encoding="utf-8", errors="replace", closefd=stream is path) as file:
            file.write(text)
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".autobs-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        with partial.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if mode is not None:
            with contextlib.suppress(PermissionError):  # The file system has no modes.
                partial.chmod(mode)
        try:
            (os.replace if replace else os.link)(partial, path)
        except OSError:
            if replace or path.exists():
                raise
            os.replace(partial, path)  # The file system has no hard links.


def check_writable(path: Path, option: str) -> None:
    """Before the search, whose result would otherwise be lost."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not _stream(path) and (path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK)):
        raise UsageError(f"{option} {path} cannot be written", "name a file in a folder that you can write to")


def would_replace(path: Path) -> bool:
    return path.exists() and not _stream(path)


def _stream(path: Path) -> int | Path | None:
    """What to open if `path` must not be replaced: a pipe, a device, or the job's own log, as /dev/stdout may be."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                return descriptor
    return path if path.exists() and not (path.is_file() or path.is_dir()) else None
