"""Tracks one DataLoader during a trial run: its batch size, its length and its position in the epoch.

It also builds batches from the loader's dataset, such as the worst batch, which holds the largest samples.
"""

import contextlib
import functools
import hashlib
import inspect
import os
import random
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.utils import data
from torch.utils.data import BatchSampler, DistributedSampler, default_collate
from torch.utils.data.dataloader import _DatasetKind

from autobs.core.demand import differ
from autobs.core.observations import Loader, Scan
from autobs.probe.data import repeatable, scan, shapes
from autobs.probe.data.worker_times import WorkerTimes

# These samplers do not group samples by length, so their batches cost what random batches do.
_PLAIN_SAMPLERS = (data.RandomSampler, data.SequentialSampler, data.SubsetRandomSampler, data.WeightedRandomSampler)


class LoaderState:
    """What a trial has seen of one DataLoader, over all its epochs."""

    def __init__(self, loader: Any, order: int, scan_name: str) -> None:
        """Start tracking `loader`.

        `order` is its position among the loaders that the script has created. `scan_name` is the path prefix for the
        stored results of its dataset's scan.
        """
        self.loader, self.order, self._scan_name = loader, order, scan_name
        self._scan_findings: list[scan.Findings] | None = None
        self._varies_much, self._unseen_growth = False, 1.0
        # (number of elements, index) of random samples, smallest first. Empty unless the samples differ much in size.
        self.random_samples: tuple[tuple[int, int], ...] = ()
        self._index_counts: Counter[int] = Counter()  # How many batches of each size the sampler has made.
        self._first_indices = ""
        self._full_indices: Any = ()  # The indices of the largest batch so far.
        self._batch_bytes: set[int] = set()
        self.trains = self.is_exhausted = False
        self.drawn = 0  # The batches drawn in this epoch.
        self.drawn_in_step = 0
        self.short_batches = 0  # The number of epochs that have ended on a batch that was not full.
        self.data_key = ""  # Ranks that train on the same data have the same key.
        self.batch_keys: list[str] = []  # Hashes of the first batches, to compare the data of two trials.
        # `passes` counts the iterations over the loader. `last_bytes` is the size of its latest batch.
        self.passes = self.last_bytes = 0
        # For each batch of the loader's first evaluation: (model calls, input elements, batch bytes, bytes allocated on
        # the GPU). `training/evaluation.py` fills this list.
        self.costs: list[tuple[int, ...]] = []
        self.is_cut = False  # Whether the trial has ended this epoch early.
        self.worker_times = WorkerTimes()

    def saw_indices(self, indices: Any) -> None:
        """Record the indices that the sampler has given for one batch."""
        if isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) == 1:
            self._index_counts[len(indices)] += 1
            self._first_indices = self._first_indices or repr(indices)
            self._full_indices = max(self._full_indices, indices, key=len)

    def saw_own_batch(self, batch: Any) -> None:
        """Record a hash of each of the first batches that the loader itself makes, even if we then replace it."""
        if self.passes == 1 and len(self.batch_keys) < repeatable.BATCHES:
            self.batch_keys.append(hashlib.sha256(shapes.content(batch)).hexdigest()[:8])

    def has_own_randomness(self, indices: list[Any]) -> bool:
        """Whether the same samples differ between two loads, although Python, NumPy and torch are seeded alike."""
        contents = set()
        for _ in range(2):
            with repeatable.seeded(0):
                contents.add(shapes.content(self.batch_at(indices)))
        return len(contents) > 1

    def saw_batch(self, batch: Any) -> None:
        """Count a batch that has been drawn, and record its size in bytes."""
        self.drawn += 1
        self.drawn_in_step += 1
        if not self._batch_bytes:
            # Ranks may have the same indices into shards of their own, or equal samples at different indices.
            self.data_key = hashlib.sha256(self._first_indices.encode() + shapes.content(batch)).hexdigest()[:16]
        if self.drawn > 1 and self.is_at_short_batch:
            self.short_batches += 1
        self.last_bytes = shapes.byte_count(batch)
        if len(self._batch_bytes) < 64:
            self._batch_bytes.add(self.last_bytes)

    @property
    def dataset_kind(self) -> str:
        """The class and the length of its dataset, which stay the same if the script builds that again."""
        return f"{type(self.loader.dataset).__qualname__} of {length_of(self.loader.dataset)}"

    @property
    def is_at_end(self) -> bool:
        return self.is_cut or self.is_exhausted or self.drawn == self.length

    @property
    def is_at_short_batch(self) -> bool:
        """Whether the batch drawn last ends the epoch and is smaller than the others."""
        return self.is_at_end and self._ends_short()

    @property
    def ends_short_next(self) -> bool:
        """Whether the next batch ends the epoch and is smaller than the others."""
        return self.drawn + 1 == self.length and self._ends_short()

    @property
    def has_varying_costs(self) -> bool:
        """Whether its evaluation batches differ in cost in a way that the worst batch does not cover."""
        is_scanned = bool(self._scan_findings and scan.vary(self._scan_findings))
        # The first batch is left out, because it may fill caches.
        measures = list(zip(*self.costs[1 : self.drawn - 1], strict=True))
        if is_scanned:  # The worst batch covers the sizes, which leaves only the number of model calls.
            measures = measures[:1]
        return any(differ(min(measure), max(measure)) for measure in measures)

    def _ends_short(self) -> bool:
        """Whether an epoch's last batch is smaller than the others."""
        facts = self.describe()
        return bool(facts and not facts.drop_last and (facts.epoch_samples or 0) % facts.batch_size)

    @property
    def batch_size(self) -> int | None:
        """The batch size on this rank: the one that the sampler declares, or else the largest seen."""
        seen = max(self._index_counts, default=None)
        declared = getattr(self.loader._index_sampler, "batch_size", None)
        # A sampler may declare the total over ranks, and hand each its part.
        is_part = seen and declared == seen * _world_size() and self.length != 1
        if type(declared) is not int or (is_part and not getattr(self.loader, "batch_size", None)):
            return seen
        return declared

    @property
    def length(self) -> int | None:
        """The number of batches in an epoch, or None if that is unknown."""
        return length_of(self.loader if is_endless(self.loader) else self.loader._index_sampler)

    @property
    def queued_batches(self) -> int:
        """How many batches its workers prefetch in all."""
        return int(self.loader.num_workers and self.loader.num_workers * self.loader.prefetch_factor)

    @property
    def queued_bytes(self) -> int:
        """The bytes that prefetched batches take in shared memory, once the workers have filled their queue."""
        return (self.queued_batches + 1) * max(self._batch_bytes, default=0) if self.queued_batches else 0

    def describe(self) -> Loader | None:
        """Return the loader's facts for the report, or None while its batch size is unknown."""
        size, sampler = self.batch_size, self.loader._index_sampler
        if not size:
            return None
        length = length_of(self.loader.dataset)
        batches = mean = None
        if is_a_stream(self.loader):
            samples = length
        elif makes_plain_batches(sampler):
            samples = length_of(sampler.sampler)
        elif is_endless(self.loader) and length and self.length == -(-length // size):
            samples = length
        else:
            batches = self.length
            samples = batches * size if batches else None
            # A fixed batch size gives at most two sizes: the full batch and the short last one.
            if not batches and len(self._index_counts) > 2:
                mean = statistics.fmean(self._index_counts.elements())
        drops = bool(getattr(sampler, "drop_last", False))
        workers = int(self.loader.num_workers)  # torch also accepts 0.0 and NumPy's integers.
        return Loader(size, length, samples, drops, batches, mean, workers, is_a_stream(self.loader))

    @property
    def scan_ran_out_of_time(self) -> bool:
        return any(share.ran_out_of_time for share in self._scan_findings or ())

    @property
    def scanned(self) -> Scan | None:
        """The report of the search for the largest samples, or None if the samples' sizes do not matter."""
        # If the samples differ only a little in size, their padding is too small to matter.
        if (shares := self._scan_findings) and (self._varies_much or (self._pads and not scan.vary(shares))):
            seen, total = sum(share.seen for share in shares), len(self.loader.dataset)
            return Scan(seen, total, self._varies_much, self._unseen_growth)
        sizes = sorted(self._batch_bytes)[1:]  # A last batch may be short.
        return Scan(0, None, unseen_growth=scan.UNKNOWN_GROWTH) if sizes and differ(sizes[0], sizes[-1]) else None

    @functools.cached_property
    def _pads(self) -> bool:
        """Whether the collate function seems to pad, judging by the names in its code."""
        collate = self.loader.collate_fn
        collate = getattr(collate, "func", collate)
        code = getattr(collate if inspect.isroutine(collate) else type(collate).__call__, "__code__", None)
        return any("pad" in name.lower() for name in (type(collate).__name__, *(code.co_names if code else ())))

    def worst_batch(self, has_time: Callable[[], bool]) -> Any | None:
        """Build a full batch of the largest samples, through the script's own collate function.

        The first call scans the dataset. Returns None if the samples are all alike, or cannot be chosen.
        """
        loader, facts = self.loader, self.describe()
        if is_a_stream(loader) or not (facts and facts.dataset_size):
            return None
        if self.is_uneven:  # A sampler with a token budget would never put the largest samples together.
            return None
        # Some datasets take only their sampler's own keys, or work only inside a worker.
        with contextlib.suppress(Exception):
            if self._scan_findings is None:
                self._scan_findings = []
                self._scan_findings = scan.scan(loader.dataset, self._scan_name, self._scan_budget_if_alike(), has_time)
                self._varies_much = scan.vary_much(self._scan_findings)
                self._unseen_growth = scan.unseen_growth(self._scan_findings, len(loader.dataset))
                self.random_samples = scan.random_samples(self._scan_findings) if self._varies_much else ()
        if not (self._scan_findings and scan.vary(self._scan_findings)):
            return None
        return self._largest_batch(self._scan_findings, min(facts.batch_size, facts.dataset_size))

    @property
    def is_uneven(self) -> bool:
        """Whether its sampler makes batches of many sizes, as under a token budget."""
        # A fixed batch size gives at most two sizes: the full batch and the short last one.
        return not getattr(self.loader, "batch_size", None) and len(self._index_counts) > 2

    @property
    def has_fixed_size(self) -> bool:
        """Whether its batches have one size, and others can be made without using up its data."""
        return bool(self._index_counts) and not (self.is_uneven or isinstance(self.loader.dataset, Iterator))

    def batch_of(self, size: int, worst: bool) -> Any | None:
        """Build a batch of `size` with the script's collate function, from the largest samples or random ones."""
        if is_a_stream(self.loader):
            return self.batch_at([None] * size)
        if worst and self._scan_findings and scan.vary(self._scan_findings):
            return self._largest_batch(self._scan_findings, size)
        return self.batch_at(random.Random(self.drawn).choices(range(length_of(self.loader.dataset) or 1), k=size))

    def _largest_batch(self, shares: list[scan.Findings], size: int) -> Any | None:
        """Collate the `size` largest samples. If they do not collate, as with buckets, repeat the largest one."""
        batch = self.batch_at(indices := scan.worst_indices(shares, size))
        return self.batch_at(indices[:1] * size) if batch is None else batch

    @property
    def is_indexed(self) -> bool:
        """Whether the samples of a batch can be chosen."""
        return self.loader._auto_collation and not is_a_stream(self.loader)

    @property
    def can_be_timed_at_any_size(self) -> bool:
        """Whether random batches cost what its own would. A sampler of the script's own may sort by length."""
        sampler = self.loader._index_sampler
        for name in ("batch_sampler", "sampler"):  # Accelerate wraps the batch sampler.
            sampler = getattr(sampler, name, sampler)
        is_plain = isinstance(sampler, _PLAIN_SAMPLERS) or type(sampler) is DistributedSampler
        return self.has_fixed_size and self.is_indexed and (is_plain or not self.random_samples)

    @property
    def pins_memory(self) -> bool:
        return bool(self.loader.pin_memory and torch.cuda.is_initialized())

    def batch_at(self, indices: list[Any]) -> Any | None:
        """Load and collate these samples in this process. Returns None if that fails."""
        with contextlib.suppress(Exception):
            return self._fetch(indices)
        return None  # Some datasets take only their sampler's own keys or groups, or work only inside a worker.

    def _scan_budget_if_alike(self) -> float:
        """Return the fraction of the scan's budget to spend on a rare long sample, if the first ones are all alike."""
        # `default_collate` could not stack a longer sample with the rest.
        if self.loader.collate_fn is default_collate:
            return 0
        return 1 if self._pads else 0.2

    def short_batch(self) -> Any | None:
        """Build a batch as short as the epoch's last one. Returns None if that one is full, or on an error."""
        facts = self.describe()
        if facts and facts.epoch_samples and self._ends_short():
            with contextlib.suppress(Exception):  # The dataset may work only inside a worker.
                return self._fetch(self._full_indices[: facts.epoch_samples % facts.batch_size])
        return None

    def _fetch(self, indices: Any) -> Any:
        loader = self.loader
        parts = (loader._dataset_kind, loader.dataset, loader._auto_collation, loader.collate_fn, False)
        return repeatable.exempt(_DatasetKind.create_fetcher(*parts)).fetch(indices)


def makes_plain_batches(sampler: Any) -> bool:
    """Whether it is torch's own BatchSampler, or one that counts its batches alike, as torchdata's does."""
    return (
        isinstance(sampler, BatchSampler)
        and type(sampler).__len__ is BatchSampler.__len__
        and hasattr(sampler, "sampler")
    )


def is_a_stream(loader: Any) -> bool:
    """Whether the loader's dataset is iterable-style. It reads `_dataset_kind`, which fastai's loader has too."""
    return bool(loader._dataset_kind == _DatasetKind.Iterable)


def is_endless(loader: Any) -> bool:
    """Whether it keeps one iterator over an endless sampler, and cuts that into epochs by a length of its own."""
    is_indexed = not is_a_stream(loader)
    return bool(is_indexed and not length_of(loader._index_sampler) and length_of(loader))


def _world_size() -> int:
    has_group = dist.is_available() and dist.is_initialized()
    return dist.get_world_size() if has_group else int(os.environ.get("WORLD_SIZE", 1))


def length_of(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it is empty or has no length."""
    try:
        return len(sized) or None
    except (TypeError, NotImplementedError, OverflowError):
        return None
