"""Lists the files outside scratch space that must be deleted when a trial run of the script ends, however it ends.

The list is a folder of links in scratch space, so it outlives the trial's processes. Each link holds a glob pattern.
"""

import contextlib
import glob
import hashlib
import os
import posix  # The calls of `os` before they are redirected.

_FOLDER = "leftovers"


def prepare(scratch: str) -> None:
    os.mkdir(f"{scratch}/{_FOLDER}")


def add_file(scratch: str, path: str) -> None:
    """List a file for deletion, such as the copy of a config, or a lock file that would hang every later run."""
    _add(scratch, glob.escape(path))


def discard_file(scratch: str, path: str) -> None:
    """Take a file off the list, without deleting it."""
    with contextlib.suppress(FileNotFoundError):
        posix.unlink(_link(scratch, glob.escape(path)))


def add_shared_memory(scratch: str) -> None:
    """List the files in /dev/shm that are named after this process, and outlive it unless it shuts down cleanly.

    They are torch's shared tensors, and the file in which LLVM's and Intel's OpenMP register, as with conda's torch.
    """
    for name in (f"torch_{os.getpid()}_*", f"__KMP_REGISTERED_LIB_{os.getpid()}_*"):
        _add(scratch, f"/dev/shm/{name}")


def remove_files(scratch: str) -> None:
    """Delete all listed files. Call this only when the processes that made them have ended."""
    for link in glob.glob(f"{glob.escape(scratch)}/{_FOLDER}/*"):
        for path in (*glob.glob(posix.readlink(link)), link):
            with contextlib.suppress(OSError):
                posix.unlink(path)


def _link(scratch: str, pattern: str) -> str:
    return f"{scratch}/{_FOLDER}/{hashlib.sha256(os.fsencode(pattern)).hexdigest()}"


def _add(scratch: str, pattern: str) -> None:
    with contextlib.suppress(OSError):  # It is listed already, or the search is over.
        posix.symlink(pattern, _link(scratch, pattern))
