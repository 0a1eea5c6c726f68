"""The launcher's line to the keeper, which ends processes, and to the nursery, which starts them."""

import contextlib
import dataclasses
import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from autobs.core.errors import LaunchError
from autobs.core.protocol import Request
from autobs.launch.trials import scratch


class Keeper:
    def __init__(self, pulse: Callable[[], None]) -> None:
        """`pulse` is called while waiting, and may raise."""
        self.scratch, self._pulse, self._received = scratch.new_name(), pulse, b""
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", "autobs.probe", str(theirs.fileno()), self.scratch],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Out of reach of Ctrl-C, and of a kill of the launcher's group.
            )

    def ask(self, order: str, **details: Any) -> Any:
        """Call the nursery's method named `order`."""
        with contextlib.suppress(OSError):  # The missing answer tells.
            self._channel.sendall(json.dumps({"do": order, **details}, default=dataclasses.asdict).encode() + b"\n")
        return self._answer()

    def _answer(self) -> Any:
        while b"\n" not in self._received:
            self._pulse()
            if select.select([self._channel], [], [], 0.1)[0]:
                try:
                    data = self._channel.recv(1 << 16)
                except OSError:
                    data = b""
                if not data:
                    raise self.lost()
                self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return json.loads(line)

    def lost(self) -> LaunchError:
        return LaunchError("the process that starts the trials has died", "it may have been killed", output=self.log())

    def log(self) -> str:
        with contextlib.suppress(OSError):
            return Path(self.scratch, "nursery.log").read_text(errors="replace")[-4000:]
        return ""

    def start_trial(self, request: Request) -> list[int]:
        """The ranks' processes."""
        return list(self.ask("start_ranks", request=request))

    def end_trial(self, folder: str) -> None:
        self._tell_keeper("stop")
        self._answer()  # The second to `start_ranks`: the nursery has seen them go.
        self._tell_keeper(os.path.basename(folder))

    def _tell_keeper(self, line: str) -> None:
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError):
            self.process.stdin.write(f"{line}\n".encode())
        if not self.process.stdout.read(1):
            raise self.lost()

    def close(self) -> None:
        self.process.communicate()
        self._channel.close()
