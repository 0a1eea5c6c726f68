"""All that a phase may look at or steer."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from autobs.core.protocol import Phase, Report, TrialConfig
from autobs.probe.data.loaders import Loaders
from autobs.probe.memory.meter import Meter
from autobs.probe.phases.any_rank import AnyRank
from autobs.probe.reporter import Reporter
from autobs.probe.watching.gradients import Gradients
from autobs.probe.watching.watcher import Watcher


@dataclass
class Controls:
    """A phase changes the script through `loaders`, `watcher` and `gradients` alone."""

    config: TrialConfig
    reporter: Reporter
    meter: Meter
    loaders: Loaders
    watcher: Watcher
    gradients: Gradients
    any_rank: AnyRank
    expects_more: Callable[[], bool]  # Whether an allocation is known to be still to come.
    phase: Phase = Phase.WARM_UP
    is_timing: bool = False  # Nothing is then measured inside a step.
    _began: float = 0.0

    def begin(self, phase: Phase) -> None:
        self.phase, self._began = phase, time.monotonic()

    @property
    def report(self) -> Report:
        return self.reporter.report

    @property
    def seconds_left(self) -> float:
        return self.config.patience - (time.monotonic() - self._began)

    @property
    def batches(self) -> int:
        return sum(step.batches for step in self.report.steps)

    @property
    def accumulation(self) -> int:
        return max(step.batches for step in self.report.steps[-2:])
