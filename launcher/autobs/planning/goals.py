"""The goals: what a launch searches for. A new goal is one record in `GOALS`, and `--goal` then offers it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from autobs.core import speed
from autobs.core.errors import LaunchError, UsageError
from autobs.core.protocol import ClimbConfig
from autobs.core.readers import LARGEST_BATCH
from autobs.planning import balanced
from autobs.planning.candidate import Candidate
from autobs.planning.diagnostics.failures import script_failed
from autobs.planning.options import Options
from autobs.planning.script.facts import Script
from autobs.planning.search import proof, same_paths
from autobs.planning.search.space import Bound, Space
from autobs.planning.search.steps import Done, Limit, Try
from autobs.planning.search.strategies import fastest, largest

_MOST_PINNED_TRIALS = 20


@dataclass(frozen=True)
class Goal:
    """Bounds on the size, and a step that is called after each trial until it returns `Done`."""

    step: Callable[[Space], Try | Done]
    bounds: Callable[[Space], Iterable[Bound]] = lambda space: ()  # Beside the user's and the dataset's.
    climb: ClimbConfig | None = None  # How far the first trial tries larger batches.
    keeps_global_batch: bool = False
    takes_global_batch_size: bool = True  # Whether --global-batch-size goes with it.
    balances: bool = False  # Whether a larger size first lowers the accumulation, and the schedule always moves.
    needs_timing: bool = False  # Whether its trials time some steps.
    searches: bool = True  # If not, its size is given, so there is no answer to cache or to confirm on all nodes.

    def next(self, script: Script) -> Try | Done:
        space = Space(script, self.bounds)
        may_keep = self.searches and not space.task.options.global_batch_size
        step = same_paths.after_a_failure(space, may_keep) or self.step(space)
        return same_paths.checked(step, may_keep) if isinstance(step, Done) else step


def _up_to_the_default(space: Space) -> Iterator[Bound]:
    options = space.task.options
    yield Bound(max(space.script.batch.default, options.least_bound), "the default size")


def _up_to_a_fifth_of_the_dataset(space: Space) -> Iterator[Bound]:
    if space.epoch_size:
        yield Bound(max(int(space.epoch_size * speed.EPOCH_SHARE), 1), "a fifth of the dataset")


GOALS = {
    "balanced": Goal(
        balanced.step, climb=ClimbConfig(), takes_global_batch_size=False, needs_timing=True, balances=True
    ),
    "largest": Goal(largest, climb=ClimbConfig()),
    "fit": Goal(largest, _up_to_the_default, takes_global_batch_size=False),
    "fastest": Goal(
        fastest,
        _up_to_a_fifth_of_the_dataset,
        ClimbConfig(epoch_share=speed.EPOCH_SHARE, is_timed=True),
        takes_global_batch_size=False,
        needs_timing=True,
    ),
    "same-global": Goal(largest, climb=ClimbConfig(most_growth=1), keeps_global_batch=True),
}


def goal_for(options: Options, pinned_size: int | None = None) -> Goal:
    # A user who gives the size or the global batch has chosen it, and gets no other change with it.
    goal = GOALS[options.goal or ("largest" if pinned_size or options.global_batch_size else "balanced")]
    if options.global_batch_size:
        goal = replace(goal, keeps_global_batch=True, climb=ClimbConfig(options.global_batch_size))
    if goal.climb and options.max_batch_size:
        goal = replace(
            goal, climb=replace(goal.climb, largest=min(options.max_batch_size, goal.climb.largest or LARGEST_BATCH))
        )
    if options.max_trials == 1:  # The one trial has to be whole.
        goal = replace(goal, climb=None)
    if pinned_size:
        return replace(
            goal, step=lambda space: _pinned(space, pinned_size), climb=None, needs_timing=False, searches=False
        )
    return goal


def _pinned(space: Space, size: int) -> Try | Done:
    """The user has chosen the size, so the trials only find out how to set it and the learning rate."""
    script = space.script
    for asked, trial in script.tried:
        if asked == size and trial.is_rejected:
            raise script_failed(trial)
        if asked == size and script.batch.observed(trial) not in (size, None):
            message = f"the script did not train with the pinned size {size}"
            raise LaunchError(message, "name its setting with --batch-arg NAME")
    if space.task.keeps_global_batch and not space.keeps_total(size):
        if other := proof.second_size(space):
            return proof.trial_at(space, *other)
        naming = "" if script.accumulation.is_adjustable else ", and name its accumulation with --accum-arg NAME"
        raise UsageError(
            f"the pinned size {size} cannot keep {space.total} samples on each device in an optimizer step",
            f"pin a size that divides that number{naming}",
        )
    if len(script.evidence.trials) < _MOST_PINNED_TRIALS and (step := proof.next_proof(space, size)):
        return step
    if space.task.keeps_global_batch and script.accumulation.steps is None:
        raise LaunchError(
            f"no trial took an optimizer step, so the global batch that the pinned size {size} must keep is unknown",
            "pin a size that fits",
        )
    proof.check(script, space.to_launch(size))
    return Done(space, space.to_launch(size), Limit("the pinned size"))


def retry_goal(died: Candidate) -> Goal:
    """For a run that ran out of memory with `died`: at most half the size, without a trial."""

    def step(space: Space) -> Done:
        script, size = space.script, space.sizes.at_most(space.sizes.high)
        if not size or script.batch.problem:
            raise LaunchError("no smaller size is allowed")
        smaller = space.to_launch(size)
        if script.accumulation.is_adjustable:  # Accumulation makes up for the size, so the learning rate stays.
            accum = smaller.grad_accum if space.total else (died.grad_accum or 1) * 2
            smaller = script.with_edits(replace(died, batch_size=size, grad_accum=accum))
        return Done(space, smaller, Limit("memory, in the run itself", is_memory=True))

    half = Bound(died.batch_size // 2, "half the size that ran out of memory", is_firm=True)
    return Goal(step, lambda space: (half,), searches=False)
