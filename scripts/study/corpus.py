"""Text that every machine has: the source of Python's standard library, with every tenth module held out."""

import sysconfig
from pathlib import Path

import torch


def modules() -> list[str]:
    return [path.read_text() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]


def texts() -> tuple[str, str]:
    sources = modules()
    return "".join(text for index, text in enumerate(sources) if index % 10), "".join(sources[::10])


def windows(text: str, length: int, count: int) -> torch.Tensor:
    """`count` runs of `length` ASCII characters, from places that do not depend on the run's seed."""
    rows = torch.frombuffer(bytearray(text, "ascii", "replace"), dtype=torch.uint8).unfold(0, length, 1)
    return rows[torch.randint(len(rows), (count,), generator=torch.Generator().manual_seed(0))].long()
