"""Follows one trial's ranks until there is a verdict."""

import contextlib
import json
import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from autobs.core.oom import Cause, classify_text
from autobs.core.protocol import (
    REPORTS_FILE,
    STACK_SIGNAL,
    Failure,
    Report,
    Request,
    Stage,
    output_file,
    stack_file,
)
from autobs.core.records import load
from autobs.core.trial import Trial, Verdict, is_echo, merge, verdict_for
from autobs.core.units import GIB, count
from autobs.launch.trials import scratch, writes
from autobs.launch.trials.guard import Guard, Room
from autobs.launch.trials.keeper import Keeper
from autobs.launch.trials.logs import Logs, tail

ECHO_SECONDS = 2.0  # How long to wait for the cause, when only its echoes have come.
POLL_SECONDS = 0.02
_EVALUATION_SECONDS = 30
_CHECKPOINT_BYTES = GIB


class RunningTrial:
    def __init__(
        self,
        keeper: Keeper,
        request: Request,
        blank: Trial,
        room: Room,
        timeout: float,
        logs: Logs,
        pulse: Callable[[], None],
    ) -> None:
        self._keeper, self._folder, self._trial = keeper, Path(request.folder), blank
        self._room, self._timeout, self._logs, self._pulse = room, timeout, logs, pulse
        self._reports = [Report() for _ in request.ranks]
        self._fields: list[dict[str, Any]] = [{} for _ in request.ranks]
        self._offset = self._scratch_bytes = 0
        self._ended: list[int] = []  # The ranks that failed, in order.
        self._started = self._progressed = self._surveyed = time.monotonic()
        self._give_up_evaluation = self._give_up_cause = float("inf")
        self._early_note: tuple[str, ...] | None = None
        self._ranks: list[int] = keeper.ask("run", request=request)
        self._guard = Guard(keeper.process.pid, room)

    @property
    def imports(self) -> tuple[str, ...]:
        return max((report.imports for report in self._reports), key=len)

    @property
    def found_stale_import(self) -> bool:
        return any(report.stale_import for report in self._reports)

    @property
    def is_stalled(self) -> bool:
        return time.monotonic() - self._progressed > self._timeout

    def wait(self) -> Trial:
        while not (trial := self.poll()):
            if self.is_stalled:
                return self.timed_out()
            time.sleep(POLL_SECONDS)
        return trial

    def poll(self) -> Trial | None:
        self._pulse()
        if self._keeper.process.poll() is not None:
            raise self._keeper.lost()
        self._read()
        now, reports = time.monotonic(), self._reports
        if self.found_stale_import:
            return replace(self._trial, report=Report(stale_import=True))
        if causes := [rank for rank in self._ended if not is_echo(self._failure(rank))]:
            return self._failed(causes[0], self._failure(causes[0]))
        if all(
            report.done or report.exit_status == 0 or rank in self._ended for rank, report in enumerate(reports)
        ) and (not self._ended or any(report.exit_status == 0 for report in reports)):
            return self._finished()
        if self._ended:
            self._give_up_cause = min(self._give_up_cause, now + ECHO_SECONDS)
            if now > self._give_up_cause:
                return self._failed(self._ended[0], self._failure(self._ended[0]))
        if failure := self._guard.memory_failure():
            return self._failed(0, failure)
        if any(report.settled for report in reports):
            self._give_up_evaluation = min(self._give_up_evaluation, now + _EVALUATION_SECONDS + now - self._started)
            if now > self._give_up_evaluation:
                return self._finished()
        if now - self._surveyed > min(0.5, self._timeout / 3):
            return self._survey()
        return None

    def _read(self) -> None:
        with contextlib.suppress(FileNotFoundError), (self._folder / REPORTS_FILE).open("rb") as file:
            file.seek(self._offset)
            changed = set()
            for line in file.read().split(b"\n")[:-1]:
                self._offset, self._progressed = self._offset + len(line) + 1, time.monotonic()
                changes = json.loads(line)
                rank = changes.pop("rank")
                if changes and rank not in self._ended:
                    self._fields[rank] |= changes
                    changed.add(rank)
                    if changes.get("failure") or changes.get("exit_status"):
                        self._ended.append(rank)
            for rank in changed:
                self._reports[rank] = load(Report, self._fields[rank])
        if self._early_note is None and any(report.stage is Stage.TRAINING for report in self._reports):
            self._early_note = writes.early_note(str(self._folder), scratch.sizes_under(str(self._folder)))

    def _survey(self) -> Trial | None:
        """The checks that cost too much for every poll."""
        self._surveyed, sizes = time.monotonic(), scratch.sizes_under(str(self._folder))
        earlier, self._scratch_bytes = self._scratch_bytes, sum(sizes.values())
        is_settled = all(report.settled for report in self._reports)
        if is_settled and self._scratch_bytes > min(self._room.scratch_bytes, _CHECKPOINT_BYTES):
            return self._finished()
        if self._scratch_bytes > self._room.scratch_bytes:
            return self._failed(0, writes.overflow(str(self._folder), sizes))
        is_starting = any(not report.steps and report.stage is not Stage.TRAINING for report in self._reports)
        if (self._guard.was_busy() or self._scratch_bytes != earlier) and is_starting:
            self._progressed = time.monotonic()
        return None

    def _output(self, rank: int) -> str:
        return "\n".join(tail(self._folder / output_file(rank), 8000).splitlines()[-30:])

    def _failure(self, rank: int) -> Failure:
        report = self._reports[rank]
        if report.failure:
            return report.failure
        status, lines = report.exit_status or 0, self._output(rank).strip().splitlines()
        summary = f"killed by {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
        cause = classify_text("\n".join([*lines[-5:], summary]))
        return Failure(cause, f"{summary}: {lines[-1][:400]}" if lines and status > 0 else summary)

    def _finished(self, *notes: str) -> Trial:
        lead = max(self._reports, key=lambda report: report.steps > 0)
        if not lead.steps:
            return self._unsuccessful(Verdict.NO_STEP, 0, Failure(Cause.OTHER, "it took no optimizer step"))
        reports = [replace(report, failure=None) for report in self._reports]
        return self._result(Verdict.FITS, merge(reports, replace(lead, failure=None)), notes)

    def _failed(self, rank: int, failure: Failure) -> Trial:
        if failure.cause is Cause.OTHER and not failure.hint:
            failure = replace(failure, hint=writes.refusal_hint(str(self._folder), self._output(rank)))
        is_certain = re.match(r"(Import|ModuleNotFound|Syntax|Attribute)Error(?!: 'NoneType')", failure.summary)
        if failure.cause is Cause.OTHER and not is_certain and any(report.was_cut for report in self._reports):
            place = "".join(f" ({frame})" for frame in re.findall(r'File ".*", line \d+', failure.traceback)[-1:])
            why = f"; {failure.hint}" if failure.hint else ", perhaps only because a trial ended its epoch early"
            return self._finished(f"the script failed after its steps with {failure.summary}{place}{why}")
        return self._unsuccessful(verdict_for(failure.cause), rank, failure)

    def timed_out(self) -> Trial:
        if all(report.settled for report in self._reports):
            return self._finished("the script hung, perhaps only because a trial ended its epoch early")
        for process in self._ranks:
            with contextlib.suppress(OSError):
                os.kill(process, STACK_SIGNAL)
        time.sleep(0.3)
        stacks: dict[str, list[int]] = {}
        for rank in range(len(self._ranks)):
            lines = tail(self._folder / stack_file(rank)).splitlines()[1:]
            frames = [line for line in reversed(lines) if not re.search(r'autobs/probe/|"<frozen runpy>"', line)]
            stacks.setdefault("\n".join(frames), []).append(rank)
        where = "\n".join(
            f"Rank {', '.join(map(str, ranks))} stood at:\n{stack}" for stack, ranks in stacks.items() if stack
        )
        rank = min(range(len(self._ranks)), key=lambda each: self._reports[each].steps)
        report = self._reports[rank]
        summary = f"made no progress for {self._timeout:g} s while {report.stage}, after {count(report.steps, 'step')}"
        return self._unsuccessful(Verdict.TIMEOUT, rank, Failure(Cause.AMBIGUOUS, summary, where))

    def _unsuccessful(self, verdict: Verdict, rank: int, failure: Failure) -> Trial:
        outputs = (f"--- rank {each} ---\n{tail(self._folder / output_file(each))}" for each in range(len(self._ranks)))
        trial = self._result(verdict, merge(self._reports, replace(self._reports[rank], failure=failure)), ())
        return replace(trial, output=self._output(rank), log=self._logs.add("\n".join(outputs)))

    def _result(self, verdict: Verdict, report: Report, notes: tuple[str, ...]) -> Trial:
        notes = (*self._trial.notes, *(self._early_note or ()), *notes)
        return replace(
            self._trial, verdict=verdict, report=report, seconds=time.monotonic() - self._started, notes=notes
        )
