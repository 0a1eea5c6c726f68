"""What the words of the user's code suggest that it will do after the point at which a trial stops."""

import contextlib
import re
from pathlib import Path

from autobs.probe import libraries

_IN_SOURCE = rb"\.backward\(|autograd|\boptim\b|[oO]ptimizer|\.fit\(|Trainer\b"
_OF_EVALUATION = r"(?i)no_grad|inference_mode|(^|_)(eval|test|valid|predict)"
_IN_CODE = r"backward|optim|^fit$|Trainer$|^trainer$"


def script_may_train() -> bool:
    """If not, it only runs a model. The user's modules count, and the libraries' functions that are running."""
    for path in libraries.user_files():
        with contextlib.suppress(OSError):
            if path.endswith(".py") and re.search(_IN_SOURCE, Path(path).read_bytes()):
                return True
    return any(re.search(_IN_CODE, name) for frame in libraries.calling_frames() for name in frame.f_code.co_names)


def running_code_may_evaluate() -> bool:
    own = (frame.f_code for frame in libraries.calling_frames() if not libraries.is_library(frame.f_code.co_filename))
    return any(re.search(_OF_EVALUATION, name) for code in own for name in code.co_names)
