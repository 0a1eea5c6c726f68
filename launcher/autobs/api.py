"""The whole story of a launch: make a plan, then become the real run.

Planning runs short trials of the user's script. After each, `infer` reads what all trials so far show about the
script, and the goal says which candidate to try next or that it is done.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn

from autobs.launch import preflight, supervisor
from autobs.launch.configs import constants, old_trees
from autobs.launch.job import Invocation, Job, environment_for, find_job
from autobs.launch.nodes import Nodes, join_nodes
from autobs.launch.nodes.group import NodeGroup
from autobs.launch.plans import cache, sources, store
from autobs.launch.plans.reuse import Stored, decision_of
from autobs.launch.system import signals
from autobs.launch.trials.fork_server import ForkServer
from autobs.launch.trials.local_runner import LocalRunner
from autobs.planning.conclusion import decision_from
from autobs.planning.diagnostics import failures
from autobs.planning.diagnostics.progress import Progress
from autobs.planning.goals import Goal
from autobs.planning.knobs.batch_size import SizeNotSet
from autobs.planning.plan import Decision, Plan
from autobs.planning.script.facts import infer
from autobs.planning.script.task import Task
from autobs.planning.search import same_paths
from autobs.planning.search.multi_node import search_and_confirm
from autobs.planning.search.steps import FIRST, Done, Try
from autobs.planning.search.trial_log import TrialLog
from autobs.planning.trial import Trial, TrialRunner


@dataclass(frozen=True)
class Agreement:
    """A plan that all nodes of the job have accepted."""

    job: Job
    nodes: Nodes
    plan: Plan


class _NotDistributed(Exception):
    """The script's ranks are separate copies, so the search starts again with one."""


@dataclass
class _Resumes(Exception):
    """The script continues an earlier run, whose plan must stay."""

    job: Job
    stored: Stored


def make_plan(invocation: Invocation, progress: Progress) -> Agreement:
    with signals.deferred(), ForkServer(progress) as server:
        job = find_job(invocation, server.count_gpus)
        with join_nodes(job, progress) as nodes:
            if server.failure:
                raise server.failure
            preflight.check_script(job)
            old_trees.check_hold_no_run(job.args)
            progress.begin(nodes.is_leader, job.topology.nodes)
            with LocalRunner(job, server, nodes.check) as runner:
                if isinstance(nodes, NodeGroup) and not nodes.is_leader:
                    return Agreement(job, nodes, nodes.follow(job, runner))
                with TrialLog(job.options, job.goal, progress) as log:
                    stored = store.find(job, progress)
                    decision = reuse(stored, job, nodes, runner, log) if stored else decide(job, nodes, runner, log)
            plan = job.plan_for(store.lock(job, decision, nodes.run_port), nodes.run_port)
            progress.plan(plan)
            nodes.agree(plan.decision)
            return Agreement(job, nodes, plan)


def decide(job: Job, nodes: Nodes, runner: LocalRunner, log: TrialLog) -> Decision:
    try:
        if decision := confirm_last_search(job, nodes, runner, log):
            return decision
        done, decision = search_anew(job, nodes, runner, log)
    except _Resumes as resumes:
        log.show(None)
        return replace(reuse(resumes.stored, resumes.job, nodes, runner, log), trials=log.rows(None))
    cache.save_search(job, done, decision, log)
    return decision


def confirm_last_search(job: Job, nodes: Nodes, runner: LocalRunner, log: TrialLog) -> Decision | None:
    """The last search's decision, if nothing has changed and one trial of it shows what it did then."""
    if not (last := cache.last_search(job)):
        return None
    trial = _run_once(last.decision, job, nodes, runner, log, last.step)
    log.progress.first_trial(trial)
    _check_is_new_run(job, [trial], log)
    if not (decision := last.confirmed_by(trial)):
        log.note("this trial differs from that of the last search, so the search runs again")
        return None
    log.note("nothing has changed since the last search, and its answer has passed again (see --no-cache)")
    return replace(decision, trials=log.rows(None))


def search_anew(job: Job, nodes: Nodes, runner: LocalRunner, log: TrialLog) -> tuple[Done, Decision]:
    def stop_if_needless(trials: Sequence[Trial]) -> None:
        if job.may_drop_ranks and trials[-1].runs_copies:
            raise _NotDistributed
        _check_is_new_run(job, trials, log)

    all_nodes = nodes.runner(runner)
    runner.prepare(job)
    search_with = functools.partial(search, job.task(cache.read_guess(job)), job.goal, log, inspect=stop_if_needless)
    try:
        if job.topology.nodes > 1 and job.goal.searches and not job.is_command:
            done = search_and_confirm(search_with, runner.run, all_nodes, log)
        else:
            done = search_with(all_nodes)
    except _NotDistributed:
        log.note(f"the script is not distributed, so it gets one rank instead of {job.nproc} copies of itself")
        return search_anew(replace(job, nproc=1), nodes, runner, log)
    except SizeNotSet as error:
        raise constants.explained(error, job.args, job.is_command) from None
    decision = decision_from(done, log.rows(done.space.script))
    digests = sources.of_search(job, done.space.script.evidence.trials)
    return done, replace(decision, sources=digests, is_command=job.is_command, placement=job.placement)


def _check_is_new_run(job: Job, trials: Sequence[Trial], log: TrialLog) -> None:
    if job.goal.searches and (stored := store.find_resumed(job, trials, log.progress)):
        raise _Resumes(job, stored)


def search(
    task: Task,
    goal: Goal,
    log: TrialLog,
    run: TrialRunner,
    known: Sequence[Trial] = (),
    inspect: Callable[[Sequence[Trial]], None] = lambda trials: None,
) -> Done:
    """`inspect` sees the trials after each new one, and may raise to end the search."""
    trials = [log.run(run, FIRST), *known]
    while True:
        inspect(trials)
        if not same_paths.explains_a_failure(trials):
            failures.check(trials)
        script = infer(task, trials)
        log.show(script)
        match goal.next(script):
            case Try() as step:
                trials.append(log.run(run, step))
            case Done() as done:
                return done


def reuse(stored: Stored, job: Job, nodes: Nodes, runner: LocalRunner, log: TrialLog) -> Decision:
    return decision_of(stored, job, functools.partial(_run_once, stored.plan, job, nodes, runner, log), log.progress)


def _run_once(decision: Decision, job: Job, nodes: Nodes, runner: LocalRunner, log: TrialLog, step: Try) -> Trial:
    """A trial outside a search, with the ranks of `decision`."""
    runner.prepare(job if job.is_command else replace(job, nproc=decision.world_size // job.topology.nodes))
    return log.run_and_show(nodes.runner(runner), step)


def launch(agreement: Agreement, progress: Progress) -> NoReturn:
    """Replace this process with the real run, which carries none of our code."""
    job, nodes, plan = agreement.job, agreement.nodes, agreement.plan
    if nodes.is_leader:
        store.save_launch(job, plan, progress)
    if job.is_command and job.cluster.sends_warnings:
        signals.restore_warnings()
    if job.options.retry_on_oom:
        supervisor.supervise(job, plan, nodes, progress)
    signals.prepare_for_exec()
    os.execvpe(plan.command[0], plan.command, environment_for(plan))
