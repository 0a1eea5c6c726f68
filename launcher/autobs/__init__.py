"""Find the batch size for a PyTorch training script. Importing this package does not import torch."""

import importlib
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = [
    "LaunchError",
    "Microbatcher",
    "Plan",
    "batch_size",
    "captured_eval",
    "captured_training",
    "fastest_batch_size",
    "find_executable_batch_size",
    "grad_accum",
    "is_out_of_memory",
    "language_model_step",
    "lr",
    "plan",
]

# These are imported on first use, since most of them need torch and the command has to start at once.
_MODULE_OF = {
    "LaunchError": "core.errors",
    "is_out_of_memory": "core.oom",
    "batch_size": "core.variables",
    "grad_accum": "core.variables",
    "lr": "core.variables",
    "Plan": "planning.plan",
    "plan": "cli.frontend",
    "Microbatcher": "train.microbatch",
    "captured_eval": "train.captured",
    "captured_training": "train.captured",
    "fastest_batch_size": "train.fastest",
    "find_executable_batch_size": "train.executable",
    "language_model_step": "train.language",
}

if TYPE_CHECKING:
    from autobs.cli.frontend import plan
    from autobs.core.errors import LaunchError
    from autobs.core.oom import is_out_of_memory
    from autobs.core.variables import batch_size, grad_accum, lr
    from autobs.planning.plan import Plan
    from autobs.train.captured import captured_eval, captured_training
    from autobs.train.executable import find_executable_batch_size
    from autobs.train.fastest import fastest_batch_size
    from autobs.train.language import language_model_step
    from autobs.train.microbatch import Microbatcher
else:  # A type checker that saw __getattr__ would accept any misspelt name.

    def __getattr__(name):
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'autobs' has no attribute {name!r}")
        return getattr(importlib.import_module(f"autobs.{_MODULE_OF[name]}"), name)

    def __dir__():
        return sorted({*globals(), *__all__})
