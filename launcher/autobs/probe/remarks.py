"""Lists in a trial's folder that any of its processes can add to, also one that has no probe."""

import contextlib
import os
import posix  # The calls of `os` before they are redirected.


def add(folder: str, name: str, text: str) -> None:
    with contextlib.suppress(FileNotFoundError):  # The trial is over.
        handle = posix.open(f"{folder}/{name}", os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        os.write(handle, os.fsencode(text) + b"\n")
        os.close(handle)
