"""Undoes what trial steps do to weights, optimizers and random generators."""

import contextlib
import copy
import random
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from autobs.train.nested import map_tensors, tensors


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


class Snapshot:
    """Values as they were when first seen. The copies are on the host, to leave the card to the trials."""

    def __init__(self) -> None:
        # Weak, so that a step that builds its own model does not keep it alive.
        self._values = WeakIdKeyDictionary()
        self._optimizers: weakref.WeakKeyDictionary[torch.optim.Optimizer, Any] = weakref.WeakKeyDictionary()
        self._buffers = WeakIdKeyDictionary()  # By module, because a forward pass may rebind its buffers.

    def watching_modules(self) -> contextlib.AbstractContextManager[object]:
        """Saves each module that runs inside the block. This slows a step, so do not time one."""
        return register_module_forward_pre_hook(self._save_module)

    def save_optimizer(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if optimizer not in self._optimizers:
            layout = map_tensors(lambda same: same, (dict(optimizer.state), optimizer.param_groups))
            self._optimizers[optimizer] = layout
            self._save(tensors(layout))

    def restore(self) -> None:
        for optimizer, (state, groups) in self._optimizers.items():
            optimizer.state.clear()
            optimizer.state.update(state)
            for group, saved in zip(optimizer.param_groups, groups, strict=False):
                group.update(saved)
        for module, buffers in self._buffers.items():
            for name, buffer in buffers.items():
                setattr(module, name, buffer)
        for tensor, value in self._values.items():
            with torch.inference_mode(tensor.is_inference()):
                if tensor.shape != value.shape:  # Quantisation observers resize their buffers.
                    tensor.resize_(value.shape)
                tensor.detach().copy_(value)
            if tensor.requires_grad:
                tensor.grad = None

    def _save_module(self, module: torch.nn.Module, _: object) -> None:
        if torch.compiler.is_compiling():
            return
        for part in module.modules():
            self._buffers.setdefault(part, dict(part.named_buffers(recurse=False)))
        self._save(module.buffers())
        if torch.is_grad_enabled():
            self._save(parameter for parameter in module.parameters() if parameter.requires_grad)

    def _save(self, found: Iterable[torch.Tensor]) -> None:
        for tensor in found:
            if tensor not in self._values and _can_be_written(tensor):
                self._values[tensor] = _on_host(tensor)


@contextlib.contextmanager
def undone_afterwards(others: Iterable[Stateful]) -> Iterator[Snapshot]:
    """Restores the random state, `others`, every optimizer that steps, and the modules that were watched."""
    snapshot = Snapshot()
    with contextlib.ExitStack() as undo:
        undo.enter_context(torch.random.fork_rng(range(torch.cuda.device_count())))
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        for other in others:
            undo.callback(other.load_state_dict, copy.deepcopy(map_tensors(_on_host, other.state_dict())))
        undo.callback(snapshot.restore)
        undo.enter_context(register_optimizer_step_pre_hook(snapshot.save_optimizer))
        yield snapshot


def _can_be_written(tensor: torch.Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.layout != torch.strided:
        return False
    return not any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().to("cpu", copy=True)
