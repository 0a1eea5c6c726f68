"""Counts how far the run has come, and notes the steps at which its schedule shows."""

from dataclasses import replace
from typing import Any

import torch

from autobs.core.protocol import Event, Mark
from autobs.probe.patching import Hook, around
from autobs.probe.rank.reporter import Reporter
from autobs.probe.training import loops
from autobs.probe.training.counting import Step
from autobs.probe.training.data.loaders import Loaders
from autobs.probe.training.param_groups import as_float
from autobs.probe.training.schedulers import Schedulers

_STEP_TO_READ_LIMITS = 3  # By now a counter of steps differs from one of epochs.
_MOST_REAL_EPOCHS = 2000  # A longer range is left by a `break`.


class TimelineRecorder:
    """Keeps the report's timeline."""

    def __init__(self, reporter: Reporter, loaders: Loaders) -> None:
        self._reporter, self._loaders = reporter, loaders
        self.takes_marks, self._schedulers = False, Schedulers()
        self._has_new_epoch, self.saves = False, 0
        self._batches = 0  # Those of finished steps.
        self._first_range: tuple[int, int, int] | None = None
        self._lr: float | None = None
        self._direction: int | None = None

        @around(torch, "save")
        def _(save: Hook, *args: Any, **options: Any) -> Any:
            self.saves += 1
            self.mark(Event.SAVE)
            return save(*args, **options)

    def backward_ended(self, backwards: int) -> None:
        self.update(batches=self._batches + backwards)

    def cycle_ended(self, step: Step) -> None:
        """A step was taken or skipped."""
        self._has_new_epoch = step.opens_epoch
        if step.opens_epoch and self._loaders.was_left_early:
            self._add(Event.EPOCH_END, self._reporter.report.steps, self._batches)
        self._batches += step.batches
        self.update(batches=self._batches, epochs=self._reporter.report.timeline.epochs + step.opens_epoch)

    def stepped(self, optimizer: Any) -> None:
        steps = self._reporter.report.steps
        if steps == 1:
            self._first_range = loops.outermost_range()
        elif self._first_range and self._reporter.report.timeline.epochs > 1:
            (line, counter, end), self._first_range = self._first_range, None
            if loops.outermost_range() == (line, counter + 1, end) and end - counter <= _MOST_REAL_EPOCHS:
                self.update(epochs_in_range=end - counter)
        if steps == _STEP_TO_READ_LIMITS:
            found, is_first_epoch = loops.limits({steps, self._batches}), self._reporter.report.timeline.epochs == 1
            self.update(
                loop_limits=tuple(sorted({limit for limit, _ in found})),
                step_limits=tuple(sorted({limit * steps // count for limit, count in found})),
                scheduler_lengths=tuple(self._schedulers.lengths()) if is_first_epoch else (),
                warms_up_to_base=self._schedulers.warms_up_to_its_base(),
            )
        if self.takes_marks and optimizer:
            self._follow(max(as_float(group.get("lr")) for group in optimizer.param_groups), steps)

    def mark(self, event: Event) -> None:
        """What comes at the end of an epoch may be counted in epochs, so it gets no mark."""
        if not (self._loaders.main and self._loaders.main.is_at_end):
            self._add(event, self._reporter.report.steps, self._reporter.report.timeline.batches)

    def ended(self) -> None:
        main = self._loaders.main
        self.update(has_ended=True, ended_with_epoch=bool(main and main.is_at_end))

    def _follow(self, lr: float, steps: int) -> None:
        earlier, self._lr = self._lr, lr
        if earlier is None:
            return
        before, self._direction = self._direction, (lr > earlier) - (lr < earlier)
        batches = self._batches * (steps - 1) // steps
        if self._has_new_epoch and before == 0:  # The script may change it once an epoch.
            self._direction = 0
        elif before == 1 and self._direction != 1:
            self._add(Event.LR_PEAK, steps - 1, batches)
        elif (before == 0 and self._direction == -1) or (before == -1 and self._direction != -1):
            self._add(Event.LR_DECAY, steps - 1, batches)
        if self._direction:
            self.update(**{"lr_rose" if self._direction > 0 else "lr_fell": True})
        if self._reporter.report.timeline.lr_fell:
            self.update(lowest_lr=min(lr, self._reporter.report.timeline.lowest_lr or lr))

    def _add(self, event: Event, steps: int, batches: int) -> None:
        marks, mark = self._reporter.report.timeline.marks, Mark(event, steps, batches)
        # Only the first of a kind tells an interval, and many scripts also evaluate or save as they start.
        is_periodic = event in (Event.EVALUATION, Event.SAVE, Event.EPOCH_END)
        repeats = is_periodic and any(each.event is event for each in marks)
        if self.takes_marks and steps > 1 and not repeats:
            self.update(marks=(*marks, mark))

    def update(self, **values: Any) -> None:
        self._reporter.update(timeline=replace(self._reporter.report.timeline, **values))
