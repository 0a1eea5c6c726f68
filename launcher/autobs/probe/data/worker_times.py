"""Times how long a DataLoader's workers take to make a batch.

Workers fill their queue whenever a trial pauses. If they are only a little slower than the training, that stock lasts
longer than the timed steps, which then show no wait although the real run would wait in every step.
"""

import contextlib
import mmap
import time
from collections.abc import Iterator
from typing import Any, ClassVar

from torch.utils.data import get_worker_info
from torch.utils.data._utils.fetch import _IterableDatasetFetcher, _MapDatasetFetcher

from autobs.probe.patching import Hook, around

_MOST_WORKERS = 255  # Only this many workers of a loader record their times, which then fit in one page of memory.


class WorkerTimes:
    """The times of one loader's workers, in memory that they share with the rank. Spawned workers record nothing."""

    # Those of the loader that is starting its workers, which keep this value from the moment of their fork.
    starting: ClassVar["WorkerTimes | None"] = None

    def __init__(self) -> None:
        floats = memoryview(mmap.mmap(-1, 8 * (1 + 2 * _MOST_WORKERS))).cast("d")
        # Each worker has a place of its own for its seconds and its number of batches, so no lock is needed.
        self._is_recording, self._seconds, self._batches = floats[:1], floats[1::2], floats[2::2]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the batches that the workers begin inside the block."""
        self._is_recording[0] = 1.0
        yield
        self._is_recording[0] = 0.0

    @property
    def batch_seconds(self) -> float:
        """The seconds from one batch to the next while all workers are busy, or 0 if none was recorded."""
        return sum(self._seconds) / max(sum(self._batches), 1)

    def timed(self, worker: Any, fetch: Hook, fetcher: Any, indices: Any) -> Any:
        """Call `fetch` in a worker, and record its time over the number of workers."""
        # A worker's first batch may open files or fill a shuffle buffer.
        is_recorded = self._is_recording[0] and hasattr(fetcher, "autobs_has_fetched") and worker.id < _MOST_WORKERS
        fetcher.autobs_has_fetched, start = True, time.perf_counter()
        batch = fetch(fetcher, indices)
        if is_recorded:
            self._seconds[worker.id] += (time.perf_counter() - start) / worker.num_workers
            self._batches[worker.id] += 1
        return batch


def install() -> None:
    """Make the workers that are forked from now on record their times."""

    def fetch_in_a_worker(fetch: Hook, fetcher: Any, indices: Any) -> Any:
        times, worker = WorkerTimes.starting, get_worker_info()
        # A dataset may read from a loader of its own, whose time is a part of the batch's.
        if times and worker and fetcher.dataset is worker.dataset:
            return times.timed(worker, fetch, fetcher, indices)
        return fetch(fetcher, indices)

    for kind in (_MapDatasetFetcher, _IterableDatasetFetcher):
        around(kind, "fetch", in_children=True, needed_to="time the loader's workers")(fetch_in_a_worker)
