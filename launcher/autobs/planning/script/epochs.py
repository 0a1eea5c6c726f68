"""How many epochs the script has. Trials count them by ending each after a step or two."""

import math
from dataclasses import dataclass

from autobs.core.units import count
from autobs.planning.candidate import Role
from autobs.planning.knobs.schedule import Schedule
from autobs.planning.script import short_run
from autobs.planning.script.evidence import Evidence
from autobs.planning.script.short_run import Count, Kind
from autobs.planning.trial import Trial

# A limit on the steps that is checked between epochs looks like many short epochs, so more need a second count.
_FEW = 12


@dataclass(frozen=True)
class Epochs:
    """A number of epochs that does not depend on the batch size."""

    number: float
    basis: str  # For the summary.
    is_proven: bool = True


def counted_in(trial: Trial) -> int | None:
    timeline = trial.report.timeline
    seen = timeline.epochs_in_range or (timeline.epochs if timeline.ended_with_epoch else None)
    return None if trial.report.resumed else seen


def find_epochs(evidence: Evidence, schedule: Schedule) -> Epochs | None:
    settings = [each.setting for each in short_run.suspects(evidence, ()) if each.kind is Kind.EPOCHS]
    budgets, experiments = schedule.of_kind(Kind.BUDGET), evidence.testing(Role.STEPS)
    passed = [trial for trial in evidence.trials if trial.fits and trial.is_complete and trial not in experiments]
    as_written = [
        t for t in (*(passed if budgets else passed[:1]), *experiments) if not any(t.given(each) for each in settings)
    ]
    seen_in = [(trial, seen) for trial in as_written if (seen := counted_in(trial))]
    # Some scripts derive their epochs from the budget. These never end before it.
    counts = [seen for trial, seen in seen_in if all(_ends_before(trial, each) for each in budgets)]

    for setting in settings:
        value = setting.value or 0
        if math.ceil(value) in counts:
            return Epochs(value, f"{setting.name}={value:g}")
        for trial in experiments:
            given, seen = trial.given(setting), counted_in(trial)
            if given and seen and abs(seen - given) <= 1 and all(seen != own for _, own in seen_in):
                return Epochs(value + seen - given, f"{setting.name}={value:g}")
    # Early stopping may end a trial, whose epochs are short, long before it would end the run.
    most = max((trial.report.timeline.epochs for trial in as_written), default=0)
    undecided = [each.setting for each in schedule.undecided if each.kind is Kind.EPOCHS and not budgets]
    if named := next((each for each in undecided if (each.value or 0) >= most + 2 * bool(counts)), None):
        return Epochs(named.value or 0, f"{named.name}={named.value:g}, by its name alone", is_proven=False)
    # A run that counts its samples ends sooner after a climb.
    if evidence.first.climb.has_begun and counts and any(t.report.timeline.epochs > min(counts) for t in passed):
        return None
    if len(set(counts)) == 1:
        is_proven = counts[0] <= _FEW or len(counts) > 1 or any(t.report.timeline.epochs_in_range for t, _ in seen_in)
        return Epochs(counts[0], count(counts[0], "epoch"), is_proven)
    return None


def _ends_before(trial: Trial, budget: Count) -> bool:
    """Whether the epochs of `trial`, at their full length, would have been over before `budget` was."""
    report, loader = trial.report, trial.report.loader
    if not (loader and loader.epoch_samples):
        return False
    per_epoch = math.ceil(loader.epoch_samples / loader.batch_size)
    if budget.role is Role.STEPS:
        per_epoch = math.ceil(per_epoch / (report.grad_accum or 1))
    return (counted_in(trial) or 0) * per_epoch < (trial.given(budget.setting) or budget.setting.value or 0)
