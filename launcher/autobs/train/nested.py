"""Walks over tensors nested in mappings, lists, tuples and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

Tree = TypeVar("Tree")


def leaves(tree: object, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each leaf with the subscripts that reach it, such as `['inputs'][0]`."""
    children = _children(tree)
    if children is None:
        yield path, tree
        return
    for key, child in children.items():
        yield from leaves(child, f"{path}[{key!r}]")


def tensors(tree: object) -> list[torch.Tensor]:
    return [leaf for _, leaf in leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_leaves(change: Callable[..., object], tree: Tree, *alike: Tree) -> Tree:
    """A tree of the same containers, holding `change(leaf, *the leaves of alike in that place)`."""
    children = _children(tree)
    if children is None:
        changed: Any = change(tree, *alike)
    else:
        others = [_children(other) or {} for other in alike]
        changed = _rebuild(
            tree,
            {key: map_leaves(change, child, *(o[key] for o in others)) for key, child in children.items()},
        )
    return changed  # type: ignore[no-any-return]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], tree: Tree) -> Tree:
    return map_leaves(lambda leaf: change(leaf) if isinstance(leaf, torch.Tensor) else leaf, tree)


def is_text_column(node: object) -> bool:
    """A DataLoader collates strings into a list, which is a leaf just as a tensor is."""
    return isinstance(node, list | tuple) and bool(node) and all(isinstance(item, str) for item in node)


def _children(node: object) -> Mapping[Any, Any] | None:
    if isinstance(node, Mapping):
        return node
    if isinstance(node, list | tuple) and not is_text_column(node):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type | torch.nn.Module):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _rebuild(node: Any, children: dict[Any, Any]) -> object:
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(children.values())
    if isinstance(node, Mapping) and not isinstance(node, dict | UserDict):
        return children  # A copy of an unknown mapping may share its storage with the original.
    rebuilt = copy.copy(node)  # Subclasses have constructors of their own.
    for key, child in children.items():
        if isinstance(rebuilt, dict | UserDict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)
    return rebuilt
