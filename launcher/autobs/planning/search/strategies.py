"""The two ways to search over sizes: for the largest, and for the fastest."""

from collections.abc import Sequence
from dataclasses import replace

from autobs.core import speed
from autobs.core.search import Guess, largest_fit, next_size, predict, smallest_failure
from autobs.planning.search.space import Space
from autobs.planning.search.steering import Search
from autobs.planning.search.steps import Done, Limit, Try

_NEAR_THE_LIMIT = 1.15  # A line through other sizes is seldom further off.

largest = Search(
    propose=lambda space, guess: next_size(space.results, space.sizes, guess, space.climbed),
    pick=lambda space: largest_fit(space.results, space.sizes),
    reason="the memory of the sizes so far, or else bisection, puts the largest size near it",
)


def _next_of_few(space: Space, guess: Guess | None) -> int | None:
    """How far the climb comes depends on the clock. So its prediction alone may not rule out a size that is near."""
    if (size := largest.propose(space, guess)) or space.sizes.only is None:
        return size
    best = largest_fit(space.results, space.sizes)
    above, measured = space.sizes.above(best or 0), [each for each in space.results if each.fits and each.load]
    if not (above and measured and above < smallest_failure(space.results)):
        return None
    measured += [each for each in space.climbed if each.fits]
    return above if above < predict(sorted(measured, key=lambda each: each.size), 0)[0] * _NEAR_THE_LIMIT else None


exactly_largest = replace(largest, propose=_next_of_few)


def fastest(space: Space) -> Try | Done:
    """The sizes double from the default. The climb has usually timed them all."""
    start = space.script.batch.default
    sizes = replace(space.sizes, high=int(min(space.sizes.high, smallest_failure(space.results) - 1)))
    estimates = speed.estimates(space.script.evidence.first.climb.timings if space.climbed else (), sizes, start)
    if not estimates:
        return _by_trials(space, start)
    if speed.contradict(space.results, estimates):  # The script's speed depends on its setting, not only on its batch.
        tried = {each.size for each in space.results}
        return _by_trials(space, start, [each.size for each in estimates if each.size not in tried])
    choice = speed.fastest(estimates, sizes)
    has_passed = any(each.size == choice and each.fits for each in space.results)
    if choice and has_passed and _has_untimed_room(space, choice) and speed.may_gain_more(estimates):
        return _by_trials(space, start)
    return Search(
        propose=lambda space, _: None if has_passed else choice,
        pick=lambda space: choice if has_passed else largest_fit(space.results, space.sizes),
        reason="it was the smallest of the fastest sizes in the first trial's climb",
        limit=_limit_in_the_climb,
    )(space)


def _by_trials(space: Space, start: int, skipped: Sequence[int] = ()) -> Try | Done:
    """`skipped` are doublings that have had no trial yet."""
    missing = [size for size in skipped if size < (largest_fit(space.results, space.sizes) or 0)]
    step = Search(
        propose=lambda space, _: min(missing) if missing else speed.next_to_time(space.results, space.sizes, start),
        pick=lambda space: speed.fastest(space.results, space.sizes),
        reason="sizes double while they get faster, and one whose speed is in doubt is timed again",
        limit=_speed_limit,
    )(space)
    if isinstance(step, Done) and _is_untimed(space):
        warning = "the script ended before its steps could be timed, so no larger size was tried; let it run for longer"
        step = replace(step, warnings=(warning,))
    if isinstance(step, Done) and (spread := speed.unsteadiness(space.results, space.sizes)) > speed.UNSTEADY:
        note = f"one size's speed varied by {spread:.0%}, as on a busy machine, so close sizes were timed again"
        step = replace(step, notes=(note,))
    return step


def _has_untimed_room(space: Space, choice: int) -> bool:
    """Whether the climb ran out of time or steps before it came to the size above `choice`."""
    rungs = [each for each in space.climbed if each.fits]
    larger = space.sizes.at_most(2 * choice) or 0
    has_room = larger < min(predict(rungs)[0], smallest_failure([*space.results, *space.climbed]))
    return has_room and larger > max(rungs[-1].size, choice * speed.SMALLEST_GROWTH)


def _limit_in_the_climb(space: Space, size: int) -> Limit | None:
    larger = space.sizes.at_most(min(2 * size, smallest_failure(space.results) - 1)) or 0
    if larger < size * speed.SMALLEST_GROWTH:
        return Limit(space.tightest.name) if smallest_failure(space.results) > space.sizes.high else None
    would_fit = any(each.fits and each.size >= larger for each in space.climbed) or _has_untimed_room(space, size)
    return Limit("speed") if would_fit else None


def _is_untimed(space: Space) -> bool:
    timed = {result.size for result in space.results if result.step_seconds}
    return any(result.fits and result.size not in timed for result in space.results)


def _speed_limit(space: Space, size: int) -> Limit | None:
    if _is_untimed(space):
        return Limit("a run too short to time")
    if all(each <= size for each, _ in space.script.tried):
        return Limit(space.tightest.name)
    return Limit("speed") if any(result.fits and result.size > size for result in space.results) else None
