"""Learns a script's numeric settings from the library that parses its arguments."""

from autobs.probe.parsers import flags, records
from autobs.probe.reporter import Reporter
from autobs.probe.watching.watcher import Watcher


def watch(reporter: Reporter, watcher: Watcher) -> None:
    flags.watch(reporter, watcher)
    records.watch(reporter)
