"""The trials that a size needs before it is launched, so that every number of the plan has been seen in use."""

import math
from collections.abc import Iterator
from dataclasses import replace

from autobs.core.errors import LaunchError
from autobs.core.scaling import divisors
from autobs.planning.candidate import Candidate, Role
from autobs.planning.diagnostics.failures import script_failed
from autobs.planning.knobs.learning_rate import LrState
from autobs.planning.script import short_run
from autobs.planning.script.facts import Script
from autobs.planning.script.objections import objection, size_to_compare
from autobs.planning.script.short_run import Kind
from autobs.planning.search.space import Space
from autobs.planning.search.steps import Try
from autobs.planning.trial import Trial


def trial_at(space: Space, size: int, reason: str) -> Try:
    """A trial of `size`, or the experiment that has to come before it. One on the learning rate goes along with it."""
    script = space.script
    if script.accumulation.experiment:
        return Try(_with_evaluation(script, script.accumulation.experiment), _changes_each("the accumulation"))
    if script.batch.experiment and size != script.batch.default:
        return Try(_with_evaluation(script, script.batch.experiment), _changes_each("the batch size"))
    candidate = space.candidate(size)
    if script.lr.suspects and candidate.lr_scale != 1:
        return Try(script.lr.experiment(candidate), f"{reason}; {_changes_each('the learning rate')}")
    return Try(candidate, reason)


def next_proof(space: Space, size: int) -> Try | None:
    """The next trial that `size` needs, or None if it can be launched."""
    script = space.script
    step = trial_at(space, size, "it is the size to launch")
    if step.candidate and step.candidate.tests and not _has_run(script, step.candidate):
        return step
    if trial_of(script, space.candidate(size)) is None and not _has_shown_the_learning_rate(script, size):
        return Try(space.candidate(size), "no trial has run with all the numbers that would be launched")
    control = (trial := script.passed(size)) and size_to_compare(script, size, trial)
    if control and not any(each == control and other.candidate for each, other in script.tried):
        return Try(space.candidate(control), "a failure after the steps is the size's fault unless this has it too")
    if (size != script.batch.default or space.task.options.retry_on_oom) and (other := second_size(space)):
        return trial_at(space, *other)
    if experiment := schedule_experiment(space, space.candidate(size)):
        return experiment
    if trial_of(script, space.to_launch(size)) is None:
        return Try(space.to_launch(size), "no trial has run with the schedule that would be launched")
    return None


def _has_shown_the_learning_rate(script: Script, size: int) -> bool:
    """Whether an experiment at `size` has proven its settings, so that the next trial can be the launch's own."""
    lr, trial = script.lr, script.passed(size)
    is_proven = lr.state is LrState.SCALED and not (lr.unconfirmed or lr.has_own_rule or lr.is_in_doubt)
    return bool(is_proven and script.schedule.is_scaled and trial and trial.tests is Role.LR)


def schedule_experiment(space: Space, numbers: Candidate, is_needed: bool = False) -> Try | None:
    """A short run that shows what the script counts in steps, if that matters for `numbers`."""
    script, task = space.script, space.task
    if script.evidence.is_inference or script.evidence.open_connections:  # Small intervals bring its writes forward.
        return None
    has_grown = is_needed or not math.isclose(script.step_growth(numbers), 1)
    moves_accum = numbers.grad_accum != script.accumulation.steps or bool(task.options.retry_on_oom)
    counts_epochs = script.may_end_with_its_epochs(numbers)
    undecided = [each for each in script.schedule.undecided if each.kind is not Kind.EPOCHS or counts_epochs]
    if task.scales_schedule and (has_grown or moves_accum):
        is_wanted = bool(undecided) or counts_epochs
    else:  # Only the length is stated, and a number of epochs may rest on its name.
        kinds = (Kind.BUDGET, Kind.EPOCHS) if script.length.budgets else (Kind.BUDGET,)
        is_wanted, counts_epochs = (has_grown or moves_accum) and any(each.kind in kinds for each in undecided), False
    if not (is_wanted and (passed := [size for size, trial in script.tried if trial.fits])):
        return None
    base = _for_a_short_run(space, numbers, min(passed))
    # Beside a budget, the next trial of a size counts the epochs, so that needs no run of its own.
    counts_epochs &= not script.length.budgets
    found = short_run.experiment(undecided, base, script.evidence.testing(Role.STEPS), counts_epochs)
    return Try(found, "each setting that could count steps or epochs gets a small value of its own") if found else None


def _for_a_short_run(space: Space, numbers: Candidate, size: int) -> Candidate:
    """Only with an accumulation does a count of batches differ from one of steps."""
    script = space.script
    if script.accumulation.fixed_total:
        return script.with_own_curve(space.candidate(min(size, numbers.batch_size)), intervals=False)
    may_move = script.accumulation.can_be_set and (space.task.sets_accumulation or space.task.options.retry_on_oom)
    return script.with_own_curve(Candidate(size, 2 if may_move else script.accumulation.steps), intervals=False)


def second_size(space: Space) -> tuple[int, str] | None:
    """A smaller size that shows whether the script derives a number from its size, with the question."""
    script = space.script
    tried = [size for size, _ in script.tried]
    stepped = {size for size, trial in script.tried if trial.report.steps}
    if script.accumulation.may_be_derived:
        question = "it shows whether the script derives its accumulation from a fixed global batch"
    elif script.lr.needs_second_size and not space.total:
        question = "it shows whether the script derives its learning rate from the batch size"
    elif space.task.options.retry_on_oom and len(stepped) < 2:
        question = "a retry would lower the size with no trial, so this one shows how to set it"
    else:
        return None
    return (
        None
        if script.batch.problem
        else next(((size, question) for size in _smaller_sizes(script, stepped) if size not in tried), None)
    )


def _smaller_sizes(script: Script, stepped: set[int]) -> Iterator[int]:
    """A script that derives its accumulation from a global batch takes these sizes without rounding."""
    if stepped and len(stepped) < 3:
        sizes = [size for size in divisors(script.batch.default) if size % script.batch.multiple == 0]
        yield from [size for size in sizes if size <= min(stepped) / 2][-1:]
        yield from divisors(script.accumulation.steps or 1)[1:2] if script.batch.default == 1 else ()


def trial_of(script: Script, numbers: Candidate) -> Trial | None:
    """The latest trial that gave the script just what `numbers` would."""
    read = script.evidence.first.variables_read

    def as_the_script_sees(candidate: Candidate) -> set[tuple[object, object]]:
        edits = {(each.setting.place, f"{each.value:.8g}") for each in candidate.edits if each.is_a_change}
        return {*edits, *((name, value) for name, value in candidate.variables.items() if name in read)}

    # Without our variables a script takes its defaults. Only the learning rate that we saw may not be its default.
    as_written = script.as_written
    same_size = (trial for size, trial in reversed(script.tried) if size == numbers.batch_size and trial.is_complete)
    return next(
        (t for t in same_size if as_the_script_sees(t.candidate or as_written) == as_the_script_sees(numbers)), None
    )


def check(script: Script, numbers: Candidate) -> None:
    """Raise if the trial of `numbers` trained with others, or if the script fails at any size."""
    for size, each in script.tried:
        # No trial cut this epoch short, and the failure is not the size's fault, so it is the script's own.
        is_its_own = each.late_failure and not (each.stalled or each.report.was_cut)
        if is_its_own and not (objection(script, size, each) or size_to_compare(script, size, each)):
            raise script_failed(replace(each, candidate=None))
    if not (trial := trial_of(script, numbers)) or not trial.fits:
        return
    report, accumulation = trial.report, script.accumulation
    if report.accum_is_sure and not accumulation.rises and report.grad_accum != numbers.grad_accum:
        raise LaunchError(
            f"at size {numbers.batch_size}, a step had {report.grad_accum} batches, not {numbers.grad_accum}",
            "name the accumulation's setting with --accum-arg NAME, or use --goal fit",
        )


def _with_evaluation(script: Script, experiment: Candidate) -> Candidate:
    lowered = [edit for edit in script.evaluation.lowered if not experiment.edit_of(edit.setting)]
    return replace(experiment, edits=(*experiment.edits, *lowered))


def _has_run(script: Script, experiment: Candidate) -> bool:
    return any(trial.candidate == experiment for trial in script.evidence.trials)


def _changes_each(role: str) -> str:
    return f"each setting that could be {role} gets a change of its own"
