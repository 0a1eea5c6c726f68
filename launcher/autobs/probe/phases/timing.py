"""The phase of a trial run that times ordinary steps. No memory is measured in them, and the GPU runs unhindered."""

import contextlib
import itertools
import math
import os
import time
from collections.abc import Iterator

import psutil
import torch

from autobs.core.observations import Loading
from autobs.core.speed import WORTHWHILE_WAIT
from autobs.probe import libraries
from autobs.probe.data import caching
from autobs.probe.data.loader_state import LoaderState, length_of
from autobs.probe.data.typical import TypicalBatches
from autobs.probe.phases.controls import LONG_ACCUMULATION, QUICK_SECONDS, SLOW_SECONDS, Controls

_MOST_BATCHES = 24  # Up to this many batches are timed, since quick steps vary and workers deliver in bursts.
_SECONDS_ON_A_GPU, _SECONDS_ON_THE_CPU = 0.5, 2.0  # Fewer batches are timed if together they take this long.
_LEAST_UNEQUAL_BATCHES = 4  # If samples differ in size, this many typical batches in a row have the average cost.
_MORE_QUICK_BATCHES = 300  # The extra batches to time if quick steps will be compared with another trial's.
# Timing stops this many steps before the end of the epoch or the run, once it has timed `_STEPS_NEAR_AN_END` steps.
_STEPS_TO_SPARE = 24
_STEPS_NEAR_AN_END = 7
_UNTIMED_BATCHES, _MOST_PREFETCHED = 4, 64
_SAMPLES_FOR_THE_LOADING_TIME = 8


def run(trial: Controls) -> Iterator[None]:
    main = trial.loaders.main
    with main.worker_times.recording() if main else contextlib.nullcontext():
        yield from _settle_and_time(trial)


def _settle_and_time(trial: Controls) -> Iterator[None]:
    main = trial.loaders.main
    has_unequal_samples = bool(main and main.can_be_timed_at_any_size and main.random_samples)
    meets_new_shapes = has_unequal_samples and (libraries.has_compiled() or torch.backends.cudnn.benchmark)
    is_slow = trial.batch_seconds >= SLOW_SECONDS
    needs_to_settle = trial.any_rank(not is_slow or meets_new_shapes or _may_wait_for_data(trial))
    if main and has_unequal_samples and not trial.report.data.other_loaders:
        yield from trial.feed(TypicalBatches(main, main.batch_size or 1, _MOST_BATCHES))
    trial.loaders.wants_worst, trial.is_timing, trial.waits_for_gpu = False, True, False
    if needs_to_settle:
        yield from _use_up_prefetched(trial, has_unequal_samples)
    unit = _LEAST_UNEQUAL_BATCHES if has_unequal_samples else 1
    seconds = _SECONDS_ON_A_GPU if trial.meter.on_gpu else _SECONDS_ON_THE_CPU
    batches = min(math.ceil(seconds / trial.batch_seconds / unit) * unit, _MOST_BATCHES)
    if main and needs_to_settle:  # Time at least as many batches as the workers prefetch.
        batches = max(batches, main.queued_batches)
    # One step is enough if it has many batches, or keeps a GPU busy for long. Any other could be a chance delay.
    is_long_on_a_gpu = trial.meter.on_gpu and trial.batch_seconds >= _SECONDS_ON_A_GPU and not needs_to_settle
    least_steps = 1 if trial.accumulation >= LONG_ACCUMULATION or is_long_on_a_gpu else 2
    yield from _time_steps(trial, batches + _extra_batches_for_a_comparison(trial), least_steps)
    # A wait costs nothing while the GPU has work left, and only the untimed steps show how much it has.
    if not needs_to_settle and trial.any_rank(trial.meter.on_gpu and _has_waited_in_a_timed_step(trial)):
        trial.waits_for_gpu = False
        yield from _take_untimed_steps(trial, _UNTIMED_BATCHES)
        trial.meter.gpus.synchronize()
    trial.loaders.replacement = None
    trial.loaders.wants_worst, trial.is_timing, trial.waits_for_gpu = True, False, True


def _may_wait_for_data(trial: Controls) -> bool:
    """Whether the steps may have to wait for the DataLoader.

    With workers it times a few samples, because they fill their queue whenever the trial pauses.
    """
    if not (main := trial.loaders.main):
        return False
    if not (workers := main.loader.num_workers):
        shortest_wait = min(step.waited / step.batches for step in trial.report.steps[-3:])
        return shortest_wait > trial.batch_seconds * WORTHWHILE_WAIT
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    # The workers that can load at the same time. One of the rank's CPUs is left for training.
    at_once = min(workers, max(len(psutil.Process().cpu_affinity()) / ranks - 1, 1)) if psutil.LINUX else 1
    return _loading_seconds(main) / at_once > trial.batch_seconds / 2


def _has_waited_in_a_timed_step(trial: Controls) -> bool:
    return any(step.is_timed and step.waited > step.seconds * WORTHWHILE_WAIT for step in trial.report.steps)


def _loading_seconds(main: LoaderState) -> float:
    """Estimate the seconds to load one batch. Infinity if its samples cannot be loaded in this process."""
    if not (main.is_indexed and main.batch_size and length_of(main.loader.dataset)):
        return math.inf
    count, start = min(main.batch_size, _SAMPLES_FOR_THE_LOADING_TIME), time.perf_counter()
    if main.batch_of(count, worst=False) is None:
        return math.inf
    return (time.perf_counter() - start) / count * main.batch_size


def _use_up_prefetched(trial: Controls, has_unequal_samples: bool) -> Iterator[None]:
    """Take untimed steps until the batches that the workers have prefetched are used up.

    These steps also warm up the shapes of the timed ones.
    """
    main = trial.loaders.main
    least = _UNTIMED_BATCHES if has_unequal_samples or trial.meter.on_gpu else 0
    yield from _take_untimed_steps(trial, max(min(main.queued_batches if main else 0, _MOST_PREFETCHED), least))


def _take_untimed_steps(trial: Controls, batches: int) -> Iterator[None]:
    """Take steps of `batches` batches in all, which show how much work the GPU has left at each draw of a batch."""
    last = trial.batches + batches
    trial.loaders.empty_gpu_queue = trial.meter.gpus.synchronize
    while trial.any_rank(trial.batches < last and trial.steps_left > _STEPS_TO_SPARE):
        yield
    trial.loaders.empty_gpu_queue = None


def _extra_batches_for_a_comparison(trial: Controls) -> int:
    """Return how many more batches to time, if this trial's speed will be compared with another trial's.

    That is so if it cannot try several sizes by itself. A few quick steps would show only one moment of the machine.
    """
    main = trial.loaders.main
    can_try_other_sizes = main and main.has_fixed_size and not libraries.has_compiled()
    if can_try_other_sizes or trial.report.model.is_inference:
        return 0
    is_quick = trial.batch_seconds < QUICK_SECONDS and trial.steps_left > 10 * _MORE_QUICK_BATCHES
    return 0 if trial.any_rank(not is_quick) else _MORE_QUICK_BATCHES


def _time_steps(trial: Controls, batches: int, least_steps: int) -> Iterator[None]:
    """Time about `batches` batches, and report how busy the CPUs and the loading were meanwhile."""
    main, loaders, last = trial.loaders.main, trial.loaders, trial.batches + batches
    trial.meter.gpus.synchronize()
    own_cpu, workers_cpu, began = time.process_time(), _workers_cpu_seconds(), time.perf_counter()
    loading_cpu, first_step = loaders.loading_cpu_seconds, len(trial.report.steps)
    with trial.marking(is_timed=True):
        for taken in itertools.count(1):
            is_short_of_steps = taken >= _STEPS_NEAR_AN_END and trial.steps_left <= _STEPS_TO_SPARE + 1
            has_enough = taken >= least_steps and trial.batches + trial.accumulation >= last
            is_last = trial.waits_for_gpu = trial.any_rank(has_enough or is_short_of_steps)
            yield
            if is_last:
                break
    seconds = max(time.perf_counter() - began, 1e-9)
    workers_cpu = max(_workers_cpu_seconds() - workers_cpu, 0)
    trial.reporter.update(busy_cpus=(time.process_time() - own_cpu + workers_cpu) / seconds)
    if main:
        waited = sum(step.waited for step in trial.report.steps[first_step:])
        if workers := main.loader.num_workers:
            cpu_share = workers_cpu / (workers * seconds)
        else:
            cpu_share = (loaders.loading_cpu_seconds - loading_cpu) / max(waited, 1e-9)
        loading = Loading(min(cpu_share, 1), caching.keeps_its_samples(main), main.worker_times.batch_seconds)
        trial.reporter.update(loading=loading)


def _workers_cpu_seconds() -> float:
    total = 0.0
    for worker in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += sum(worker.cpu_times()[:2])
    return total
