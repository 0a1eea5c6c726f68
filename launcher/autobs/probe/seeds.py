"""Seeds the generators, so that a script with no seed of its own starts each trial with the same weights and data."""

import multiprocessing
import os
import random
import zlib

from autobs.probe.patching import when_imported


def sow(search: str) -> None:
    """`search` is any text that differs between launches. The ranks still draw different numbers."""
    ranks = [
        os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    ]

    def seed() -> int:
        return zlib.crc32(ascii((search, ranks, multiprocessing.current_process().name)).encode())

    random.seed(seed())
    when_imported("numpy.random", lambda module: module.seed(seed()))
    when_imported("torch", lambda module: module.manual_seed(seed()))
