"""Hooks into every DataLoader during a trial run, and tells the training loader from the others.

On request it swaps in other batches, such as the worst batch (that of the largest samples), or ends an epoch early.

To "draw" a batch is to call `next` on a loader's iterator. To "cut" an epoch is to end it early.
"""

import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import dataloader

from autobs.core.observations import Shard, Step
from autobs.core.protocol import Request
from autobs.probe import clock
from autobs.probe.data import worker_times
from autobs.probe.data.loader_state import LoaderState, is_endless
from autobs.probe.data.repeatable import Repeatable
from autobs.probe.data.shards import Shards
from autobs.probe.patching import Hook, around, when_imported
from autobs.probe.reporter import Reporter

_BATCHES_OF_A_LATER_EVALUATION = 4  # An evaluation loader yields only this many batches after its first pass.


class Loaders:
    """Watches every DataLoader. Those whose batches are followed by a backward pass are the training loaders."""

    def __init__(
        self,
        reporter: Reporter,
        request: Request,
        before_draw: Callable[[], None],
        on_draw: Callable[[], None],
        on_held_out: Callable[[LoaderState], None],
    ) -> None:
        self._before_draw, self._on_held_out, self._shards = before_draw, on_held_out, Shards(reporter)
        self._has_cut_training = False
        self._reporter, self._request, self._on_draw = reporter, request, on_draw
        self._states: list[LoaderState] = []
        self._state_of: weakref.WeakKeyDictionary[Any, LoaderState] = weakref.WeakKeyDictionary()
        # The ids of the datasets that have a loader but have not been trained on.
        self._untrained_datasets: set[int] = set()
        # The loaders that have yielded a batch since the last backward pass, each with its iterator.
        self._drawn_since_backward: dict[LoaderState, weakref.ref[Any]] = {}
        self._order: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._created = self._backwards = self._steps = 0
        self._in_step: list[LoaderState] = []  # The loaders that have fed the current optimizer step.
        self._reported: list[LoaderState] = []
        self._has_trained_in_step = self._opens_epoch = self._closes_epoch = self._spans_epochs = False
        self._only_inferred = False  # Whether the last forward pass ran without gradients, or was an evaluation.
        self.main: LoaderState | None = None  # The training loader whose batches are counted.
        self.is_drawing = False
        self.waited_in_step = 0.0  # The seconds spent waiting for the training loaders since the last step.
        self._gpu_queue_seconds = 0.0  # The seconds spent in `empty_gpu_queue` since the last step.
        self.loading_cpu_seconds = 0.0  # The CPU time of this process in fetching training batches, over all steps.
        worker_times.install()  # First, so that the time of seeding a batch does not count.
        self._repeatable = Repeatable()
        self.epochs = 0
        # The phases of the trial set the attributes below to steer the loaders.
        self.wants_worst = False  # Whether training batches are replaced by the worst batch.
        self.ends_epoch = False  # Whether the training loader ends its epoch at the next draw.
        self.feeds_short_batch = False  # Whether the first cut epoch ends on a short batch, as a whole epoch would.
        self.evaluation_batches = 0  # The most batches that an evaluation loader yields, or 0 for all.
        # `replacement` builds the batch that the main loader yields in place of its own. `growth` is the size of that
        # batch over the script's own batch size.
        self.replacement: Callable[[LoaderState], Any | None] | None = None
        self.growth = 1.0
        # Builds a cheap batch to use in place of the worst batch, or returns None to keep the worst.
        self.filler: Callable[[LoaderState], Any | None] = lambda state: None
        self._ahead = 0  # The batches drawn so far, minus those trained on.
        # If set, this function synchronizes the GPU before each training batch is fetched.
        self.empty_gpu_queue: Callable[[], None] | None = None
        self._install()

    @property
    def queued_bytes(self) -> int:
        """The most bytes that one loader's prefetched batches take, scaled up while larger batches are fed."""
        queued = max((state.queued_bytes for state in self._states), default=0)
        return int(queued * self.growth) if self.replacement else queued

    @property
    def batches_ahead(self) -> int:
        """An upper bound on the batches that the script has drawn and not yet trained on."""
        return max(self._ahead, 0)

    @property
    def has_unused_data(self) -> bool:
        """Whether the script has made a loader whose dataset it has yet to draw from, such as a test set."""
        return bool(self._untrained_datasets - {id(state.loader.dataset) for state in self._states})

    @property
    def other(self) -> LoaderState | None:
        """The loader of the current batch, if it is not known to train."""
        last = next(reversed(self._drawn_since_backward), None)
        return last if last and not last.trains else None

    def forward(self, with_gradients: bool) -> None:
        """Note a forward pass of the model."""
        self._only_inferred = not with_gradients
        if not self.main:
            self._report_likeliest()

    def backward(self) -> None:
        """Note a backward pass, which marks the loaders of the current batch as training loaders."""
        self._backwards += 1
        if self._drawn_since_backward:
            states = self._current_loaders()
            for state in states:
                state.trains = True
            self._in_step += [state for state in states if state not in self._in_step]
            if not self.main:
                self._report(states)
            self.main = self.main if self.main in states else states[0]
            self._drawn_since_backward, self._only_inferred = {}, False
        if self.main:
            self._has_trained_in_step = True
            self._closes_epoch |= self.main.is_at_end
            # Prefetching hides which batch a backward pass was for. With more passes than short batches, at least one
            # pass was for a full batch.
            self._reporter.update(only_short_batches=self._backwards <= self.main.short_batches)

    def end_step(self, backwards: int) -> Step:
        """Describe the optimizer step that has just been taken, after `backwards` backward passes."""
        states = sorted(self._in_step, key=lambda state: state.order)
        # A GAN has several backward passes for one batch, and a prefetcher draws ahead.
        drawn = max((state.drawn_in_step for state in states), default=0)
        closes_epoch = self._closes_epoch or bool(self.main and self.main.is_at_end)
        batches = max(min(backwards, drawn or backwards), 1)
        waited, self.waited_in_step = self.waited_in_step, 0.0
        step = Step(
            batches,
            self._opens_epoch,
            closes_epoch,
            self._spans_epochs,
            waited=waited,
            queued=self._gpu_queue_seconds,
            drawn=drawn,
        )
        self._gpu_queue_seconds = 0.0
        self._ahead += drawn - batches
        self._steps += 1
        # The first step may include a loader that the script only peeked at, and the second does not.
        if states and (self._steps == 1 or (self._steps == 2 and set(states) <= set(self._reported))):
            self._report(states)
        for state in self._states:
            state.drawn_in_step = 0
        self._report_other_data()
        self._in_step = []
        self._has_trained_in_step = self._opens_epoch = self._closes_epoch = self._spans_epochs = False
        return step

    def _report_other_data(self) -> None:
        """Report whether the script has a dataset that it does not train on, which suggests an evaluation.

        A training set that the script builds anew for each epoch does not count.
        """
        trained = {state.dataset_kind for state in self._states if state.trains}
        # Keras peeks at one batch of a loader over the same data, and then builds another to train on.
        peeked = (state for state in self._states if state.drawn <= 2 and state.passes == 1 and self._steps == 1)
        copies = (state for state in peeked if state.dataset_kind in trained)
        training = (state for state in self._states if state.trains)
        self._untrained_datasets -= {id(state.loader.dataset) for state in (*copies, *training)}
        self._reporter.update(has_other_data=bool(self._untrained_datasets))

    def _current_loaders(self) -> list[LoaderState]:
        """Return the loaders of the current batch, in the order of their creation. The first is the main one."""
        # If an iterator is already gone, the script only peeked at the data, as next(iter(loader)) does.
        living = [state for state, iterator in self._drawn_since_backward.items() if iterator() is not None]
        return sorted(living, key=lambda state: state.order) or list(self._drawn_since_backward)[-1:]

    def _report(self, states: list[LoaderState]) -> None:
        self._reported = states
        main, *others = (state.describe() for state in states)
        keys = self._reporter.report.data.data_keys or (states[0].data_key,)
        self._reporter.update(loader=main, other_loaders=tuple(filter(None, others)), data_keys=keys)

    def _report_likeliest(self) -> None:
        """Report the loader that probably trains, in case the trial dies before its first backward pass."""
        states = [] if self._only_inferred or self._steps else self._current_loaders()
        main, *others = [state.describe() for state in states] or [None]
        self._reporter.update(loader=main, other_loaders=tuple(filter(None, others)))

    def _begin_epoch(self, iterator: Any, loader: Any) -> None:
        """Note that `iterator` starts a pass over `loader`, which is tracked from its first pass on."""
        self._repeatable.seed = torch.initial_seed()
        if loader not in self._state_of:
            name = f"{type(loader.dataset).__name__}.{len(self._states) if not self.main else 'later'}"
            self._state_of[loader] = LoaderState(
                loader, self._order.get(loader, self._created), os.path.join(self._request.shared_folder, name)
            )
            self._states.append(self._state_of[loader])
        self._state_of[iterator] = self._state_of[loader]
        worker_times.WorkerTimes.starting = self._state_of[loader].worker_times
        self._restart_epoch(self._state_of[loader])

    def _epoch_of_endless(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """Yield one epoch of a loader with an endless sampler, whose iterator shows no start or end of an epoch."""
        if loader in self._state_of:
            self._restart_epoch(self._state_of[loader])
        for batch in batches:
            yield batch
            if self._state_of[loader].is_cut:
                break
        if loader in self._state_of:
            self._epoch_ended(self._state_of[loader])

    def _restart_epoch(self, state: LoaderState) -> None:
        """Count a new pass over the loader, and reset its position."""
        if state.trains and state.drawn:
            self.epochs += 1
        # A script may create its loader anew for each epoch.
        if self.main and (state is self.main or (self.main.is_at_end and not state.trains)):
            self._opens_epoch = True
            self._spans_epochs |= self._has_trained_in_step
        self._shards.survey()
        if not state.passes or state.drawn > 0:  # Workers reset an iterator as it is created.
            state.passes += 1
        state.drawn, state.is_cut, state.is_exhausted = 0, False, False

    @clock.ours
    def _draw(self, fetch: Hook, iterator: Any, state: LoaderState) -> Any:
        """Stand in for `next(iterator)`: return the loader's batch or a substitute, or end the epoch early."""
        self._before_draw()
        self._reporter.update(short_batch_of=None)
        if self._only_inferred:
            self._drawn_since_backward, self._only_inferred = {}, False
        if self._is_held_out(state):
            self._on_held_out(state)
        elif state is self.main:  # An evaluation that called no module is over.
            self._drawn_since_backward = {
                pending: iterator_ref
                for pending, iterator_ref in self._drawn_since_backward.items()
                if not (self._is_held_out(pending) and pending.is_at_end)
            }
        is_last = self._cut_if_due(state)
        if state.is_cut and not (is_last or is_endless(state.loader)):
            self._epoch_ended(state)
            raise StopIteration
        batch = state.short_batch() if is_last else None
        was_pending = state in self._drawn_since_backward
        self._drawn_since_backward[state] = weakref.ref(iterator)
        if not self.main:
            self._report_likeliest()
        if batch is None:
            try:
                batch = self._worst_batch_or(self._own_batch(fetch, iterator, state), state)
            except StopIteration:
                state.is_exhausted = True
                if not was_pending:
                    del self._drawn_since_backward[state]
                self._epoch_ended(state)
                raise
        state.saw_batch(batch)
        if state.is_at_short_batch and (facts := state.describe()):
            name = self._shards.name_of(state.loader)
            self._reporter.update(short_batch_of=Shard(name, state.length, facts.epoch_samples, facts.batch_size))
        if state is self.main:
            self._reporter.update(scan=state.scanned, batch_keys=tuple(state.batch_keys))
            if state.is_uneven and (loader := self._reporter.report.data.loader) and not loader.is_uneven:
                self._reporter.update(loader=replace(loader, is_uneven=True))
        self._on_draw()
        return self._replaced(batch, state) if state is self.main else batch

    def _replaced(self, batch: Any, state: LoaderState) -> Any:
        """Return the substitute for the main loader's batch, or `batch` if there is none."""
        substitute = self.replacement(state) if self.replacement else None
        if substitute is None and self.wants_worst:
            substitute = self.filler(state)
        return batch if substitute is None else substitute

    def _own_batch(self, fetch: Hook, iterator: Any, state: LoaderState) -> Any:
        """Fetch the loader's real next batch, and time the wait for it."""
        if self.empty_gpu_queue and state.trains:
            start = clock.now()
            self.empty_gpu_queue()
            self._gpu_queue_seconds += clock.now() - start
        start, cpu_start = clock.now(), time.process_time()
        batch = clock.theirs(fetch, iterator)
        if state.trains:
            self.waited_in_step += clock.now() - start
            self.loading_cpu_seconds += time.process_time() - cpu_start
        state.saw_own_batch(batch)
        return batch

    def _cut_if_due(self, state: LoaderState) -> bool:
        """End the loader's epoch early if that is due, and return whether one last batch comes first.

        All ranks get that batch, though it may be short on only some.
        """
        has_more = state.length is None or state.drawn < state.length
        if state.trains:
            is_due, is_first = self.ends_epoch, not self._has_cut_training
        else:
            is_due = state.drawn >= self._most_batches(state) - 1 and state.drawn + 1 < (state.length or math.inf)
            is_first = state.passes == 1
        if state.is_cut or not is_due:
            return False
        if state.trains:
            self.ends_epoch, self._has_cut_training = False, True
        elif state.has_varying_costs:
            self._reporter.update(evaluation_varies=True)
        state.is_cut = True
        self._reporter.update(was_cut=True)
        return self.feeds_short_batch and is_first and has_more

    def _most_batches(self, state: LoaderState) -> float:
        """Return the most batches that an evaluation loader may yield in this pass."""
        if not self.evaluation_batches:
            config = self._request.config
            return config.evaluation_batches if state.dataset_kind in config.known_evaluations else math.inf
        return self.evaluation_batches if state.passes == 1 else _BATCHES_OF_A_LATER_EVALUATION

    def _worst_batch_or(self, batch: Any, state: LoaderState) -> Any:
        """Return the batch of the largest samples if it is due and can be built, and `batch` otherwise."""
        if state.trains:
            is_due = self.wants_worst and not (self.replacement or (self.feeds_short_batch and state.ends_short_next))
        else:
            # An evaluation that will be cut gets the worst batch second to last, before its short batch.
            is_due = state.drawn == self._most_batches(state) - 2 and (state.length or 0) > state.drawn + 2
        if not is_due:
            return batch
        deadline = time.monotonic() + self._request.config.patience

        def has_time() -> bool:
            self._reporter.tick()
            return time.monotonic() < deadline

        worst = state.worst_batch(has_time)
        if state.scan_ran_out_of_time:
            self._reporter.update(scan_ran_out_of_time=True)
        return batch if worst is None else worst

    def _is_held_out(self, state: LoaderState) -> bool:
        """Whether this loader has data other than the training set, and the script has already taken a step."""
        main = self.main if self._steps else None
        return bool(main and not state.trains and state.loader.dataset is not main.loader.dataset)

    def _epoch_ended(self, state: LoaderState) -> None:
        if state.trains:
            self._reporter.update(has_ended_epoch=True)
        elif not state.drawn:
            self._shards.was_empty(state.loader)

    def _install(self) -> None:
        base, kinds = dataloader._BaseDataLoaderIter, set[Any]()

        def created(create: Hook, loader: Any, *args: Any, **options: Any) -> None:
            create(loader, *args, **options)
            self._created += 1
            self._shards.created(loader)
            self._order[loader] = self._created
            self._untrained_datasets.add(id(loader.dataset))
            self._report_other_data()
            if (kind := type(loader)) not in kinds and kind.__len__ is not dataloader.DataLoader.__len__:
                kinds.add(kind)
                around(kind, "__iter__")(iterate)

        def iterate(original: Hook, loader: Any) -> Any:
            return self._epoch_of_endless(loader, original(loader)) if is_endless(loader) else original(loader)

        def begin(original: Hook, iterator: Any, loader: Any, *args: Any, **options: Any) -> None:
            self._begin_epoch(iterator, loader)
            original(iterator, loader, *args, **options)

        around(dataloader.DataLoader, "__init__")(created)
        # StatefulDataLoader copies the code of `DataLoader.__init__`, and does not call it.
        when_imported(
            "torchdata.stateful_dataloader", lambda module: around(module.StatefulDataLoader, "__init__")(created)
        )
        around(base, "__init__", needed_to="see the batch size")(begin)
        around(base, "_reset", needed_to="see a new epoch of persistent workers")(begin)

        @around(base, "_next_index", needed_to="see the size of a batch sampler's batches")
        def _indexed(next_index: Hook, iterator: Any) -> Any:
            indices = next_index(iterator)
            if iterator in self._state_of:
                self._state_of[iterator].saw_indices(indices)
            return indices

        @around(base, "__next__", needed_to="try the worst batch or reach the evaluation")
        def _drawn(fetch: Hook, iterator: Any) -> Any:
            if self.is_drawing or iterator not in self._state_of:  # One loader may read from another.
                return fetch(iterator)
            self.is_drawing = True
            try:
                return self._draw(fetch, iterator, self._state_of[iterator])
            finally:
                self.is_drawing = False

        for package in ("lightning.pytorch", "pytorch_lightning"):
            when_imported(f"{package}.loops.training_epoch_loop", self._validate_before_cut)

    def _validate_before_cut(self, loops: Any) -> None:
        """Make Lightning validate when we end an epoch early. It would wait for the last batch that it expects."""

        @around(loops._TrainingEpochLoop, "_should_check_val_fx", needed_to="reach the validation")
        def _(is_due: Hook, loop: Any, *args: Any) -> Any:
            return is_due(loop, *args) or (self.ends_epoch and loop.trainer.enable_validation)
