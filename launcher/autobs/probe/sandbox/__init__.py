"""Keeps a trial (a short test run of the user's script) from changing the user's files.

Three layers work together, and each takes what the one before leaves:

1. `mounts` covers the user's folders with overlayfs, where the kernel allows it. That serves every writer.
2. `redirect` sends Python's file calls and known native writers to copies in scratch space.
3. `landlock`, and the read-only mounts of the first layer, refuse all other writes.

Kept paths (--keep and download caches) are written for real until the trial's first backward pass, or the first
faked answer of a server. Entering the sandbox also holds back writes to servers, which `network` describes.

To "hold back" a write is to let it seem to succeed, while the real file or server stays as it is.
"""

import contextlib
import dataclasses
import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator

import psutil

from autobs.core import leftovers
from autobs.core.protocol import TEMP_FOLDER, Paths
from autobs.core.records import load
from autobs.probe import half_written
from autobs.probe.network import backstop, connections, effects, gate, shims
from autobs.probe.network.libraries import table
from autobs.probe.sandbox import landlock, mounts, open_files
from autobs.probe.sandbox.layout import Layout
from autobs.probe.sandbox.redirect import calls, native
from autobs.probe.sandbox.redirect.journal import Event
from autobs.probe.sandbox.redirect.tree import Tree

_VARIABLE = "_AUTOBS_SANDBOX"  # This environment variable passes the `Layout`, as JSON, to new interpreters.
SITE = os.path.join(os.path.dirname(__file__), "site")
_tree = Tree()  # This process's view of the files. `_open` points it at the current trial's copies.


class Sandbox:
    """Holds back the writes of the process that creates it, and of the trials that this process forks."""

    def __init__(self, scratch: str, paths: Paths, reaper: int, allowed_hosts: tuple[str, ...] = ()) -> None:
        """`reaper` is the pid from which all processes of the trials descend."""
        sys.dont_write_bytecode = True
        python_path = os.pathsep.join(filter(None, (SITE, os.environ.get("PYTHONPATH"))))
        os.environ.update(PYTHONDONTWRITEBYTECODE="1", PYTHONPATH=python_path, _AUTOBS_PACKAGES=_packages())
        kept, caches = (_existing(group) for group in (paths.kept, paths.compiler_caches))
        missing = tuple(path for path in map(os.path.realpath, paths.kept) if not os.path.lexists(path))
        plain = Layout(scratch, os.path.join(scratch, "imports"), kept, caches, missing, allowed_hosts, reaper)
        self._mountable = mounts.isolate(plain, paths.outputs) if paths.may_mount else None
        self._plain = plain
        Tree.create(plain.folder)
        _use(plain)
        if not self._mountable:  # Landlock would forbid this process to mount the trials' overlays.
            landlock.allow_only(plain.writable)
        _install()

    @property
    def stops_native_writes(self) -> bool:
        return bool(self._mountable) or landlock.is_complete()

    @contextlib.contextmanager
    def trial(self, folder: str) -> Iterator[Layout]:
        """Prepare a trial's sandbox and yield its layout.

        Fork the parent of the trial's ranks inside this block, and have it call `enter` with the layout.
        """
        Tree.create(folder)
        layout = dataclasses.replace(self._mountable or self._plain, folder=folder, began=time.time())
        with mounts.covered(layout) if self._mountable else contextlib.nullcontext(layout) as covered:
            yield covered


def enter(layout: Layout) -> None:
    """Put this process, and those that it starts, into the trial's sandbox. It has to outlive them."""
    if layout.mounted_after_step:
        mounts.prepare_to_cover_kept(layout)
    _use(layout)
    waiting = (mounts.waiting(layout, path) for path in layout.mounted_after_step)
    landlock.allow_only((*layout.writable, *layout.mounted, *waiting))
    if layout.owner:
        mounts.drop_privileges()


def stop_keeping() -> tuple[str, ...]:
    """Return the kept paths that the trial has created, or else close the kept paths to real writes.

    Call this when the trial starts to learn.
    If any are returned, the rank must go no further, so that they hold nothing that it learned.
    """
    _tree.catch_up()
    if not _tree.is_closed and (created := list(filter(os.path.lexists, _tree.layout.missing))):
        unfinished = set(map(_tree.as_seen, _note_half_written()))
        if finished := tuple(path for path in created if path not in unfinished):
            return finished
    close_kept_paths()
    return ()


def close_from_a_shim() -> None:
    """Close the kept paths from a process that has not entered the sandbox."""
    _open(load(Layout, json.loads(os.environ[_VARIABLE])))
    close_kept_paths()


def close_kept_paths() -> None:
    """Hold back all later writes to the kept paths, in every process of the trial."""
    _tree.catch_up()
    if not _tree.is_closed:
        _note_half_written()
        if _tree.layout.mounted_after_step:
            mounts.cover_kept(_tree.layout)
        _tree.journal.add(Event.CLOSED)
        _tree.catch_up()
        _note_half_written()  # Another thread may have opened its next file meanwhile.
    open_files.move_to_copies(_tree.layout)


def _note_half_written() -> list[str]:
    return half_written.note(_tree.layout.scratch, psutil.Process(_tree.layout.reaper).children(recursive=True))


def rejoin() -> None:
    """Enter the parent's sandbox, in an interpreter that a trial has started."""
    fields = json.loads(os.environ[_VARIABLE])
    _open(load(Layout, fields))
    _install()


def _packages() -> str:
    """The folders that hold autobs and psutil, for an interpreter of another environment."""
    files = (importlib.util.find_spec(name) for name in ("autobs", "psutil"))
    return os.pathsep.join(os.path.dirname(os.path.dirname(str(spec and spec.origin))) for spec in files)


def _existing(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(os.path.realpath(path) for path in paths if os.path.exists(path))


def _open(layout: Layout) -> None:
    _tree.open(layout)
    gate.policy = gate.Policy(layout.folder, layout.allowed_hosts, layout.reaper)


def _use(layout: Layout) -> None:
    _open(layout)
    shims.put_on_path(_packages())
    temp = os.path.join(layout.folder, TEMP_FOLDER)
    os.makedirs(temp, exist_ok=True)
    os.environ.update({"TMPDIR": temp, _VARIABLE: json.dumps(dataclasses.asdict(layout))})
    tempfile.tempdir = None


def _install() -> None:
    def note_process() -> None:
        leftovers.add_shared_memory(_tree.layout.scratch)

    note_process()
    os.register_at_fork(after_in_child=note_process)
    calls.install(_tree, close_kept_paths)
    native.install(_tree)
    table.install()
    backstop.install()
    connections.install()
    effects.install()
    gate.before_made_up_answer = close_kept_paths
    shims.guard_subprocess(SITE)
