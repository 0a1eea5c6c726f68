"""How the launcher takes signals."""

import os
import signal
from typing import NoReturn

ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)


class Interrupted(BaseException):
    def __init__(self, number: int) -> None:
        super().__init__(f"it was stopped by {signal.Signals(number).name}")
        self.number = number


def raise_on_ending() -> None:
    def interrupt(number: int, _: object) -> None:
        raise Interrupted(number)

    for number in ENDING:
        if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
            signal.signal(number, interrupt)


def ignore_warnings() -> None:
    """SLURM warns every process of a step. Ignoring lasts over the exec, and a script's handler replaces it."""
    for number in WARNINGS:
        signal.signal(number, signal.SIG_IGN)


def die_of(number: int) -> NoReturn:
    """So that the parent sees the signal, and a shell stops its loop."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)
