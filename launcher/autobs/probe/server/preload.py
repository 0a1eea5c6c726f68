"""Imports libraries once, for all trials, as long as a fork stays safe and changes nothing.

An import cannot be undone, so each is tried in a fork. If it went well the fork carries on in its
parent's place, and if not it exits.
"""

import gc
import os
import select
import signal
import sys
from collections.abc import Sequence

import psutil

from autobs.core import leftovers
from autobs.core.protocol import Program
from autobs.probe import environment, libraries
from autobs.probe.memory.host_meter import LibraryPages
from autobs.probe.server import fork_safety
from autobs.probe.server.leading_imports import leading_imports

_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"
# An import is kept, or left out, or left out together with the imports that follow it.
_GOOD, _SKIP, _STOP = b"g", b"s", b"x"


class Preloader:
    """Imports libraries into the fork server, so that each trial starts with them loaded."""

    def __init__(self, program: Program, scratch: str) -> None:
        self._program, self._scratch = program, scratch
        self._read: set[str] = set()
        self._is_over = sys.platform != "linux"
        self.pages = LibraryPages()
        environment.on_read(self._read.add)

    def load_leading(self) -> None:
        statements, may_configure_torch = leading_imports(self._program)
        self._load(statements)
        if "torch" in sys.modules and not may_configure_torch:
            self._load(["import torch._dynamo"])  # Every optimizer imports it, and that takes seconds.

    def _load(self, statements: Sequence[str]) -> None:
        by_package: dict[str, list[str]] = {}
        for each in statements:
            by_package.setdefault(each.split()[1].partition(".")[0], []).append(each)
        for package, group in by_package.items():
            if self._is_over or all(source.removeprefix("import ") in sys.modules for source in group):
                continue
            if package in sys.stdlib_module_names:
                _run(group)
            else:  # What the script imports next may depend on what an import that was left out does.
                self._is_over = self._try_in_fork(group) == _STOP
        gc.freeze()  # Otherwise each trial's garbage collector would copy every page.

    def _try_in_fork(self, statements: Sequence[str]) -> bytes:
        reading, writing = os.pipe()
        if fork := os.fork():
            os.close(writing)
            verdict = _await(fork, reading, self._program.timeout)
            if verdict == _GOOD:
                os._exit(0)
            os.close(reading)
            os.kill(fork, signal.SIGKILL)
            os.waitpid(fork, 0)
            leftovers.remove_files(self._scratch)  # The import may have been building an extension.
            return verdict
        verdict = _STOP
        try:
            verdict = self._judge(statements)
        finally:
            os.write(writing, verdict)
            if verdict != _GOOD:
                os._exit(0)
        os.close(reading)
        os.close(writing)
        self.pages.note()
        return verdict

    def _judge(self, statements: Sequence[str]) -> bytes:
        users, had_check = libraries.user_files(), _NVML_CHECK in os.environ
        os.environ.setdefault(_NVML_CHECK, "1")  # With this, torch.cuda.is_available() does not initialise CUDA.
        self._read.clear()
        complete = _run(statements)
        if not had_check:
            del os.environ[_NVML_CHECK]
        if libraries.user_files() != users or psutil.Process().children() or not fork_safety.is_safe():
            return _STOP
        return _GOOD if complete and self._read.isdisjoint(self._program.varying) else _SKIP


def _run(statements: Sequence[str]) -> bool:
    """Run the imports, and return whether any worked. If the script needs one that failed, it will say so itself."""
    failures = 0
    gc.disable()
    for statement in statements:
        try:
            exec(statement, {})
        except Exception:
            failures += 1
    gc.enable()
    return failures < len(statements)


def _await(process: int, pipe: int, timeout: float) -> bytes:
    """Wait for the fork's verdict. An import may be slow, but it is given up if it idles for `timeout` seconds."""
    worked = None
    while not select.select([pipe], [], [], timeout)[0]:
        earlier, worked = worked, sum(psutil.Process(process).cpu_times()[:2])
        if worked - (earlier or 0) < timeout / 20:
            return _STOP
    return os.read(pipe, 1) or _STOP
