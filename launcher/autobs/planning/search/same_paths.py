"""Proves that the script uses the same paths with an edited copy of its config, or else keeps the config as it is."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace

from autobs.core.errors import LaunchError
from autobs.core.protocol import COPY_TAG
from autobs.core.units import format_number
from autobs.planning.candidate import Candidate
from autobs.planning.script.facts import Script
from autobs.planning.search import proof
from autobs.planning.search.space import Space
from autobs.planning.search.steps import Done, Limit, Try
from autobs.planning.trial import Trial, Verdict


def checked(done: Done, may_keep: bool) -> Try | Done:
    """`done` if its run would use the user's own paths. `may_keep` says that the goal allows the script's own size."""
    script, options = done.space.script, done.space.task.options
    # A retry changes settings that the plan still leaves as they are.
    if not any(edit.setting.file and (edit.is_a_change or options.retry_on_oom) for edit in done.candidate.edits):
        return done
    reason = next(filter(None, map(_sign_in, script.evidence.trials)), "")
    if not reason and (moved := _moved(script)):
        if len(_with_the_original(script)) < 2:
            return Try(done.space.candidate(script.batch.default), "a path differed, which may be so at every start")
        reason = f"the script would use another path in place of {moved}"
    return _kept(done.space, reason, done.candidate, may_keep) if reason else done


def explains_a_failure(trials: Sequence[Trial]) -> str:
    """A script may fail with a copy, as when it looks for a second file of the same name."""
    failed = (each for each in trials if each.verdict in (Verdict.ERROR, Verdict.NO_STEP) and not each.is_rejected)
    return next(filter(None, map(_sign_in, failed)), "")


def after_a_failure(space: Space, may_keep: bool) -> Try | Done | None:
    reason = explains_a_failure(space.script.evidence.trials)
    return _kept(space, reason, None, may_keep) if reason else None


def check_stored(trial: Trial, lines: Iterable[str]) -> None:
    """A stored plan's numbers must stay, so only the user can give them to such a script."""
    if reason := _sign_in(trial):
        raise LaunchError(_problem(reason), "\n".join(("write the plan's numbers into it yourself:", *lines)))


def _sign_in(trial: Trial) -> str:
    if trial.report.closed_configs:
        return f"the folder of {trial.report.closed_configs[0]} cannot be written to"
    if trial.report.strays and _has_a_copy(trial):
        example = re.sub(rf"{re.escape(COPY_TAG)}[0-9a-f]+", "", trial.report.strays[0])
        return f"the script takes a name from the config's own ({example})"
    return ""


def _with_the_original(script: Script) -> list[Trial]:
    return [trial for trial in script.evidence.trials if not _has_a_copy(trial) and trial.report.steps]


def _has_a_copy(trial: Trial) -> bool:
    return bool(trial.candidate and any(edit.setting.file and edit.is_a_change for edit in trial.candidate.edits))


def _moved(script: Script) -> str:
    """A path that each trial with the original used, and in whose place the last one with a copy used another."""
    own = [_paths(trial) for trial in _with_the_original(script)]
    copied = [_paths(trial) for trial in script.evidence.trials if _has_a_copy(trial) and trial.report.steps]
    if not (own and copied):
        return ""
    new = {_shape(path) for path in copied[-1] if not any(path in each for each in own)}
    gone = [path for path in own[0] if all(path in each for each in own) and path not in copied[-1]]
    return next((own[0][path] for path in gone if _shape(path) in new), "")


def _paths(trial: Trial) -> dict[str, str]:
    """Each under a key without its numbers, since a name may hold the batch size, the step or the time."""
    configs = {os.path.basename(edit.setting.file) for edit in trial.candidate.edits} if trial.candidate else set()
    paths = (path for path in (*trial.report.files_written, *trial.report.files_read) if COPY_TAG not in path)
    return {re.sub(r"\d+(\.\d+)?(e-?\d+)?", "0", path): path for path in paths if os.path.basename(path) not in configs}


def _shape(path: str) -> tuple[int, str]:
    return path.count("/"), os.path.splitext(path)[1]


def _kept(space: Space, reason: str, wanted: Candidate | None, may_keep: bool) -> Try | Done:
    """The script as it is written, with the lines that would give it the `wanted` numbers."""
    script, default = space.script, space.script.batch.default
    changes = [edit for edit in (wanted.edits if wanted else ()) if edit.is_a_change]
    arguments = (f"{edit.setting.name}={format_number(edit.typed_value)}" for edit in changes if not edit.setting.file)
    lines = [*space.task.lines_to_edit(changes), *(f"in the command:  {each}" for each in arguments)]
    advice = f"for batch size {wanted.batch_size}, make these edits yourself:" if wanted and lines else ""
    own = replace(space.candidate(default), edits=())
    fits = all(trial.fits for size, trial in script.tried if size == default)
    if not (may_keep and fits and default in replace(space, only=None).sizes):
        hint = "\n".join((advice, *lines)) if advice else "give the script an argument for its batch size"
        raise LaunchError(_problem(reason), hint)
    if not proof.trial_of(script, own):
        return Try(own, "no trial has run to its end with the config as it is")
    note = f"{_problem(reason)}, so it stays as it is"
    return Done(
        space, own, Limit("the config file"), notes=("\n".join((f"{note}; {advice}", *lines)) if advice else note,)
    )


def _problem(reason: str) -> str:
    return f"the run cannot get an edited copy of its config, because {reason}"
