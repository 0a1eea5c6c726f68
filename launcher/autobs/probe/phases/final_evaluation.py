"""Leaves the training loop, to measure an evaluation that comes after it.

A script's last lines may also upload its model or shut the machine down. So a trial goes there only on a sign of
such an evaluation, and halts as soon as that has run, or the script starts a program or a connection.
"""

import sys
from collections.abc import Iterator
from typing import Any

from autobs.core.protocol import Usage
from autobs.probe.phases.controls import Controls
from autobs.probe.sandbox import landlock
from autobs.probe.source import words

_STARTS_A_PROGRAM = ("subprocess.Popen", "os.system", "os.exec", "os.posix_spawn")


def reach(trial: Controls, length: int) -> Iterator[None]:
    """`length` is the most steps that the script may still take, on batches that it has fetched ahead."""
    has_a_loop = any(use.usage is Usage.LOOP for use in trial.watcher.uses)
    if trial.any_rank((trial.report.evaluated and not trial.loaders.has_unused_data) or not has_a_loop):
        return
    if not trial.any_rank(trial.report.has_other_data or words.script_may_evaluate()):
        return

    def halt_before_any_effect(event: str, args: tuple[Any, ...]) -> None:
        if event in _STARTS_A_PROGRAM or (event == "socket.connect" and isinstance(args[1], tuple)):
            trial.reporter.halt(done=True)

    trial.reporter.update(is_past_training=True)
    sys.addaudithook(halt_before_any_effect)
    landlock.forbid_connections()  # Native clients raise no audit event.
    trial.loaders.ends_epoch = trial.watcher.ends_loops = True
    for _ in range(length):
        yield
