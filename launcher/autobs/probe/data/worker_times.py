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


class WorkerTimes:
    """The times of one loader's workers, in memory that they share with the rank. Spawned workers record nothing."""

    # Those of the loader that is starting its workers, which keep this value from the moment of their fork.
    starting: ClassVar["WorkerTimes | None"] = None

    def __init__(self, workers: int) -> None:
        floats = memoryview(mmap.mmap(-1, 8 * (1 + 2 * workers))).cast("d")
        # Each worker has a place of its own for its seconds and its number of batches, so no lock is needed.
        self._is_recording, self._seconds, self._batches = floats[:1], floats[1 : 1 + workers], floats[1 + workers :]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record the batches that the workers begin inside the block."""
        self._is_recording[0] = 1
        yield
        self._is_recording[0] = 0

    @property
    def batch_seconds(self) -> float:
        """The seconds from one batch to the next while all workers are busy, or 0 if none was recorded."""
        batches = sum(self._batches)
        return sum(self._seconds) / batches / len(self._seconds) if batches else 0.0

    def timed(self, worker: int, fetch: Hook, *args: Any) -> Any:
        """Call `fetch` in a worker, and add its time to that worker's."""
        is_recorded, start = self._is_recording[0], time.perf_counter()
        batch = fetch(*args)
        if is_recorded and worker < len(self._seconds):  # A script may add workers between epochs.
            self._seconds[worker] += time.perf_counter() - start
            self._batches[worker] += 1
        return batch


def install() -> None:
    """Make the workers that are forked from now on record their times."""

    def fetch_in_a_worker(fetch: Hook, fetcher: Any, indices: Any) -> Any:
        times, worker = WorkerTimes.starting, get_worker_info()
        # A dataset may read from a loader of its own, whose time is a part of the batch's.
        if times and worker and fetcher.dataset is worker.dataset:
            return times.timed(worker.id, fetch, fetcher, indices)
        return fetch(fetcher, indices)

    for kind in (_MapDatasetFetcher, _IterableDatasetFetcher):
        around(kind, "fetch", in_children=True)(fetch_in_a_worker)
