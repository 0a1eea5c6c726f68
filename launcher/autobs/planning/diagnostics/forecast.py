"""Forecasts the run's time, and a node's host memory and CPUs. The forecast is only reported, and changes no plan."""

import math
import statistics
from collections.abc import Iterator

from autobs.core import names
from autobs.core.observations import Usage
from autobs.core.phases import Phase
from autobs.core.units import MIB, format_seconds
from autobs.planning.candidate import Candidate
from autobs.planning.plan import Forecast
from autobs.planning.script import speeds, untested_work
from autobs.planning.script.facts import Script
from autobs.planning.search.steps import Done
from autobs.planning.trials.trial import Trial

_LEAST_SPREAD = 1.22  # A machine's speed wanders by about this factor, which a few steps cannot show.
# The host memory of torchrun's own process, for a CPU or a GPU build of torch.
_AGENT_BYTES = {"CPU": 200 * MIB, "GPU": 500 * MIB}
_MEMORY_NOISE = 1.08  # The host memory forecast is raised by this factor, since the measurement is noisy.
_PERIODS = (Usage.INTERVAL, Usage.FIXED_PERIOD)


def of(done: Done) -> Forecast | None:
    script, trial = done.space.script, done.trial
    if not (trial and trial.report.memory):
        return None
    task = script.evidence.task
    report = trial.report
    seconds = _run_seconds(script, done.candidate, trial)
    ranks = math.ceil(script.evidence.world_size / task.nodes)
    agent = 0
    if task.world_size or ranks > 1:
        agent = _AGENT_BYTES["CPU" if trial.report.memory.device == "CPU" else "GPU"]
    host_bytes = ranks * report.process.mean_rank_bytes + report.process.library_bytes + agent
    return Forecast(
        seconds=(round(seconds / _spread(trial), 1), round(seconds * _spread(trial), 1)) if seconds else None,
        host_memory_bytes=int(host_bytes * _MEMORY_NOISE),
        cpus=max(math.ceil(ranks * report.process.busy_cpus - 0.2), ranks),
    )


def in_words(done: Done, speedup: float | None) -> str:
    """The run's time beside that of the script as written. If its length is unknown, an epoch or 1,000 steps."""
    script = done.space.script
    trial = done.trial
    first = done.as_written or done.space.script.evidence.trials[0]
    if not (trial and trial.timed_steps):
        return ""
    draws_batches = any(step.drawn for step in trial.report.steps[2:]) or not trial.report.steps[0].drawn
    per_epoch = script.steps_per_epoch(done.candidate) if draws_batches else None  # It may train on one batch alone.
    whole = _run_seconds(script, done.candidate, trial)

    def part(candidate: Candidate, measured: Trial) -> float:
        """The seconds of an epoch, or of the samples in 1,000 steps of the plan."""
        growth = script.step_growth(done.candidate) / script.step_growth(candidate)
        steps = (per_epoch and script.steps_per_epoch(candidate)) or 1000 * growth
        return _training_seconds(script, measured, steps, 1 if per_epoch else 0)

    planned = whole or part(done.candidate, trial)
    words = f"about {format_seconds(planned)}"
    has_changed = bool(done.as_written) if done.switches else done.candidate.batch_size != script.batch.default
    # The first trial may have run on one node, whose time says nothing of all.
    if first.fits and first.timed_steps and has_changed and first.ranks == trial.ranks:
        own = (whole and _run_seconds(script, script.as_written, first)) or part(script.as_written, first)
        # Each trial times an evaluation only once, and a smaller batch does not make that faster.
        if whole and (period := _period(first)):
            repeats = (script.total_steps(script.as_written) or 0) // period
            own += repeats * max(_periodic_seconds(trial) - _periodic_seconds(first), 0)
        # Two trials may have met a differently busy machine. The speed-up was timed side by side, and counts for more.
        agrees = speedup is None or (own > planned) == (speedup > 1)
        if agrees and format_seconds(own) != format_seconds(planned):
            words += f" instead of {format_seconds(own)}"
    if not whole:
        words += " for an epoch" if per_epoch else " for 1,000 steps"
    if missing := list(_left_out(script, trial)):
        words += f", not counting {' and '.join(missing)}"
    return words


def _run_seconds(script: Script, candidate: Candidate, trial: Trial) -> float | None:
    """The seconds of the whole run at the speed of `trial`, or None if they cannot be known."""
    steps, per_epoch = script.total_steps(candidate), script.steps_per_epoch(candidate)
    if not (steps and trial.timed_steps) or trial.report.checkpoint.resumed:
        return None
    epochs, final = steps / per_epoch if per_epoch else 0, trial.report.course.final_seconds
    if final and epochs:  # The end of the last epoch is a part of it.
        epochs = math.ceil(epochs) - 1
    return trial.start_seconds + _training_seconds(script, trial, steps, epochs) + final


def _training_seconds(script: Script, trial: Trial, steps: float, epochs: float) -> float:
    """The seconds of `steps`, with the evaluations and checkpoints between them at the periods that the trial saw."""
    report, ordinary = trial.report, trial.step_seconds or 0
    recorded = [step for step in report.steps[1:] if step.phase is not Phase.CLIMB]
    seconds = steps * (speeds.step_seconds(script, trial) or 0) + sum(step.compiling for step in report.steps[1:])
    # The first steps allocate, and tune kernels.
    seconds += sum(max(step.seconds - ordinary, 0) for step in recorded[:2])
    # Intervals of epochs were due at one of these ends. Each other one has only the work of every epoch.
    ends = [max(step.seconds - ordinary, 0) for step in recorded if step.opens_epoch] or [0]
    periods = [
        use.counter_samples[-1].number for use in report.uses if use.usage in _PERIODS and use.follows_the_epochs
    ]
    rare = (max(ends) - min(ends)) / min(periods) if periods else 0
    seconds += math.floor(epochs) * ((min(ends) if periods else statistics.median_low(ends)) + rare)
    if period := _period(trial):
        seconds += steps // period * _periodic_seconds(trial)
    return seconds


def _periodic_seconds(trial: Trial) -> float:
    """The seconds that an evaluation and a checkpoint add to the step that has them."""
    steps = [step for step in trial.report.steps[1:] if step.phase is not Phase.CLIMB and not step.opens_epoch]
    with_work = (step for step in steps if step.has_evaluated or step.has_intervals_due)
    return max((step.seconds - (trial.step_seconds or 0) for step in with_work), default=0)


def _period(trial: Trial) -> float | None:
    """The steps between two evaluations, or else two checkpoints. A trial runs both in one step."""
    counts = [count for count in trial.step_counts if count.use.usage in _PERIODS and count.steps > 1.5]
    counts = [count for count in counts if not names.suggest(names.LOGGING, count.use.names)]
    evaluations = [count for count in counts if names.suggest(names.EVALUATION, count.use.names)]
    return min((count.steps for count in evaluations), default=max((count.steps for count in counts), default=None))


def _spread(trial: Trial) -> float:
    """The factor by which the forecast may be off in either direction."""
    seconds = [step.seconds for step in trial.timed_steps]
    error = statistics.pstdev(seconds) / math.sqrt(len(seconds)) / max(statistics.fmean(seconds), 1e-9)
    return max(_LEAST_SPREAD, 1 + error)


def _left_out(script: Script, trial: Trial) -> Iterator[str]:
    """The parts of the run whose time the forecast could not include."""
    report = trial.report
    has_no_period = any(step.has_evaluated and not step.opens_epoch for step in report.steps[1:]) and not _period(trial)
    if (
        (not report.ran_whole and any(untested_work.fixed_periods(script, trial)))
        or has_no_period
        or report.course.was_abandoned
        or (report.data.has_other_data and not report.evaluation.evaluated)
    ):
        yield "the evaluation"
    if trial.ranks < script.evidence.world_size:
        yield "the links between nodes"
