"""The plan: what a dry run prints, a plan file holds, the nodes agree on, and a launch runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from autobs.core import advice
from autobs.core.arguments import typed_settings
from autobs.core.choice import Choice, Edit
from autobs.core.options import Goal
from autobs.core.script import names
from autobs.core.script.model import Script
from autobs.core.script.rates import Case
from autobs.core.search import Result
from autobs.core.speed import throughput
from autobs.core.trial import Trial, Verdict

FORMAT_VERSION = 1

_OUTCOMES = {Verdict.FITS: "fits", Verdict.TOO_LARGE: "oom", Verdict.TIMEOUT: "timeout"}


@dataclass(frozen=True)
class TrialRow:
    batch_size: int
    outcome: str
    peak_bytes: int
    seconds: float
    budget_bytes: int = 0
    samples_per_second: float | None = None  # Over the ranks of the trial.
    ranks: int = 1
    detail: str = ""


@dataclass(frozen=True)
class Plan:
    version: int
    batch_size: int
    default_batch_size: int
    lr: float | None
    default_lr: float | None
    grad_accum: int
    world_size: int
    lr_scale: float
    edits: tuple[Edit, ...]
    typed: dict[str, float]  # The sizes and rates on the command line that it was made for.
    command: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    trials: tuple[TrialRow, ...] = ()
    lr_rule: str = ""
    default_grad_accum: int = 1
    derives_accum: bool = False
    reads_accum: bool = False
    scales_own_lr: bool = False
    steps_per_epoch: int | None = None
    dataset_size: int | None = None
    device: str = ""
    peak_bytes: int | None = None
    limit_bytes: int | None = None
    limited_by: str = ""

    def __post_init__(self) -> None:
        for key in ("batch_size", "default_batch_size", "grad_accum", "world_size", "lr_scale"):
            if not 0 < getattr(self, key) <= 2**31:
                raise ValueError(f"{key} cannot be {getattr(self, key)}")

    @property
    def choice(self) -> Choice:
        lr = self.default_lr and self.default_lr * self.lr_scale
        return Choice(self.batch_size, self.grad_accum, self.lr_scale, lr, self.edits)

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.grad_accum * self.world_size


def make_plan(script: Script, size: int, trials: Sequence[Trial], pinned: bool = False) -> Plan:
    """`trials` is every run of the script, also those that the search has set aside."""
    choice, passed = script.choice(size), script.passed(size)
    memory = passed.report.memory if passed else None
    return Plan(
        version=FORMAT_VERSION,
        batch_size=size,
        default_batch_size=script.default,
        lr=_rate_in_use(script, choice),
        default_lr=script.rate.default,
        grad_accum=choice.grad_accum or 1,
        world_size=script.evidence.world_size,
        lr_scale=choice.lr_scale,
        edits=choice.edits,
        typed=typed_values(script.evidence.args, choice.edits),
        env=choice.variables,
        warnings=advice.warnings(script, choice),
        notes=advice.notes(script, choice),
        trials=tuple(trial_row(trial, script) for trial in trials),
        lr_rule=advice.rate_note(script, choice),
        default_grad_accum=script.accumulation.steps or 1,
        derives_accum=script.accumulation.fixed_total is not None,
        reads_accum=script.accumulation.reads_variable,
        scales_own_lr=script.rate.case is Case.BY_SCRIPT,
        steps_per_epoch=advice.steps_per_epoch(script, choice),
        dataset_size=script.dataset_size,
        device=memory.device if memory else "",
        peak_bytes=memory.peak_bytes if memory else None,
        limit_bytes=memory.limit_bytes if memory else None,
        limited_by="the pinned size" if pinned else _limited_by(script, size),
    )


def typed_values(args: Sequence[str], edits: Sequence[Edit]) -> dict[str, float]:
    edited = {name for edit in edits for name in edit.setting.names}
    telling = f"{names.BATCH}|{names.RATE}|{names.ACCUMULATION}"
    return {s.name: float(s.value or 0) for s in typed_settings(args) if s.name in edited or s.is_like(telling)}


def trial_row(trial: Trial, script: Script | None) -> TrialRow:
    report, size = trial.report, trial.choice.batch_size if trial.choice else 0
    size = (script and script.batch.size_in(trial)) or size or (report.loader.batch_size if report.loader else 0)
    outcome, detail = _OUTCOMES.get(trial.verdict, "error"), trial.failure.summary
    if script and trial.verdict is Verdict.AMBIGUOUS and any(r.fits and r.size < size for r in script.results):
        outcome = "oom"
    if script and trial.fits and (script.batch.size_in(trial) is None or script.is_refused(size, trial)):
        outcome, detail = "error", "the script did not train with this size and its global batch"
    speed = None
    if report.step_seconds and size:
        step_samples = size * (report.grad_accum or 1) * trial.ranks
        speed = round(throughput(Result(step_samples, True, step_seconds=report.step_seconds)), 2)
    peak, budget = (report.memory.peak_bytes, report.memory.budget_bytes) if report.memory else (0, 0)
    return TrialRow(size, outcome, peak, round(trial.seconds, 3), budget, speed, trial.ranks, detail)


def _rate_in_use(script: Script, choice: Choice) -> float | None:
    if script.rate.case is Case.STUCK:
        return script.rate.default
    if script.rate.case is not Case.BY_SCRIPT:
        return choice.lr
    trial = script.passed(choice.batch_size)
    if not (trial and trial.report.rates):
        return None
    scaled_too = trial.choice and any(edit.role == "lr" for edit in trial.choice.edits)
    return trial.report.rates[0] / (trial.choice.lr_scale if trial.choice and scaled_too else 1)


def _limited_by(script: Script, size: int) -> str:
    options = script.options
    if script.sizes.above(size) is None:
        bound = min(script.bounds, key=script.bounds.__getitem__)
        larger = [trial for each, trial in script.tried if each > size and trial.refuses_size]
        return "the script's own check" if larger else bound
    if len(script.evidence.trials) >= (options.max_trials or math.inf):
        return "--max-trials"
    if options.goal is Goal.FASTEST:
        return "speed"
    nearest = min(((s, t) for s, t in script.tried if s > size), key=lambda pair: pair[0], default=None)
    if nearest and not nearest[1].maybe_too_large:
        return "the script's own check"
    return "--trial-timeout" if nearest and nearest[1].verdict is Verdict.TIMEOUT else "memory"
