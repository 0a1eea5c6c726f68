"""Says how much larger a batch the memory would have held."""

from dataclasses import replace

from autobs.core.search import predict, smallest_failure
from autobs.planning.search.steps import Done

_WORTH_SAYING = 1.5  # Times the chosen size.


def note(done: Done) -> str | None:
    """The size is an estimate from the memory of the trials and of the climb."""
    size, task = done.candidate.batch_size, done.space.task
    whole = replace(done.space, goal_bounds=lambda _: (), only=None)
    results = [*whole.results, *whole.climbed]
    measured = sorted((each for each in results if each.fits and each.load), key=lambda each: each.size)
    if not measured or done.space.total or whole.script.batch.problem:
        return None
    fits = int(min(max(predict(measured)[0], measured[-1].size), smallest_failure(results) - 1, whole.sizes.high))
    if fits < size * _WORTH_SAYING:
        return None
    shown = fits if fits == whole.sizes.high else int(float(f"{fits:.2g}"))
    line = task.other_goal_line or "--goal largest"
    return f"a batch size of about {shown:,} would fit, but may train worse; to get it:  {line}"
