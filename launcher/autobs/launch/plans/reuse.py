"""Using a stored plan again. If the script has changed since, trials check that the plan still holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from autobs.core import variables
from autobs.core.errors import LaunchError, UsageError
from autobs.launch.configs import copies
from autobs.launch.job import Job
from autobs.launch.plans import sources
from autobs.planning import recheck, retry
from autobs.planning.diagnostics.progress import Progress
from autobs.planning.plan import Decision, Plan
from autobs.planning.script.evidence import Evidence
from autobs.planning.search import same_paths
from autobs.planning.search.steps import AS_WRITTEN, Try
from autobs.planning.trial import Trial, Verdict

_RESUMED_MARGIN_SHARE = 0.2  # The size has run before, so a little more memory must not stop the job.


@dataclass(frozen=True)
class Stored:
    """A plan that this job should use, and why."""

    plan: Plan
    path: Path
    reason: str  # A note for the user.
    hint: str  # What to do if it cannot be used.
    continues_a_run: bool = False  # Then the run needs the plan's numbers even if the script now has others.
    loads_a_checkpoint: bool = False  # A trial has shown that, and the size has yet to be tried with it.


def decision_of(stored: Stored, job: Job, run: Callable[[Try], Trial], progress: Progress) -> Decision:
    decision, changes = stored.plan.decision, sources.changes(stored.plan, stored.path, job)
    if changes or stored.plan.script_and_args[1:] != job.script_args(decision.candidate):  # As with other --epochs.
        decision = replace(
            decision, total_steps=None, default_total_steps=None, total_samples=None, default_total_samples=None
        )
    if not changes:
        progress.note(stored.reason if stored.continues_a_run else f"{stored.reason}, with no trial")
        return _fitted(decision, job, run, progress) if stored.loads_a_checkpoint else decision
    since = f"{_some_of(changes)} changed since the plan {stored.path} was made"
    progress.note(f"{stored.reason}, and trials check it, because {_some_of(changes)} changed since")
    as_written = run(AS_WRITTEN)
    if job.is_command and as_written.report.steps and as_written.ranks != decision.world_size:
        raise UsageError(f"{since}: it has a world size of {decision.world_size}, not {as_written.ranks}", stored.hint)
    if defaults := recheck.new_defaults(decision, Evidence(job.task(None), (as_written,))):
        if not stored.continues_a_run:
            raise UsageError(f"{since}: {'; '.join(defaults)}", stored.hint)
        progress.warning(f"{'; '.join(defaults)}, but the run goes on with the settings that it began with")

    share = _RESUMED_MARGIN_SHARE if stored.continues_a_run else 1
    trial = run(Try(decision.candidate, "the stored plan must still set what it states", share))
    same_paths.check_stored(trial, copies.lines_to_edit(job.args, decision.edits))
    if trial.maybe_too_large and stored.loads_a_checkpoint:
        return _fitted(decision, job, run, progress, trial)
    if trial.maybe_too_large and not stored.continues_a_run and decision.peak_bytes:
        raise UsageError(f"{since}, and batch size {decision.batch_size} no longer fits", stored.hint)
    if not trial.fits:
        progress.warning(f"{since}, and the plan did not pass a new trial: {trial.failure.summary}")
    for name, (stated, used) in recheck.mismatches(decision, as_written, trial).items():
        if name != "learning rate" or not stored.continues_a_run:
            raise UsageError(
                f"{since}: it states a {name} of {stated:.10g}, but the script uses {used:.10g}", stored.hint
            )
        decision = replace(decision, lr=used, overrides_lr=True, exports_lr=False, lr_rule="as the script now sets it")
    return decision


def _fitted(
    kept: Decision, job: Job, run: Callable[[Try], Trial], progress: Progress, trial: Trial | None = None
) -> Decision:
    """`kept` if it still fits beside the loaded checkpoint, or else a smaller size with the same global batch."""
    trial = trial or run(Try(kept.candidate, "a loaded checkpoint may take more memory", _RESUMED_MARGIN_SHARE))
    if trial.verdict is Verdict.ERROR:
        progress.warning(f"the kept plan did not pass a new trial: {trial.failure.summary}")
    if not trial.maybe_too_large:
        return kept
    problem = f"the run began with batch size {kept.batch_size}, which no longer fits now that the script resumes"
    decision: Decision | None = kept
    while decision and (decision := retry.halved(decision, replace(job.options, goal="same-global"))):
        smaller = run(Try(decision.candidate, "accumulation makes up for a smaller size"))
        if smaller.late_failure and smaller.report.short_batch_of:
            continue
        if smaller.fits and (smaller.report.grad_accum == decision.grad_accum or not smaller.report.accum_is_sure):
            progress.warning(
                f"{problem}, so it goes on with {decision.batch_size} and an accumulation of {decision.grad_accum}; "
                "the global batch stays, but check any limit that counts batches and not optimizer steps"
            )
            return replace(decision, limited_by="memory, with the checkpoint loaded")
        if not smaller.maybe_too_large:
            break
    raise LaunchError(
        f"{problem}, and no smaller size could keep its global batch",
        "load the checkpoint with map_location='cpu', and delete it once its state is restored\n"
        f"or go on with another global batch:  {variables.BATCH_SIZE}=N autobs-launch ...",
        output=trial.failure.summary,
    )


def _some_of(changes: Sequence[str]) -> str:
    return ", ".join(changes[:3]) + (f" and {len(changes) - 3} more files" if len(changes) > 3 else "")
