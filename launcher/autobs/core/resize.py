"""Other numbers for a plan that has been made, without a trial."""

import math
from dataclasses import replace
from fractions import Fraction

from autobs.core.choice import Edit, Role
from autobs.core.options import Options
from autobs.core.plan import Plan
from autobs.core.scaling import divisors


def resized(plan: Plan, size: int, accum: int, scale: float) -> Plan:
    factors: dict[Role, Fraction | float] = {
        Role.BATCH: Fraction(size, plan.default_batch_size),
        Role.ACCUM: Fraction(accum, plan.default_grad_accum),
        Role.LR: scale,
    }
    edits = tuple(Edit.scaled(e.role, e.setting, factors[e.role]) if e.role in factors else e for e in plan.edits)
    changed = replace(plan, batch_size=size, grad_accum=accum, lr_scale=scale, edits=edits)
    return replace(changed, env=changed.choice.variables)


def is_consistent(plan: Plan) -> bool:
    """Whether the settings would get the numbers that the plan states."""
    derived = resized(plan, plan.batch_size, plan.grad_accum, plan.lr_scale)
    pairs = [(given.value, due.value) for given, due in zip(plan.edits, derived.edits, strict=True)]
    if plan.lr and plan.choice.edits_of(Role.LR):
        pairs.append((plan.lr, plan.choice.lr or 0))
    return plan.env == derived.env and all(math.isclose(*pair, rel_tol=1e-6) for pair in pairs)


def halved(plan: Plan, options: Options) -> Plan | None:
    """The plan to try after `plan` ran out of memory, if a smaller size is allowed."""
    size = plan.batch_size // 2 // options.multiple_of * options.multiple_of
    total = plan.batch_size * plan.grad_accum
    accum, scale, lr, rule = plan.grad_accum, plan.lr_scale, plan.lr, plan.lr_rule
    sets_accum = plan.reads_accum or plan.choice.edits_of(Role.ACCUM)
    if plan.derives_accum or (sets_accum and options.keeps_global_batch):
        size = max((part for part in divisors(total) if part <= size and part % options.multiple_of == 0), default=0)
        accum = total // max(size, 1)
    elif sets_accum:
        accum *= 2
    elif plan.scales_own_lr:
        lr = None
    elif size:
        scale = options.lr_scaling.factor(size, plan.default_batch_size)
        if (lr and lr != plan.default_lr) or plan.choice.edits_of(Role.LR):
            lr, rule = (plan.default_lr or 0) * scale, f"scaled by {scale:.3g}, {options.lr_scaling} rule"
    if size < options.min_batch_size:
        return None
    steps = plan.steps_per_epoch and math.ceil(plan.steps_per_epoch * total / (size * accum))
    facts = replace(plan, lr=lr, lr_rule=rule, steps_per_epoch=steps, peak_bytes=None, warnings=(), notes=())
    return resized(replace(facts, limited_by="memory, in the run itself"), size, accum, scale)
