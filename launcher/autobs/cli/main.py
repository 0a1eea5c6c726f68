"""The entry point."""

import signal


def main() -> None:
    """Ctrl-C during the imports would otherwise print a traceback."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    from autobs.cli.run import run

    run()
