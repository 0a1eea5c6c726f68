"""Find the batch size for a PyTorch training script. Importing this package does not import torch."""

from autobs.core.variables import batch_size, grad_accum, lr

__version__ = "0.1.0"
__all__ = ["batch_size", "grad_accum", "lr"]
