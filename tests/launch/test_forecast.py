"""The forecast, the lines for SLURM, and the warning of a time limit. How close it comes is for the benchmark."""

import dataclasses
import json
import re
import time

import pytest

from autobs.core.observations import CounterSample, Step, Usage, Use
from autobs.core.phases import Phase
from autobs.core.units import GIB, MIB, format_seconds
from fake_script import FakeScript

slow = pytest.mark.slow
LONG = {"epochs": 10, "has_range": True, "samples": 25_600, "room": 1000, "climb": "works"}
LONG |= {"batch_seconds": 0.01, "saturates_at": 64}


def middle(plan):
    low, high = plan.forecast.seconds
    assert 1 < high / low <= 1.5
    return (low * high) ** 0.5


def test_the_steps_as_planned_and_as_written():
    plan = FakeScript(**LONG).plan(goal=None)
    assert (plan.total_steps, middle(plan)) == (4000, pytest.approx(4000 * 0.64, rel=0.01))
    assert plan.private.time == "about 43 min instead of 5 h 40 min"


def test_a_run_that_is_nearly_all_start_up_does_not_state_one_time_twice():
    class StartsSlowly(FakeScript):
        def run(self, candidate, config):
            return dataclasses.replace(super().run(candidate, config), start_seconds=7200)

    plan = StartsSlowly(**LONG | {"batch_seconds": 1e-5}).plan(goal=None)
    assert plan.speedup > 2 and plan.private.time == "about 2 h"


def with_work(is_due, **habits):
    """Each step for which `is_due` holds begins with an evaluation of 100 s."""

    class Evaluates(FakeScript):
        def report(self, candidate, config):
            seen = super().report(candidate, config)
            steps = [
                *seen["steps"],
                Step(1, phase=Phase.LATER_STEPS, has_intervals_due=True, seconds=0.32, epoch=seen["epochs"]),
            ]
            steps = [type(s)(**vars(s) | {"seconds": 100.32, "has_evaluated": True}) if is_due(s) else s for s in steps]
            checks = tuple(CounterSample(step, 1, 500, step) for step in range(1, 6))
            every = [Use("train.py:9", Usage.INTERVAL, ("eval_every",), checks)] * habits["has_an_interval"]
            return seen | {"steps": tuple(steps), "uses": (*seen["uses"], *every), "evaluated": True}

    return Evaluates(**LONG | {"saturates_at": 32}).plan(goal="fit")


def test_an_evaluation_counts_at_its_period():
    steps = 32_000 * 0.32
    each_epoch = with_work(lambda step: step.opens_epoch, has_an_interval=False)
    each_500 = with_work(lambda step: step.has_intervals_due, has_an_interval=True)
    unknown = with_work(lambda step: step.has_intervals_due, has_an_interval=False)
    assert [middle(each_epoch), middle(each_500), middle(unknown)] == pytest.approx(
        [steps + 1000, steps + 6400, steps], 0.001
    )
    assert unknown.private.time.endswith("not counting the evaluation") and "not counting" not in each_500.private.time


@pytest.mark.parametrize(("has_length", "unit"), [(True, "for an epoch"), (False, "for 1,000 steps")])
def test_a_run_of_unknown_length(has_length, unit):
    plan = FakeScript(has_length=has_length, epochs_in_time=3).plan(goal=None)
    assert plan.to_dict()["forecast"]["seconds"] is None and unit in plan.private.time


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.52, "0.52 s"), (99, "99 s"), (3590, "1 h"), (11_500, "3 h 10 min"), (1e6, "278 h")]
)
def test_a_time_in_words(seconds, text):
    assert format_seconds(seconds) == text


def test_a_dry_run_prints_what_to_ask_for_and_a_plan_file_keeps_it_for_the_same_run(plain):
    step = """
        import time
        time.sleep(0.01)
    """
    plain.toy(step=step, setup="held = torch.ones(50_000_000)")
    line = ("train.py", "--nproc", 2, "--plan", "p.json", "--report", "r.html")
    plain.write("bin/sbatch", "").chmod(0o755)
    assert "#SBATCH" not in plain.launch(*line, "--dry-run", "--", "--epochs", 20, env={"PATH": ""}).err
    plain.env["PATH"] += f":{plain.root}/bin"
    first, again = (plain.launch(*line, "--dry-run", "--", "--epochs", 20).err for _ in range(2))
    forecast = json.loads((plain.root / "p.json").read_text())["forecast"]
    assert forecast["seconds"][1] > 20 * 64 * 0.01 and forecast["host_memory_bytes"] > 2 * 200 * MIB
    asked = dict(re.findall(r"(?m)^#SBATCH --([\w-]+)=(\S+)$", first))
    assert (
        asked.keys() == {"nodes", "ntasks-per-node", "cpus-per-task", "mem", "time"} and asked["cpus-per-task"] == "2"
    )
    assert int(asked["mem"][:-1]) * GIB > forecast["host_memory_bytes"] and re.fullmatch(r"0:\d\d:00", asked["time"])
    words = re.search(r"(about \d.*)", first)[1]
    assert words in again and words in (plain.root / "r.html").read_text()
    assert plain.plan(*line, "--", "--epochs", 21)["forecast"] is None


@slow
def test_the_batches_that_a_trial_cuts_from_an_evaluation_count(plain):
    evaluation = """
        with torch.no_grad():
            for rows in DataLoader(torch.randn(8000, 4), 8):
                network.eval()(rows)
                __import__("time").sleep(0.02)
        network.train()
    """
    plain.toy(epoch_end=evaluation)
    assert plain.plan("train.py", "--", "--epochs", 5)["forecast"]["seconds"][1] > 5 * 1000 * 0.02


HOLDS = "torch.ones(int(os.environ['MIB']) * 2**18)"
WITH_WORKERS = "loader = DataLoader(dataset, size, num_workers=2)"
OPENS_A_TABLE = f"""
    def open_table(_): globals()["table"] = {HOLDS}
    held_out = DataLoader(torch.randn(800, 4), 8, num_workers=2, worker_init_fn=open_table)
"""
EVALUATES = """
    with torch.no_grad():
        for rows in held_out: network.eval()(rows)
    network.train()
"""


@slow
@pytest.mark.parametrize(
    ("ranks", "slots", "copies"),
    [
        (2, {"setup": f"held = {HOLDS}"}, 2),
        (2, {"setup": f"held = rank or {HOLDS}"}, 1),
        (1, {"setup": f"held = {HOLDS}", "loader": WITH_WORKERS}, 1),
        (1, {"setup": f"held = {HOLDS}", "loader": WITH_WORKERS, "step": "held += 1"}, 2),
        (1, {"setup": OPENS_A_TABLE, "epoch_end": EVALUATES}, 2),
    ],
    ids=["each rank", "one rank", "shared with workers", "rewritten beside workers", "the evaluation's workers"],
)
def test_each_copy_of_a_tensor_counts_once(plain, ranks, slots, copies):
    plain.toy(**slots)
    line = ("train.py", "--nproc", ranks, "--goal", "fit", "--no-cache", "--", "--epochs", 3)
    without, held = (plain.plan(*line, env={"MIB": mib})["forecast"]["host_memory_bytes"] for mib in ("0", "300"))
    assert copies - 0.2 < (held - without) / (300 * MIB) < copies + 0.5


@slow
def test_a_job_that_would_end_too_soon_is_warned_and_still_starts(plain):
    step = """
        import time
        if "_AUTOBS_RANK" in os.environ:
            time.sleep(0.1)
    """
    plain.toy(step=step)
    job = {"SLURM_JOB_ID": "1", "AUTOBS_GOAL": "fit"}
    late, soon = (
        plain.launch("train.py", "--", "--epochs", 12, env=job | {"SLURM_JOB_END_TIME": str(int(time.time() + left))})
        for left in (10**6, 60)
    )
    assert late.runs == soon.runs != [] and "warning" not in late.err
    assert re.search(r"warning: the job ends in \d.* it will get about \d+% of the way", soon.err)
