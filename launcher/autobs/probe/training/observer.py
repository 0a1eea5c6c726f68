"""Turns what a script does with torch into steps, and leads it through the trial schedule."""

import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import get_worker_info

from autobs.core.oom import Cause
from autobs.core.protocol import Failure, Request, Stage
from autobs.probe.memory.caught_oom import CaughtErrors
from autobs.probe.memory.host_meter import HostMeter
from autobs.probe.memory.meter import Meter
from autobs.probe.rank.reporter import Reporter
from autobs.probe.rank.sources import Sources
from autobs.probe.server import libraries
from autobs.probe.training import adapters, counting, inference
from autobs.probe.training.any_rank import AnyRank
from autobs.probe.training.checkpoints import Checkpoints
from autobs.probe.training.climb import Climber
from autobs.probe.training.counting import Step
from autobs.probe.training.data import shapes
from autobs.probe.training.data.loader_state import LoaderState
from autobs.probe.training.data.loaders import Loaders
from autobs.probe.training.later import copy_names
from autobs.probe.training.later.evaluation import Evaluation
from autobs.probe.training.later.lookahead import Lookahead
from autobs.probe.training.param_groups import ParamGroups
from autobs.probe.training.schedule import TrialSchedule
from autobs.probe.training.timeline import TimelineRecorder

_MOST_SKIPPED_STEPS = 100
_STEPS_FOR_OTHER_OPTIMIZERS = 12
_MOST_BACKWARDS = 2048
_STEPS_FOR_A_CAPTURE, _STEPS_ON_A_SIDE_STREAM = 24, 500
_NEVER_STEPS = Failure(
    Cause.OTHER,
    f"it took {_MOST_BACKWARDS} backward passes and no optimizer step",
    hint="a trial counts calls of optimizer.step(); check that the script makes them",
)


class TrainingObserver:
    """Receives the hooks' events, reports what they show, and advances the schedule after each optimizer step."""

    def __init__(
        self,
        reporter: Reporter,
        request: Request,
        host: HostMeter,
        close_kept_paths: Callable[[], tuple[str, ...]],
        sources: Sources,
    ) -> None:
        self._reporter, self._config, self._close_kept_paths = reporter, request.config, close_kept_paths
        self._loaders = Loaders(reporter, request.shared_folder, self._batch_wanted, self._batch_drawn, self._held_out)
        self.meter = Meter(reporter, request, host, lambda: self._loaders.queued_bytes)
        self._caught = CaughtErrors(self.meter.fail)
        self._groups, self._checkpoints, self._sources = ParamGroups(reporter), Checkpoints(reporter), sources
        self.timeline = TimelineRecorder(reporter, self._loaders)
        self.timeline.takes_marks = request.config.is_short_run
        self._evaluation = Evaluation(reporter, self.meter, self.timeline)
        self._any_rank = AnyRank()
        self._climber = Climber(
            request.config.climb,
            reporter,
            self.meter,
            self._loaders,
            self._any_rank,
            lambda: self._schedule.training_ended(),
        )
        self._lookahead = Lookahead(
            reporter,
            self.meter,
            self._loaders,
            self._groups,
            self.timeline,
            self._evaluation,
            self._any_rank,
            self._climber,
            lambda: self._schedule.finish_with_the_loop(),
        )
        self._schedule: TrialSchedule = TrialSchedule(
            reporter,
            self.meter,
            self._loaders,
            self.timeline,
            self._lookahead,
            self._climber,
            self._any_rank,
            self._expects_more,
        )
        self._counted: list[Step] = []
        self._step_began = 0.0
        self._steps: Iterator[None] | None = None
        self._has_optimizer = self._is_learning = self._has_inferred = False
        self._may_train: bool | None = None
        self._main_optimizer: weakref.ref[Any] | None = None  # The optimizer whose steps are counted.
        self._unused_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._backwards = self._skipped = self._other_steps = 0
        self._has_gradients = self._on_side_stream = self._has_replayed = self._may_capture = False

    @property
    def is_loading(self) -> bool:
        return self._loaders.drawing > 0 or get_worker_info() is not None

    def group_added(self, optimizer: Any, group: dict[str, Any]) -> None:
        self._has_optimizer = True
        self._unused_optimizers.add(optimizer)
        if not self._reporter.report.steps:
            self._groups.added(optimizer, group)
            self._checkpoints.group_added(group)
            self._reporter.update(input_extents=())  # A forward pass before this was a summary or a check of shapes.
            self.meter.glance()

    def ddp_created(self, ranks: int) -> None:
        self._reporter.update(ddp_ranks=max(ranks, self._reporter.report.ddp_ranks))

    def _batch_wanted(self) -> None:
        self._sources.has_drawn = True
        if self._has_inferred:
            self._step()

    def _held_out(self, state: LoaderState) -> None:
        self._evaluation.batch_wanted(state)

    def _batch_drawn(self) -> None:
        if self._has_optimizer and self._reporter.report.stage is Stage.STARTING:
            self._reporter.update(stage=Stage.TRAINING)
        self._progress()

    def ended(self) -> None:
        """The script has come to its end."""
        if self._has_inferred:
            self._step()
        self._evaluation.training_goes_on()
        self._any_rank.leave()
        self.timeline.ended()
        self.meter.check(with_workers=True)

    def _is_inference(self) -> bool:
        if self._may_train is None:
            self._may_train = self._has_optimizer or inference.script_may_train()
        return not (self._may_train or self._has_optimizer)

    def _infer(self, inputs: Any) -> None:
        """Each batch of a loader stands for a step, and without a loader each forward pass does."""
        if self._has_inferred and not self._loaders.main:
            self._step()
        self._has_inferred = True
        self._climber.forward(inputs)
        self._loaders.backward()
        extents = self._reporter.report.input_extents or shapes.extents(inputs)[:64]
        self._reporter.update(stage=Stage.TRAINING, is_inference=True, input_extents=extents)
        self._progress()

    def forward(self, module: Any, inputs: Any) -> None:
        with_gradients = torch.is_grad_enabled()
        if torch.backends.cudnn.benchmark:
            self.meter.gpus.autotune((id(module), with_gradients, shapes.extents(inputs)), with_gradients)
        if self._is_inference():
            self._infer(inputs)
            return
        loaders, report = self._loaders, self._reporter.report
        other = loaders.other
        if loaders.main and other:
            evaluates = not (with_gradients and module.training)
        else:  # A teacher model also runs without gradients, but its parameters are frozen.
            evaluates = not (with_gradients or module.training) and any(p.requires_grad for p in module.parameters())
        loaders.forward(with_gradients and not evaluates)
        if evaluates:
            self._evaluation.forward(other, inputs)
        elif with_gradients:
            self._any_rank.join()
            self._climber.forward(inputs)
            if self._lookahead.is_watching:
                self._lookahead.demand.forward(shapes.element_count(inputs), self.meter.gpus.total_allocated())
            if self._has_optimizer:
                self._reporter.update(stage=Stage.TRAINING)
            if report.steps == 1 and adapters.trains_only_adapters(module):
                self._reporter.update(trains_adapters=True)
            if not report.input_extents and not report.steps:
                self._reporter.update(input_extents=shapes.extents(inputs)[:64])
        self._progress(resting=with_gradients and report.steps > 0 and not self._has_gradients)

    def backward_begins(self, counts: bool) -> None:
        self._has_gradients = True
        self.meter.gpus.backward_begins()
        self._any_rank.join()
        if counts:
            self._backwards += 1
        self._loaders.backward()
        self._evaluation.training_goes_on()
        self._reporter.update(stage=Stage.TRAINING)
        self._on_side_stream = self.meter.gpus.is_on_side_stream()
        self._progress()

    def backward_ended(self) -> None:
        self._start_learning()
        if self._lookahead.is_watching:
            self._lookahead.demand.backward_ended(self.meter.gpus.total_allocated())
        if self._config.is_short_run:  # A budget of batches may end the run within a step.
            self.timeline.backward_ended(self._backwards)
        if not self._has_optimizer:
            self._step()
        elif self._backwards > _MOST_BACKWARDS:
            self._reporter.halt(failure=_NEVER_STEPS)

    def optimizer_stepped(self, optimizer: Any) -> None:
        self._unused_optimizers.discard(optimizer)
        if self._is_learning and not self._reporter.report.timeline.is_counting:
            self._groups.stepped(optimizer, self._climber.is_on)
        if not self._has_gradients:  # A wrapper is reporting the same step again, or the step only allocates state.
            return
        self._other_steps += 1
        if not (self._main_optimizer and self._main_optimizer()) or self._other_steps > _STEPS_FOR_OTHER_OPTIMIZERS:
            # If the old optimizer only served a first phase, the passes since its last step are not accumulation.
            if self._main_optimizer:
                self._counted.clear()
                self._backwards = 1
            self._main_optimizer = weakref.ref(optimizer)
        if self._main_optimizer() is optimizer:
            self._other_steps = 0
            self._step()

    def step_skipped(self) -> None:
        self._skipped += 1
        if self._skipped > _MOST_SKIPPED_STEPS:
            self._step()
        else:
            self._end_cycle()

    def graph_replayed(self, backwards: int, optimizers: list[Any]) -> None:
        self._has_replayed = self._climber.is_ruled_out = True
        for _ in range(backwards):
            self.backward_begins(counts=True)
            self.backward_ended()
        for optimizer in optimizers:
            self.optimizer_stepped(optimizer)

    def _end_cycle(self) -> Step:
        step = self._loaders.end_step(self._backwards)
        self.timeline.cycle_ended(step)
        self.meter.old_buckets.release()
        self.meter.gpus.stepped()
        self._backwards, self._has_gradients, self._has_inferred = 0, False, False
        return step

    def _start_learning(self) -> None:
        """From here on the weights may change, also without an optimizer, so no write may be kept."""
        if not self._is_learning:
            self._is_learning = True
            self._checkpoints.training_began()
            self._reporter.update(**self._sources.collect(), strays=tuple(copy_names.derived()))
            if created := self._close_kept_paths():
                self._reporter.halt(created_kept_paths=created)

    def _step(self) -> None:
        self._start_learning()
        step = self._end_cycle()
        self._lookahead.demand.stepped(counts=self._lookahead.is_watching and not step.closes_epoch)
        self._climber.stepped()
        self._note_seconds(step)
        if not (
            self._reporter.report.timeline.is_counting or self._lookahead.has_short_intervals or self._climber.is_on
        ):
            self._counted.append(step)
        accum = counting.count(self._counted)
        self._reporter.update(
            steps=self._reporter.report.steps + 1,
            grad_accum=accum.batches,
            accum_is_sure=accum.is_sure,
            accum_rises=accum.rises,
        )
        self.timeline.stepped(self._main_optimizer and self._main_optimizer())
        if self._steps is None:
            self._may_capture = bool(self.meter.gpus.backend) and libraries.user_code_mentions_graphs()
            self._steps = self._schedule.run(self._config)
        self._caught.trace(False)
        try:
            next(self._steps)
        except StopIteration:
            self._schedule.finish()
        self._step_began = time.monotonic()

    def _note_seconds(self, step: Step) -> None:
        report = self._reporter.report
        if self._step_began and not report.settled:
            seconds = (time.monotonic() - self._step_began) / step.batches
            self._reporter.update(batch_seconds=min(seconds, report.batch_seconds or seconds))

    def _expects_more(self) -> bool:
        """Whether memory may still grow, because an optimizer has yet to step or a CUDA graph to be captured."""
        steps = self._reporter.report.steps
        if self._unused_optimizers and steps < _STEPS_FOR_OTHER_OPTIMIZERS:
            return True
        if self._has_replayed:
            return False
        if self._on_side_stream:  # Scripts warm up on a side stream before a capture.
            return steps < _STEPS_ON_A_SIDE_STREAM
        return self._may_capture and steps < _STEPS_FOR_A_CAPTURE

    def _progress(self, resting: bool = False) -> None:
        self._reporter.tick()
        if not (self._schedule.is_timing or self._climber.is_timing):
            if resting:
                self.meter.check(resting=True)
            else:
                self.meter.glance()
            self._caught.trace(not self.meter.on_gpu)
