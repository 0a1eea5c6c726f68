"""Tells a script that only runs a model from one that evaluates it before, or instead of, its training."""

import contextlib
import re
from pathlib import Path

from autobs.probe import libraries

_IN_SOURCE = rb"\.backward\(|autograd|\boptim\b|[oO]ptimizer|\.fit\(|Trainer\b"
_IN_CODE = r"backward|optim|^fit$|Trainer$|^trainer$"


def script_may_train() -> bool:
    """Whether the user's modules, or the libraries' functions that are running, have any word of training."""
    for path in libraries.user_files():
        with contextlib.suppress(OSError):
            if path.endswith(".py") and re.search(_IN_SOURCE, Path(path).read_bytes()):
                return True
    return any(re.search(_IN_CODE, name) for frame in libraries.calling_frames() for name in frame.f_code.co_names)
