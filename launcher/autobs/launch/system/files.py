"""Small text files: read with a clear error, and written so that no reader sees half of one."""

import contextlib
import io
import os
import tempfile
from pathlib import Path

from autobs.core.errors import UsageError
from autobs.core.units import MIB, format_bytes

_LARGEST = MIB


def read_bytes(path: Path) -> bytes:
    """Raises ValueError that completes the sentence "The file …"."""
    try:
        if path.exists() and not path.is_file():
            raise ValueError("is not a file")
        if path.stat().st_size > _LARGEST:
            raise ValueError(f"is larger than {format_bytes(_LARGEST)}")
        return path.read_bytes()
    except OSError as error:
        raise ValueError(f"cannot be read: {error.strerror}") from None


def read_text(path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(read_bytes(path)), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise ValueError("is not UTF-8; save it in that encoding") from None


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
