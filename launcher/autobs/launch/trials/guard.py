"""Watches what a trial's processes use together: memory, scratch space, and the CPU."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from autobs.core.oom import Cause
from autobs.core.protocol import Failure
from autobs.core.units import format_bytes

_CENSUS_SECONDS = 0.25
_FULL = 0.95
_BUSY_SHARE, _BUSY_BYTES_A_SECOND = 0.03, 256


@dataclass(frozen=True)
class Room:
    host_bytes: int
    counted_bytes: int | None  # The limit on plain resident memory, where SLURM polls it.
    scratch_bytes: int


class Guard:
    def __init__(self, keeper: int, room: Room) -> None:
        self._keeper, self._room = psutil.Process(keeper), room
        self._processes: list[psutil.Process] = []
        self._census = 0.0
        self._work = (time.monotonic(), 0.0, 0.0)

    def memory_failure(self) -> Failure | None:
        if time.monotonic() - self._census > _CENSUS_SECONDS:
            with contextlib.suppress(psutil.Error):
                self._processes = [self._keeper, *self._keeper.children(recursive=True)]
            self._census = time.monotonic()
        used, room = self._sum(lambda process: process.memory_info().rss), self._room.counted_bytes
        if not (room and used > room * _FULL):
            room = self._room.host_bytes
            if used > room * _FULL:  # Only now is it worth counting each shared page once.
                used = self._sum(lambda process: getattr(process.memory_full_info(), "pss", 0))
        if used <= room * _FULL:
            return None
        summary = f"its processes need {format_bytes(used)} of the {format_bytes(room)} of host memory"
        return Failure(Cause.MEMORY, summary, resource="host memory")

    def was_busy(self) -> bool:
        """Since the last call, and by more than the polling of a process that waits."""
        seconds = self._sum(lambda process: sum(process.cpu_times()[:4]))
        moved = self._sum(lambda process: sum(process.io_counters()[-2:]) if hasattr(process, "io_counters") else 0)
        (then, old_seconds, old_moved), self._work = self._work, (time.monotonic(), seconds, moved)
        elapsed = self._work[0] - then
        return (
            abs(seconds - old_seconds) > max(elapsed * _BUSY_SHARE, 0.025)
            or abs(moved - old_moved) > elapsed * _BUSY_BYTES_A_SECOND
        )

    def _sum(self, measure: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                total += measure(process)
        return total
