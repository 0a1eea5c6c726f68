"""Which setting sets the batch size."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from autobs.core import variables
from autobs.core.arguments import BATCH_TEMPLATE, Setting
from autobs.core.errors import LaunchError
from autobs.planning.candidate import Candidate, Edit, Role
from autobs.planning.script import names
from autobs.planning.script.evidence import Evidence, listing, listing_with_values
from autobs.planning.script.experiments import distinct_factors, next_suspects
from autobs.planning.trial import Trial


class SizeNotSet(LaunchError):
    """No setting changes the batch size. The launcher looks for it in `sources`, to say what would."""

    def __init__(self, message: str, hint: str, size: int, sources: Sequence[str]) -> None:
        super().__init__(message, hint)
        self.size, self.sources = size, sources


@dataclass(frozen=True)
class BatchSize:
    """The knob for the batch size on one device."""

    name = "batch size"

    default: int
    setting: Setting | None = None  # None if the script reads the variable.
    problem: LaunchError | None = None  # Why no other size can be set. It matters only if one is wanted.
    default_extents: tuple[int, ...] = ()  # The shapes of the model's inputs at the default size.
    companions: tuple[Setting, ...] = ()  # The sizes of further loaders, which grow by the same factor.
    experiment: Candidate | None = None  # A trial that has to run before another size can be set.

    @property
    def factor(self) -> Fraction:
        """The setting's value for each sample on a device, such as the number of ranks if it takes the total."""
        return Fraction(int(self.setting.value or 0), self.default) if self.setting else Fraction(1)

    @property
    def settings(self) -> tuple[Setting, ...]:
        return (self.setting, *self.companions) if self.setting else self.companions

    @property
    def multiple(self) -> int:
        """The settings take whole numbers only at the multiples of this size."""
        return math.lcm(*(Fraction(int(each.value or 0), self.default).denominator for each in self.settings))

    def edits(self, numbers: Candidate) -> tuple[Edit, ...]:
        if self.problem and numbers.batch_size != self.default:
            raise self.problem
        if self.experiment and numbers.batch_size == self.default:  # Its setting is still only one of the suspects.
            return ()
        growth = Fraction(numbers.batch_size, self.default)
        return tuple(Edit.scaled(Role.BATCH, setting, growth) for setting in self.settings)

    def given(self, trial: Trial) -> int:
        """The size that `trial` gave to this knob's own setting, whatever it did to others."""
        if trial.candidate is None:
            return self.default
        if not self.setting:
            return trial.candidate.batch_size
        edit = trial.candidate.edit_of(self.setting)
        return int(edit.value / self.factor) if edit and edit.role is Role.BATCH else self.default

    def asked(self, trial: Trial) -> int | None:
        """The size that `trial` asked for, or None if it set it in another way than a launch would."""
        size = self.given(trial)
        if trial.candidate is None:
            return size
        # An experiment's other changes may have broken the script, or changed its memory.
        if trial.tests in (Role.ACCUM, Role.STEPS) or trial.is_spoilt:
            return None
        due = replace(self, problem=None).edits(Candidate(size))
        is_like_a_launch = _changed(due) == _changed(trial.candidate.edits_of(Role.BATCH))
        return size if is_like_a_launch and size == trial.candidate.batch_size else None

    def observed(self, trial: Trial) -> int | None:
        if trial.report.loader:
            return trial.report.loader.batch_size
        # Without a DataLoader, the size took effect if some dimension of the model's inputs grew with it.
        given, old, new = self.given(trial), self.default_extents, trial.report.input_extents
        if not new:
            return None
        if not old:
            return given if given in new else None
        follows = any(now * self.default == then * given for then, now in zip(old, new, strict=False))
        return given if follows else self.default

    def explain(self, evidence: Evidence) -> Iterator[str]:
        candidates = {knob.setting: knob for tier in _tiers(evidence) for knob in tier}
        for setting, knob in candidates.items():
            name = listing_with_values([setting]) if setting else f"the variable {variables.BATCH_SIZE}"
            if setting in self.companions:
                yield f"{name}: grows by the same factor, since a trial changed it and a second loader followed"
            elif _is_refuted(knob, evidence) or (
                setting != self.setting and _changes(knob, evidence.trials) and setting
            ):
                yield f"{name}: ruled out, since a trial changed it and the batches did not follow"
            elif setting != self.setting or self.problem or self.experiment:
                yield f"{name}: could explain batches of {knob.default}, but was not tried"
            elif _is_proven(knob, evidence):
                yield f"{name}: chosen, since a trial changed it and the batches followed"
            else:
                yield f"{name}: the likeliest by its name and value, though no trial has confirmed it"


def find_batch_size(evidence: Evidence) -> BatchSize:
    """The candidate that a trial has proven, or else the likeliest that none has refuted."""
    refuted: list[BatchSize] = []
    for tier in _tiers(evidence):
        refuted += [knob for knob in tier if _is_refuted(knob, evidence)]
        if left := [knob for knob in tier if knob not in refuted]:
            return _choose(left, evidence)
    if not refuted:
        if not evidence.trials[0].fits:
            message = f"the script failed before it showed its batch size: {evidence.trials[0].failure.summary}"
            hint = evidence.trials[0].hint_for_hosts or "say it with --batch-arg NAME and --default-batch-size N"
            raise LaunchError(message, hint)
        hint = "name its setting with --batch-arg NAME, or call autobs.batch_size(default) in the script"
        raise LaunchError("found no batch size in the script", f"{hint}; and give --default-batch-size N")
    tried, size = list(dict.fromkeys(knob.setting for knob in refuted if knob.setting)), refuted[0].default
    if lost := [each for each in tried if _never_arrived(each, evidence)]:
        raise LaunchError(
            f"the command does not pass {listing(lost)} on to the script, which still trains with batches of {size}",
            'in a shell script, end the line that starts the training with "$@"\n'
            f"if the number is inside a word, write {BATCH_TEMPLATE} in its place and add --default-batch-size {size}",
        )
    what = f"setting {listing(tried)} changes nothing" if tried else "found no setting for the batch size"
    hint = f"if it is inside an argument, write {BATCH_TEMPLATE} there and add --default-batch-size {size}"
    is_in_a_word = any(re.search(rf"\D{size}(?!\d)", word) for word in evidence.task.args)
    sources = [path for trial in evidence.trials[:1] + evidence.trials[-1:] for path in trial.report.sources]
    raise SizeNotSet(f"{what}: the script still trains with batches of {size}", hint * is_in_a_word, size, sources)


def _never_arrived(setting: Setting, evidence: Evidence) -> bool:
    """Whether the script's parser kept its old value in a trial of a command that changed it."""
    changed = [trial for trial in evidence.trials if trial.changes(setting)]
    return not evidence.task.world_size and any(setting in trial.report.settings for trial in changed)


def _choose(suspects: Sequence[BatchSize], evidence: Evidence) -> BatchSize:
    proven = [knob for knob in suspects if _is_proven(knob, evidence)]
    if len(proven) == 1:
        return proven[0]
    first = suspects[0]
    if len(suspects) == 1 and not _is_a_guess(first, evidence):
        return first
    changed = next_suspects(
        suspects, evidence.testing(Role.BATCH), lambda trial, knob: knob.given(trial) != knob.default
    )
    if changed and not proven:
        return replace(first, experiment=_experiment(changed, evidence))
    moved = [knob for knob in suspects if _changes(knob, [t for t in evidence.trials if knob.asked(t)])]
    if len(moved) == 1 and not proven:  # The script may round the size, which the search allows for.
        return moved[0]
    rivals = [knob.setting for knob in proven or suspects if knob.setting]
    problem = LaunchError(
        f"the trials could not tell which setting is the batch size of {first.default}: {listing(rivals)}",
        f"say which, such as --batch-arg={rivals[0].name}",
    )
    return replace(first, setting=None, problem=problem)


def _is_a_guess(knob: BatchSize, evidence: Evidence) -> bool:
    """Whether only its value speaks for it. It may be the model's depth, so its first change is a small one."""
    setting = knob.setting
    return bool(setting and not evidence.options.batch_arg and not evidence.is_named(setting, names.BATCH))


def _experiment(suspects: Sequence[BatchSize], evidence: Evidence) -> Candidate:
    sizes: dict[BatchSize, int] = {}
    for knob in suspects:
        factors = distinct_factors(knob.default // knob.multiple, shrinks=not evidence.trials[0].fits)
        sizes[knob] = next(size for factor in factors if (size := int(knob.default * factor)) not in sizes.values())
    edits = tuple(edit for knob, size in sizes.items() for edit in knob.edits(Candidate(size)))
    if len(suspects) == 1 and variables.BATCH_SIZE not in evidence.first.variables_read:
        return Candidate(sizes[suspects[0]], edits=edits, tests=Role.BATCH)  # This one also counts in the search.
    in_variable = next((size for knob, size in sizes.items() if not knob.setting), suspects[0].default)
    return Candidate(in_variable, edits=edits, tests=Role.BATCH)


def _is_proven(knob: BatchSize, evidence: Evidence) -> bool:
    return any(given == got for given, got in _changes(knob, evidence.trials))


def _is_refuted(knob: BatchSize, evidence: Evidence) -> bool:
    """Whether trials have changed the setting, and the batches stayed at the default or at another fixed size."""
    seen = _changes(knob, evidence.trials)
    if _is_proven(knob, evidence):
        return False
    return any(got == knob.default for _, got in seen) or len(seen) > len({got for _, got in seen})


def _changes(knob: BatchSize, trials: Sequence[Trial]) -> set[tuple[int, int]]:
    """Each size other than the default that a trial gave to `knob`, with the size that the script then used."""
    pairs = [(knob.given(trial), knob.observed(trial)) for trial in trials if not _has_twin(knob, trial)]
    return {(given, got) for given, got in pairs if got and given != knob.default}


def _has_twin(knob: BatchSize, trial: Trial) -> bool:
    """Whether another setting changed by the same factor, so that the trial says nothing about `knob`."""
    edits = trial.candidate.edits_of(Role.BATCH) if trial.candidate else ()
    others = [edit for edit in edits if edit.setting != knob.setting]
    return any(edit.factor == Fraction(knob.given(trial), knob.default) for edit in others)


def _changed(edits: Sequence[Edit]) -> set[tuple[object, float]]:
    return {(edit.setting.place, edit.value) for edit in edits if edit.is_a_change}


def _tiers(evidence: Evidence) -> Iterator[list[BatchSize]]:
    """The candidates in groups, the likeliest group first. Those in one group are equally likely."""
    for tier in _candidates(evidence):
        yield [replace(knob, default_extents=evidence.first.input_extents) for knob in tier]


def _candidates(evidence: Evidence) -> Iterator[list[BatchSize]]:
    options, first, replicas = evidence.options, evidence.first, evidence.trial_replicas
    seen = first.loader.batch_size if first.loader else None
    default = seen or options.default_batch_size or next(iter(first.input_extents), None)

    if told := evidence.template(BATCH_TEMPLATE) or (
        options.batch_arg and evidence.named(options.batch_arg, options.default_batch_size or default)
    ):
        if told.value:
            yield [_knob(told, evidence) or BatchSize(int(told.value), told)]
        return

    other_uses = names.ACCUMULATION if evidence.is_inference else f"{names.EVALUATION}|{names.ACCUMULATION}"
    training = [s for s in evidence.settings if not s.is_like(other_uses)]
    knobs = [knob for setting in training if (knob := _knob(setting, evidence))]
    named = [knob for knob in knobs if knob.setting and evidence.is_named(knob.setting, names.BATCH)]
    per_device = _with_factor(named, 1)
    through_variable = [BatchSize(default)] if default else []
    is_read = variables.BATCH_SIZE in first.variables_read

    likeliest = [knob for knob in per_device if knob.setting and not knob.setting.is_like(names.GLOBAL)]
    yield likeliest + through_variable if is_read else likeliest
    yield per_device
    yield _with_factor(named, replicas)
    if default:  # The flag has no default, and a config file gave the size.
        unset = [s for s in training if s.value is None and s.is_like(names.BATCH)]
        yield [
            BatchSize(default, replace(setting, value=_unset_value(setting, default, evidence))) for setting in unset
        ]
    yield named
    in_files = [
        _knob(key, evidence)
        for key in evidence.overridden
        if key.is_like(names.BATCH) and not key.is_like(names.EVALUATION)
    ]
    yield [knob for knob in in_files if knob]
    others = [knob for knob in knobs if knob.setting and not knob.setting.is_like(names.NOT_A_BATCH)]
    yield [knob for knob in others if knob.setting and knob.setting.is_like(names.BATCH) and knob not in named]
    if seen:  # Without a loader, an input's extent could as well be a sequence's length.
        yield _with_factor(others, 1)
        yield _with_factor(others, replicas)
    yield through_variable


def _unset_value(setting: Setting, default: int, evidence: Evidence) -> int:
    """The value that would give the default size. A trial may have shown that the flag counts ranks or groups."""
    for trial in evidence.trials:
        edit, loader = trial.candidate and trial.candidate.edit_of(setting), trial.report.loader
        if edit and loader and loader.batch_size != default:
            factor = Fraction(int(edit.value), loader.batch_size)
            is_whole = 1 in (factor.numerator, factor.denominator) and (default * factor).denominator == 1
            return int(default * factor) if is_whole else default
    return default


def _with_factor(knobs: Sequence[BatchSize], factor: int) -> list[BatchSize]:
    return [knob for knob in knobs if knob.factor == factor]


def _knob(setting: Setting, evidence: Evidence) -> BatchSize | None:
    """`setting` as a candidate, if its value can explain the size that the script trained with."""
    value, first, ranks = setting.value, evidence.first, evidence.trial_replicas
    if not isinstance(value, int) or value < 1:
        return None
    if first.loader:
        size = first.loader.batch_size
        return BatchSize(size, setting) if value % size == 0 or size % value == 0 else None
    as_is, shared = BatchSize(value, setting), BatchSize(max(value // ranks, 1), setting)
    if first.input_extents and value in first.input_extents:
        return as_is
    if value % ranks == 0 and (
        shared.default in first.input_extents
        or any(t.report.loader and t.report.loader.batch_size == shared.given(t) for t in evidence.trials)
    ):
        return shared
    return as_is if not first.input_extents or any(n % value == 0 for n in first.input_extents) else None
