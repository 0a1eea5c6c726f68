"""Splits a batch into pieces, and joins the pieces' outputs."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from autobs.train.nested import Tree, is_text_column, leaves, map_leaves


def sample_count(batch: object) -> int:
    lengths = {f"batch{path}": len(leaf) for path, leaf in leaves(batch) if _has_rows(leaf)}
    if not lengths:
        raise TypeError(
            f"found no tensor to split in a batch of type {type(batch).__name__}\n"
            "hint: pass a tensor, or tensors nested in dicts, lists, tuples or dataclasses"
        )
    if len(set(lengths.values())) > 1:
        found = ", ".join(f"{path} has {length}" for path, length in lengths.items())
        raise ValueError(
            f"the batch's tensors differ in their first dimension: {found}\n"
            "hint: keep what all samples share out of the batch, and use it directly in your function"
        )
    if not (count := max(lengths.values())):
        raise ValueError("the batch has no samples")
    return count


def split(batch: Tree, samples: int, count: int) -> list[Tree]:
    """`count` pieces of views. The larger ones come first, so that a failure comes early."""
    size, larger = divmod(samples, count)
    edges = [index * size + min(index, larger) for index in range(count + 1)]

    def piece(rows: slice) -> Tree:
        def cut(leaf: Any) -> object:
            return leaf[rows] if _has_rows(leaf) or (is_text_column(leaf) and len(leaf) == samples) else leaf

        return map_leaves(cut, batch)

    return [piece(slice(*pair)) for pair in itertools.pairwise(edges)]


def join(outputs: Sequence[Tree], shares: Sequence[float]) -> Tree:
    """Concatenates rows, and takes a tensor with no dimensions for a mean over its piece."""

    def join_leaf(*parts: Any) -> object:
        first = parts[0]
        if _has_rows(first):
            return torch.cat(parts) if len(parts) > 1 else first
        if isinstance(first, torch.Tensor) and first.is_floating_point():
            return sum(part * share for part, share in zip(parts, shares, strict=True) if share)
        if is_text_column(first):
            return type(first)(itertools.chain(*parts))
        if first is None:
            return None
        # Refused for a single piece too, or the error would wait for the first shortage of memory.
        kind = f"a {first.dtype} scalar" if isinstance(first, torch.Tensor) else type(first).__name__
        raise TypeError(
            f"cannot join outputs that hold {kind}\n"
            "hint: return only tensors with a row for each sample, and floating-point means"
        )

    return map_leaves(join_leaf, *outputs)


def _has_rows(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.dim() > 0
