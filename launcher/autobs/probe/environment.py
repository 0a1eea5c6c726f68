"""Watches Python code read environment variables."""

import os
import sys
from collections.abc import Callable
from types import FrameType

from autobs.probe.patching import Hook, around

is_compiling: Callable[[], bool] = lambda: False  # noqa: E731


def stand_aside_for(tells: Callable[[], bool]) -> None:
    """torch.compile traces through `os.environ` and watched numbers, and would break its graph at our hooks."""
    global is_compiling
    is_compiling = tells


def on_read(callback: Callable[[str], None]) -> None:
    @around(type(os.environ), "__getitem__", in_children=True)
    def _(read: Hook, environ: object, name: str | bytes) -> object:
        if not is_compiling() and isinstance(name, str) and _caller().f_code.co_name not in ("copy", "__iter__"):
            callback(name)
        return read(environ, name)


def _caller() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, around.__module__):
        frame = frame.f_back
    return frame
