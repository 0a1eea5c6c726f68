"""What a goal can answer: try one more candidate, or stop."""

from dataclasses import dataclass, replace

from autobs.core.protocol import TrialConfig
from autobs.planning.candidate import Candidate
from autobs.planning.reasons import Limit
from autobs.planning.search.space import Space


@dataclass(frozen=True)
class Try:
    """Run one more trial."""

    candidate: Candidate | None
    reason: str  # For --explain.
    margin_share: float = 1.0  # How much of the margin it has to leave.
    climbs: bool = False  # Whether it also runs larger batches, as far as the goal has a use for them.
    counts_epochs: int = 0  # How many it may end early, to see the run end.
    config: TrialConfig | None = None  # If it repeats an earlier trial.


@dataclass(frozen=True)
class Done:
    """Launch `candidate`. The notes are the goal's own."""

    space: Space
    candidate: Candidate
    limit: Limit
    notes: tuple[str, ...] = ()


AS_WRITTEN = Try(None, "the script as written shows its settings, its data and its memory")
FIRST = replace(AS_WRITTEN, climbs=True)
