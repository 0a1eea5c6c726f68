"""The entry point. It imports little, so that --help and a wrong call answer at once."""

import os
import sys

from autobs import __version__
from autobs.core.errors import LaunchError
from autobs.launch import command_line, signals


def main() -> None:
    try:
        signals.raise_on_ending()
        if "SLURM_JOB_ID" in os.environ:
            signals.ignore_warnings()
        _run(sys.argv[1:])
    except signals.Interrupted as interruption:
        signals.die_of(interruption.number)


def _run(argv: list[str]) -> None:
    if command_line.COMPLETION_VARIABLE in os.environ:
        from autobs.launch import help

        help.complete()
    try:
        call = command_line.parse(argv)
        from autobs.launch.launch import launch

        launch(call)
    except command_line.Question as question:
        from autobs.launch import help

        sys.stdout.write(f"autobs {__version__}\n" if str(question) == "--version" else help.text())
    except LaunchError as error:
        from autobs.launch.output import Output

        Output().error(error)
        sys.exit(error.exit_status)
