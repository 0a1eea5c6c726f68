"""Spares a trial torch's half-second back-off, which a rank pays for being quicker than rank 0."""

import contextlib
import socket
import time
from types import ModuleType
from typing import Any

from autobs.probe.patching import Hook, around

_PATIENCE_SECONDS = 5


def hasten(rendezvous: ModuleType) -> None:
    @around(rendezvous, "_create_c10d_store")
    def _(create: Hook, hostname: str, port: int, rank: int, *args: Any, **kwargs: Any) -> Any:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while rank and time.monotonic() < deadline:
            with contextlib.suppress(OSError), socket.create_connection((hostname, port), _PATIENCE_SECONDS):
                break
            time.sleep(0.01)
        return create(hostname, port, rank, *args, **kwargs)
