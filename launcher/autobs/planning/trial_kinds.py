"""Configures each kind of trial, which is a run of the user's script that is stopped early.

A search has two kinds. `discover` runs the script at its own batch size, to learn what could be gained: first as
written, and again with each switch (such as checkpointing off), since that changes the memory and the speed of all
sizes. `confirm` runs it with new values, such as another batch size.

A later launch may check a stored plan with one trial: `to_repeat` for the answer of the last search, and `memory_only`
for any other plan, as on another device.

Lengths are in steps and batches, so a slow machine sees as much of the script. `TrialConfig` explains each field.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from autobs.core import demand
from autobs.core.phases import Phase
from autobs.core.protocol import ClimbConfig, TrialConfig
from autobs.planning.candidate import Candidate
from autobs.planning.options import Options
from autobs.planning.script import objective
from autobs.planning.script.facts import Script
from autobs.planning.trials.trial import Trial

_WATCHED_STEPS = 32  # Enough for a short warm-up, an accumulation that rises, and a CUDA graph's capture.
_WATCHED_BATCHES = 128  # Watching a warm-up takes at most the samples of this many batches of the script's own size.
_STEPS_FOR_A_TREND = 8  # Fewer steps than this cannot show that the loss rises.
_VARYING_BATCHES = 200  # An evaluation whose batches differ in cost runs for up to this many batches.


def discover(options: Options, climb: ClimbConfig | None, is_as_written: bool) -> TrialConfig:
    """The configuration of a trial at the script's own batch size, which runs these phases:

    1. First steps: the memory of the largest samples, and the loss and the gradient on the first weights.
    2. Inspection: the numbers that the step counter is compared with, and the state that a step changes.
    3. Climb: the memory and the speed of other batch sizes, by feeding the script larger or smaller batches.
    4. Watch: more steps, for the learning rate's warm-up and for inputs that change their shape.
    5. Timing: the speed as written, and the wait for data.
    6. Later steps, epoch ends and later epochs: evaluations, checkpoints and all else that the script waits for.

    `climb` says how far the goal has a use for other sizes. If the trial has no switch (`is_as_written`), and a timed
    climb finds no faster size, it skips the watch and most of 6, since the script's size will stay.
    """
    return replace(
        memory_only(options),
        runs=tuple(phase for phase in Phase if climb or phase is not Phase.CLIMB),
        reads_objective=True,
        climb=climb or ClimbConfig(),
        stops_without_a_gain=is_as_written and bool(climb and climb.is_timed),
    )


def confirm(options: Options, script: Script, candidate: Candidate) -> TrialConfig:
    """The configuration of a later trial, which runs `candidate`. `script` is what the earlier ones have shown.

    It has the phases of `discover` but for the climb, and for the inspection if the goal needs no second one. It
    watches only as far as the candidate's changes call for, or as an earlier trial met something.
    """
    earlier = [trial for _, trial in script.tried]
    # Until one trial has seen all of the script, each looks around. Later ones only go as far as any found something.
    explores = not any(trial.fits and trial.is_complete and not trial.report.course.is_brief for trial in earlier)
    has_shapes = explores or any(demand.varying_input(trial.report.steps) for trial in earlier)
    has_shapes |= any(trial.saw_too_few_shapes or demand.varies(trial.report.steps) for trial in earlier)
    last_step, last_epoch = _last_step_and_epoch(earlier)
    epoch_ends = TrialConfig.epoch_ends if explores or _needs_a_second_epoch_end(script, candidate) else 1
    task = script.evidence.task
    inspects = task.scales_schedule or task.keeps_global_batch  # Only these goals promise anything about the training.
    inspects |= not any(trial.report.inspection.is_complete for trial in earlier)
    skipped = (Phase.CLIMB,) if inspects else (Phase.CLIMB, Phase.INSPECTION)
    config = replace(
        memory_only(options),
        runs=tuple(phase for phase in Phase if phase not in skipped),
        is_patient=bool(earlier),
        reads_objective=True,
        reads_objective_first=bool(earlier) and _first_steps_were_alike(earlier[0]),
        repeated_samples=objective.samples_to_repeat(script, candidate),
        checks_independence=candidate.batch_size > script.batch.default,
        watched_steps=_WATCHED_STEPS if has_shapes else _steps_for_the_schedule(script, candidate),
        step_to_reach=last_step,
        awaits_largest_shape=has_shapes,
        largest_input=_largest_input(script, candidate),
        epoch_ends=max(epoch_ends, last_epoch),
        known_evaluations=tuple(
            sorted({name for trial in earlier for name in trial.report.evaluation.evaluated_datasets})
        ),
        final_thresholds=tuple(filter(None, (trial.final_threshold for trial in earlier))),
    )
    if any(trial.report.evaluation.evaluation_varies for trial in earlier):
        return replace(config, evaluation_batches=_VARYING_BATCHES)
    return config


def memory_only(options: Options) -> TrialConfig:
    """The configuration of a trial outside a search, which checks that a stored plan still fits and has its values.

    It has the phases 1, 4 and 6 of `discover`, which are those that can raise the memory, and does not read the loss
    on the first weights. The other kinds start from it.

    In any trial, a phase that waits for something that may never come ends after a fifth of `--trial-timeout`. The
    default goal then keeps the size, and says why.
    """
    return TrialConfig(
        patience=options.trial_timeout / 5,
        least_steps=options.trial_steps,
        watched_steps=_WATCHED_STEPS,
        awaits_largest_shape=True,
    )


def to_repeat(trial: Trial) -> TrialConfig:
    """The configuration with which a later launch repeats `trial`, with the phases of `memory_only`."""
    config = replace(trial.config, runs=TrialConfig.runs, reads_objective=False, stops_without_a_gain=False)
    if trial.report.course.is_brief:
        return replace(config, runs=tuple(phase for phase in config.runs if not phase.traits.is_only_for_a_change))
    return config


def _first_steps_were_alike(trial: Trial) -> bool:
    """Whether the trial found samples of one size, memory that did not rise, and the same loss in two steps."""
    report = trial.report
    steps = sum(step.phase is Phase.FIRST_STEPS for step in report.steps)
    has_equal_samples = bool(report.objective.repeated_samples) and not report.data.scan
    return has_equal_samples and len(report.objective.readings) == 2 and steps == TrialConfig.least_steps + 2


def _steps_for_the_schedule(script: Script, candidate: Candidate) -> int:
    """How many steps to watch, to see a warm-up again or a loss that diverges at a higher learning rate."""
    warm_ups = [curve for _, trial in script.tried for curve in trial.curves if curve.slope > 0]
    if script.step_growth(candidate) == 1:  # A warm-up that outlasted an earlier watch would outlast this one too.
        warm_ups = [curve for curve in warm_ups if not curve.is_rising and curve.steps_to_peak <= _WATCHED_STEPS]
    if candidate.lr_scale > 1 and script.evidence.task.balances:
        return _WATCHED_STEPS
    steps = min(_WATCHED_STEPS, math.ceil(_WATCHED_BATCHES * script.batch.default / candidate.batch_size))
    return steps if warm_ups or (candidate.lr_scale > 1 and steps >= _STEPS_FOR_A_TREND) else 0


def _needs_a_second_epoch_end(script: Script, candidate: Candidate) -> bool:
    """Whether the end of a second epoch, which may write another checkpoint, could show something new.

    Memory may rise once more after the second evaluation, and a new global batch changes what is counted in steps.
    """
    if not script.passed(script.batch.default):
        return True
    evaluates = any(trial.report.evaluation.evaluated or trial.report.data.has_other_data for _, trial in script.tried)
    return candidate.batch_size >= script.batch.default and (evaluates or script.step_growth(candidate) != 1)


def _last_step_and_epoch(earlier: Sequence[Trial]) -> tuple[int, int]:
    """The last step, and the last end of an epoch, at which any trial met something new or ran out of memory."""
    met = [pair for trial in earlier for pair in trial.steps_with_something_new]
    # The watch finds its own way to a later step, by the shapes or the period that led there.
    steps = [number for number, step in met if step.phase.traits.is_ordinary and number <= 2 * _WATCHED_STEPS]
    epochs = [step.epoch - 1 for _, step in met if step.phase is Phase.EPOCH_ENDS]
    for report in (trial.report for trial in earlier if trial.report.course.settled and trial.maybe_too_large):
        if report.course.was_cut:
            epochs.append(report.course.epochs)
        else:
            steps.append(len(report.steps) + 1)
    return max(steps, default=0), max(epochs, default=0)


def _largest_input(script: Script, candidate: Candidate) -> int:
    """The most input elements to expect at the candidate's batch size, or 0 if that is unknown.

    Steps are cheapest at a small size, so an earlier trial may have seen a larger shape than this one would.
    """
    if script.growths or (script.loader and script.loader.batches):
        return 0
    complete = ((size, trial) for size, trial in script.tried if trial.fits and not trial.report.course.is_brief)
    seen = (
        (size, demand.varying_input(trial.report.steps)) for size, trial in complete if not trial.saw_too_few_shapes
    )
    return max((inputs * candidate.batch_size // size for size, inputs in seen), default=0)
