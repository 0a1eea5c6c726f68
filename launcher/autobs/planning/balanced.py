"""The goal `balanced`: the largest size whose run should train as well as the user's own.

It first holds the global batch, and fills the memory by lowering the accumulation. Only then does the global batch
grow, by a whole factor that the run's length allows. No timing takes part in that.
"""

import math
from dataclasses import replace

from autobs.core.scaling import divisors
from autobs.planning.candidate import Candidate
from autobs.planning.diagnostics import cost, room
from autobs.planning.script.lr_series import starts_alike
from autobs.planning.search import growth_limits, proof, strategies
from autobs.planning.search.space import Bound, Space
from autobs.planning.search.steps import Done, Limit, Try

_OTHER_SAMPLES = "the number of samples, which a larger batch would change"


def step(space: Space) -> Try | Done:
    if space.script.evidence.is_inference:  # No batch size changes its results.
        return strategies.largest(space)
    found = _hold(space)
    if isinstance(found, Done) and (fault := _fault_of_holding(space, found.candidate)):
        found = _up_to(space, Bound(max(space.script.batch.default, space.task.options.least_bound), fault))
    elif not space.total and (numbers := _without_accumulation(space, found)):
        found = _grow(space, found, numbers)
    return found if isinstance(found, Try) else _explained(found)


def _hold(space: Space) -> Try | Done:
    """The largest size that keeps the global batch."""
    script = space.script
    if space.total:  # The script fixes its global batch itself.
        return strategies.exactly_largest(space)
    if script.length.fixed_batches:
        return _up_to(space, Bound(script.batch.default, "a budget of batches that no setting holds"))
    return _up_to(space, Bound(max(space.full_size, space.task.options.least_bound), "the global batch"))


def _up_to(space: Space, bound: Bound) -> Try | Done:
    """Accumulation makes up for the size. If it cannot be set, a smaller size has to do."""
    exact = Space(space.script, lambda _: (bound,), divisors(space.full_size))
    is_exact = space.script.accumulation.is_adjustable and exact.sizes.above(0)
    return strategies.exactly_largest(exact if is_exact else replace(exact, only=None))


def _fault_of_holding(space: Space, numbers: Candidate) -> str:
    """Why a larger size with less accumulation would not train as the script's own does."""
    script = space.script
    if numbers.batch_size <= max(script.batch.default, space.task.options.least_bound):
        return ""
    if script.growths:
        return growth_limits.UNFILLED
    own, held = script.evidence.first, proof.trial_of(script, numbers)
    if held and not all(map(starts_alike, own.groups, held.report.groups)):
        return "the script's learning rate, which would change with the size alone"
    return ""


def _without_accumulation(space: Space, held: Try | Done) -> Candidate | None:
    """The numbers from which the global batch may grow. The climb may show without a trial that they fit."""
    script, numbers = space.script, held.candidate
    if not numbers:
        return None
    if isinstance(held, Done):  # A smaller size that only the user's bounds chose may still grow.
        return numbers if numbers.batch_size >= space.full_size or space.full_size not in held.space.sizes else None
    has_room = any(each.fits and each.size > numbers.batch_size for each in space.climbed)
    is_plain = not (numbers.tests or script.lr.has_own_rule or script.growths) and all(t.fits for _, t in script.tried)
    return numbers if has_room and is_plain and numbers.batch_size == space.full_size else None


def _grow(space: Space, held: Try | Done, numbers: Candidate) -> Try | Done:
    if not _multiples(space, space.sizes.high):
        return _staying(held, space.tightest.name) if space.sizes.high < 2 * space.full_size else held
    if not growth_limits.is_too_short(space):
        may_grow = not growth_limits.trains_adapters(space)
        if may_grow and (experiment := proof.schedule_experiment(space, numbers, is_needed=True)):
            return experiment
        if obstacle := growth_limits.obstacle(space):
            return _staying(held, *obstacle)

    bound = growth_limits.most_growth(space)
    allowed = _multiples(space, bound.size)
    larger = [size for size in allowed if size > numbers.batch_size and growth_limits.keeps_the_samples(space, size)]
    if allowed and max(allowed) > max(larger, default=numbers.batch_size):
        bound = Bound(max(larger, default=numbers.batch_size), _OTHER_SAMPLES)
    if not larger:
        return _staying(held, bound.name)
    grown = strategies.exactly_largest(Space(space.script, lambda _: (bound,), (numbers.batch_size, *larger)))
    if isinstance(grown, Done) and (doubt := growth_limits.doubt_of_the_lr(space, grown.candidate)):
        return _staying(held, "a learning rate that may not follow the batch", doubt)
    return grown


def _multiples(space: Space, largest: int) -> list[int]:
    """The sizes that grow the global batch by a whole factor. The script's intervals and checks then still divide."""
    sizes = range(2 * space.full_size, min(largest, cost.MOST_GROWTH * space.full_size) + 1, space.full_size)
    return [size for size in sizes if size in space.sizes or size in space.sizes.excluded]


def _staying(held: Try | Done, limit: str, remedy: str = "") -> Try | Done:
    if isinstance(held, Try) or held.candidate.batch_size < held.space.full_size:
        return held
    return replace(held, limit=Limit(limit), notes=(remedy,) if remedy else ())


def _explained(done: Done) -> Done:
    """Adds the gain in time, what else would have fitted, and any change of the global batch that was forced."""
    script, numbers = done.space.script, done.candidate
    growth, steps, warnings = script.step_growth(numbers), script.total_steps(script.as_written), done.warnings
    is_chosen = 1 < growth <= cost.safe_growth(steps or 0) and not growth_limits.obstacle(done.space)
    if not (math.isclose(growth, 1) or is_chosen or done.space.total):
        own = script.batch.default * (script.accumulation.steps or 1) * script.evidence.replicas
        option = _option_against(done.space)
        cause = f"{option} allows no size that keeps it" if option else "no size that keeps it fits"
        warnings += (f"the global batch goes from {own:,} to {round(own * growth):,}, because {cause}",)
        done = replace(done, limit=Limit(option)) if option and not done.limit.is_memory else done
    return replace(done, warnings=warnings, notes=tuple(filter(None, (cost.gain(done), *done.notes, room.note(done)))))


def _option_against(space: Space) -> str:
    """The user's bound that rules out the script's own size."""
    options, default = space.task.options, space.script.batch.default
    applies = {
        "--min-batch-size": options.min_batch_size > default,
        "--max-batch-size": (options.max_batch_size or default) < default,
        "--multiple-of": default % options.multiple_of != 0,
    }
    return next(filter(applies.get, applies), "")
