"""The experiment on the schedule: each count gets a small value of its own, and the run shows what happens there."""

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from autobs.core.arguments import Setting
from autobs.core.protocol import Event, Mark
from autobs.planning.candidate import Candidate, Edit, Role
from autobs.planning.script import names
from autobs.planning.script.evidence import Evidence
from autobs.planning.trial import Trial


class Kind(enum.Enum):
    """What a count may be for. The values are the words of --explain."""

    BUDGET = "the run's length"
    WARM_UP = "the warm-up"
    DECAY = "the learning rate's decay"
    EVALUATION = "the interval of evaluation"
    SAVE = "the interval of checkpoints"
    EPOCH_LENGTH = "the length of an epoch"
    EPOCHS = "the number of epochs"


# They keep the order that scripts check: a warm-up ends before the decay, and a checkpoint comes with an evaluation.
_VALUES = {
    Kind.WARM_UP: (4, 10),
    Kind.EVALUATION: (6, 16),
    Kind.DECAY: (12, 15),
    Kind.SAVE: (12, 16),
    Kind.BUDGET: (19, 23, 27, 31),
    Kind.EPOCHS: (2,),
}
_SHOWS = {
    Event.END: Kind.BUDGET,
    Event.EPOCH_END: Kind.EPOCH_LENGTH,
    Event.LR_PEAK: Kind.WARM_UP,
    Event.LR_DECAY: Kind.DECAY,
    Event.EVALUATION: Kind.EVALUATION,
    Event.SAVE: Kind.SAVE,
}
_MOST_EXPERIMENTS = 4


@dataclass(frozen=True)
class Count:
    """A setting that counts steps or batches, or is suspected of it."""

    setting: Setting
    kind: Kind
    role: Role = Role.STEPS
    is_proven: bool = False


def suspects(evidence: Evidence, taken: Sequence[Setting]) -> Iterator[Count]:
    """The settings whose name suggests a count, or whose value is a length that we know of."""
    lengths = {*evidence.timeline.loop_limits, evidence.options.default_total_steps}
    for setting in (*evidence.settings, *evidence.lists):
        value = setting.value or 0
        if setting in taken or value <= 0:
            continue
        if setting.is_like(names.EPOCHS) and not setting.is_like(names.NOT_THE_EPOCHS):
            yield Count(setting, Kind.EPOCHS)
        elif value > 1 and value % 1 == 0 and (kind := kind_by_name(setting, bool({value, value + 1} & lengths))):
            yield Count(setting, kind)


def kind_by_name(setting: Setting, is_a_length: bool = False) -> Kind | None:
    if setting.is_like(names.NOT_A_COUNT):
        return None
    is_interval = setting.is_like(f"{names.STEPS}|{names.INTERVAL}")
    if setting.is_like(names.WARM_UP):
        return Kind.WARM_UP
    if setting.is_like(names.DECAY):
        return Kind.DECAY
    if setting.is_like(names.EVALUATION) and is_interval:
        return Kind.EVALUATION
    if setting.is_like(names.SAVE) and is_interval:
        return Kind.SAVE
    return Kind.BUDGET if (setting.is_like(names.STEPS) or is_a_length) and not setting.items else None


def experiment(
    undecided: Sequence[Count], base: Candidate, earlier: Sequence[Trial], counts_epochs: bool
) -> Candidate | None:
    """`base` with small counts, or None if another trial would show nothing new."""
    tried = [{edit.setting for edit in trial.candidate.edits_of(Role.STEPS)} for trial in earlier if trial.candidate]
    # If all changes together broke the script, the length alone may not. A trial with none can still count epochs.
    choices = [_small(undecided, kinds) for kinds in (tuple(_VALUES), (Kind.BUDGET,), (Kind.EPOCHS,))]
    choices = [edits for edits in choices if edits and {edit.setting for edit in edits} not in tried]
    counts = [t.report.timeline for t in earlier if t.report.timeline.is_counting and not has_small_epochs(t.candidate)]
    # Many epochs are proven only by a second count, with another number of steps in each.
    is_due = counts[0].ended_with_epoch if len(counts) == 1 else not counts and set() not in tried
    if len(earlier) >= _MOST_EXPERIMENTS or not (choices or (counts_epochs and is_due)):
        return None
    return replace(base, edits=(*base.edits, *(choices[0] if choices else ())), tests=Role.STEPS)


def _small(counts: Sequence[Count], kinds: Sequence[Kind]) -> list[Edit]:
    edits = []
    for kind in kinds:
        ranked = sorted((c for c in counts if c.kind is kind), key=lambda c: not c.setting.is_like(names.LIKELY_BUDGET))
        # The smallest budget ends the run, so the likeliest gets the largest value.
        chosen = reversed(ranked[: len(_VALUES[kind])])
        edits += [Edit(Role.STEPS, each.setting, value) for each, value in zip(chosen, _VALUES[kind], strict=False)]
    return edits


def has_small_epochs(experiment: Candidate | None) -> bool:
    return bool(experiment and any(edit.setting.is_like(names.EPOCHS) for edit in experiment.edits_of(Role.STEPS)))


def steps_to_run(experiment: Candidate) -> int:
    return max((int(edit.value) for edit in experiment.edits_of(Role.STEPS)), default=0) + 3


def proven_in(trial: Trial, counts: Sequence[Count], own_limits: Sequence[int]) -> list[Count]:
    """Those of `counts` at whose value in `trial` their event came. `own_limits` are the loop's, as written."""
    accum, timeline = trial.report.grad_accum or 1, trial.report.timeline
    marks = list(timeline.marks)
    if not timeline.ran_all_steps and not timeline.ended_with_epoch:
        marks.append(Mark(Event.END, trial.report.steps, timeline.batches))
    given = {
        count: value for count in counts if count.kind is not Kind.EPOCHS and (value := trial.given(count.setting))
    }
    # The loop may have a constant of about that value.
    given = {
        c: value
        for c, value in given.items()
        if all(abs(n - value) > 1 or abs(n - (c.setting.value or 0)) <= 1 for n in own_limits)
    }
    found = []
    # A name such as --total-steps may also be only the length of an epoch, or of the learning rate's decay.
    for kind in (Kind.EPOCH_LENGTH, Kind.BUDGET, Kind.WARM_UP, Kind.DECAY, Kind.EVALUATION, Kind.SAVE):
        kinds = (kind, Kind.BUDGET) if kind in (Kind.EPOCH_LENGTH, Kind.DECAY) else (kind,)
        for mark in (mark for mark in marks if _SHOWS[mark.event] is kind):
            fitting = {count: value for count, value in given.items() if count.kind in kinds}
            # The script counts the steps that a loss scaler skipped, so their batches count too.
            in_steps = [
                c
                for c, value in fitting.items()
                if min(abs(mark.steps - value), abs(mark.batches / accum - value)) <= 1
            ]
            in_batches = [c for c, value in fitting.items() if -1 <= mark.batches - value <= 2]
            for count in (in_steps or in_batches)[:1]:
                found.append(Count(count.setting, kind, Role.STEPS if in_steps else Role.BATCHES, is_proven=True))
                del given[count]
    return found


def has_passed(trial: Trial, count: Count) -> bool:
    """Whether `trial` ran beyond the value that it gave to `count`."""
    value, timeline = trial.given(count.setting) or math.inf, trial.report.timeline
    if count.kind is Kind.EPOCHS:
        return value < math.inf and (timeline.ended_with_epoch or timeline.epochs > value + 1)
    return trial.report.steps > value + 1
