"""What one launch leaves for later ones: the --plan file, and the plans for a requeue or a resume."""

import contextlib
import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import platformdirs

from autobs.core import variables
from autobs.core.errors import LaunchError, UsageError
from autobs.core.search import Guess
from autobs.launch.job import Job
from autobs.launch.plans import cache, keys, plan_file, sources
from autobs.launch.plans.reuse import Stored
from autobs.launch.system.files import check_writable, write_text
from autobs.planning.diagnostics.progress import Progress
from autobs.planning.plan import Decision, Plan
from autobs.planning.recheck import new_defaults
from autobs.planning.script.evidence import Evidence
from autobs.planning.trial import Trial

_PIN = (
    "pin the size that the checkpoint was trained with, and name that run's goal:  "
    f"{variables.BATCH_SIZE}=N autobs-launch --goal balanced ..."
)


def find(job: Job, progress: Progress) -> Stored | None:
    """The plan in the --plan file, or that of this job before it was requeued."""
    if (named := job.options.plan) and os.path.lexists(named):
        hint = "delete it to search again, or name another file"
        plan = plan_file.read_for(job, Path(named), hint)
        for doubt in plan_file.doubts(plan, job):
            progress.warning(f"{doubt}; delete {named} to search again")
        return Stored(plan, Path(named), f"using the plan in {named}", hint)
    if named:
        check_writable(Path(named), "--plan")
    if job.cluster.restarts and (path := _requeue_path(job)):
        if os.path.exists(path):
            reason, hint = "the job was requeued, so it keeps its plan", "submit a new job"
            return Stored(plan_file.read_for(job, path, hint), path, reason, hint, continues_a_run=True)
        progress.warning("the job was restarted but its plan was not found, so the size may change; see --plan")
    return None


def find_resumed(job: Job, trials: Sequence[Trial], progress: Progress) -> Stored | None:
    """The plan last launched for this command, if the latest of `trials` shows that the script continues that run."""
    report, path = trials[-1].report, _last_launch_path(job)
    if report.resumed:
        if not os.path.exists(path):
            raise LaunchError(
                "the script resumes from a checkpoint, whose learning rate and schedule belong to an earlier batch "
                "size, and no plan was launched for this command",
                f"{_PIN}\nor give that run's --plan FILE",
            )
        reason = "the script resumes from a checkpoint, so it keeps the last plan launched for this command"
        return Stored(
            plan_file.read_for(job, path, _PIN), path, reason, _PIN, continues_a_run=True, loads_a_checkpoint=True
        )

    if not (newer := [file for file in report.weight_files if sources.is_newer(file, path)]):
        return None
    loads = f"the script loads its weights from {os.path.relpath(newer[0])}, written since this command's last launch"
    plan, anew = plan_file.read(path), f"if this is a new run, search anew after:  rm {shlex.quote(str(path))}"
    if sources.changes(plan, path, job) and (defaults := new_defaults(plan, Evidence(job.task(None), tuple(trials)))):
        progress.warning(
            f"{loads}, but {defaults[0]}, so this counts as a new run; "
            f"to continue the old one, set {variables.BATCH_SIZE}={plan.batch_size}"
            + " and pass --goal balanced"
            * (plan.scales_schedule and job.goal.balances)
        )
        return None
    hint = f"{_PIN}\n{anew}"
    plan_file.check_applies(plan, job, f"{loads}, whose plan", hint)
    reason = f"{loads}, so it keeps that launch's size; {anew}"
    return Stored(plan, path, reason, hint, continues_a_run=True, loads_a_checkpoint=True)


def lock(job: Job, decision: Decision, port: int | None) -> Decision:
    """Write the --plan file. Of several jobs that search at once, the first to write it decides for all."""
    if not job.options.plan:
        return decision
    path = Path(job.options.plan)
    try:
        if not os.path.lexists(path):
            write_text(path, plan_file.dump(job.plan_for(decision, port)), replace=False)
    except FileExistsError:
        pass
    except OSError as error:
        raise LaunchError(f"the plan {path} could not be written: {error.strerror}", "name another file") from None
    return plan_file.read_for(job, path, "name another file").decision if path.is_file() else decision


def save_launch(job: Job, plan: Plan, progress: Progress) -> None:
    requeue_path, text = _requeue_path(job), plan_file.dump(plan)
    _save_last_launch(_last_launch_path(job), plan)
    if requeue_path and not _save(requeue_path, text) and not job.options.plan:
        progress.warning("the plan could not be saved for a requeue; add --plan FILE")


def _save_last_launch(path: Path, plan: Plan) -> None:
    """The file keeps its time while the size stays, so that a run that died before its next checkpoint resumes too."""
    began = None
    with contextlib.suppress(UsageError, OSError):
        if plan.lowered_from or plan_file.read(path).batch_size == plan.batch_size:
            began = path.stat().st_mtime_ns
    if _save(path, plan_file.dump(plan)) and began:
        os.utime(path, ns=(began, began))


def save_retry(job: Job, plan: Plan, died_at: int, progress: Progress) -> None:
    """Make every later start of this job use the smaller plan."""
    save_launch(job, plan, progress)
    cache.save_death(job, Guess(plan.batch_size, died_at=died_at))
    if job.options.plan:
        try:
            write_text(Path(job.options.plan), plan_file.dump(plan))
        except OSError as error:
            progress.warning(f"the plan {job.options.plan} could not be updated: {error.strerror}")


def _requeue_path(job: Job) -> Path | None:
    folder = platformdirs.user_state_path("autobs") / "jobs"
    return keys.path(folder, job, job.cluster.job_key, keys.search_options(job)) if job.cluster.job_key else None


def _last_launch_path(job: Job) -> Path:
    return keys.path(platformdirs.user_state_path("autobs") / "commands", job)


def _save(path: Path, text: str) -> bool:
    try:
        write_text(path, text)
    except OSError:  # The home may be read-only.
        return False
    return True
