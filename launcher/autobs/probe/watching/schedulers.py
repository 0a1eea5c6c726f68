"""Reads from torch's schedulers what they will do after the trial's last step."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from autobs.core.protocol import Usage, Use
from autobs.probe.patching import Hook, around

_LENGTHS = ("milestones", "step_size", "T_max", "T_0")
_AHEAD = sorted({round(1.02**power) for power in range(750)})  # Up to step 2.7 million.


class Schedulers:
    """Knows each scheduler that the script has built."""

    def __init__(self) -> None:
        self._all: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        @around(LRScheduler, "step")
        def _(step: Hook, scheduler: Any, *args: Any, **options: Any) -> Any:
            self._all[id(scheduler)] = scheduler
            return step(scheduler, *args, **options)

    def lengths(self) -> Iterator[tuple[Use, float, float]]:
        """Each length with the scheduler's counter. A milestone is only looked up, so no watch would see it."""
        for scheduler in list(self._all.values()):
            for name in _LENGTHS:
                value = getattr(scheduler, name, ())
                for index, each in enumerate([value] if isinstance(value, int | float) else sorted(value or ())):
                    place = f"{type(scheduler).__name__}.{name}" + f"[{index}]" * (name == "milestones")
                    yield Use(place, Usage.SPAN, getattr(each, "names", ())), each, scheduler.last_epoch

    def peak_factor(self, group: dict[str, Any]) -> float:
        """The factor to which a LambdaLR warms the group's learning rate up."""
        for scheduler in list(self._all.values()):
            for each, factor in zip(
                scheduler.optimizer.param_groups, getattr(scheduler, "lr_lambdas", ()), strict=False
            ):
                if each is group:
                    return _first_peak(factor)
        return 1.0


def _first_peak(factor: Callable[[int], float]) -> float:
    peak = 0.0
    with contextlib.suppress(Exception):  # It is the script's own function, which may know only the run's steps.
        for step in _AHEAD:
            if (value := float(factor(step))) <= peak:
                return 1.0 if abs(peak - 1) < 0.03 else peak
            peak = value
    return 1.0
