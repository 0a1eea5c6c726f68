"""Sets up each new interpreter inside a trial. Our `sitecustomize` calls it."""

import os

from autobs.probe import command, sandbox
from autobs.probe.rank import children


def enter() -> None:
    sandbox.rejoin()
    if command.VARIABLE in os.environ:
        from autobs.probe.command.attach import attach

        attach()
    else:
        children.enter()
