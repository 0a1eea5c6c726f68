"""The things that we set in the script, one to a file. `script/facts.py` finds them in the trials."""

from collections.abc import Iterator
from typing import Protocol

from autobs.planning.candidate import Candidate, Edit
from autobs.planning.trials.trial import Trial


class Knob(Protocol):
    """One number of the script, with the settings through which it can be changed."""

    @property
    def name(self) -> str:
        """What --explain calls it."""

    def edits(self, numbers: Candidate) -> tuple[Edit, ...]:
        """The edits that give the script this knob's part of `numbers`."""

    def observed(self, trial: Trial) -> float | None:
        """The value that the script really used in `trial`, if the trial came far enough to show it."""

    def explain(self) -> Iterator[str]:
        """Lines for --explain: the settings that were considered, and why one was chosen."""
