"""Activation checkpointing and loader workers, on real scripts."""

import json
import re
import textwrap

import pytest

from autobs.core import names
from autobs.core.arguments import Setting, rewrite
from autobs.core.switches import as_switch
from support import STEADY_CLOCK, script_args

slow = pytest.mark.slow
LIMIT = ("--memory-limit", "2GiB")
SCRIPT = """
import argparse, json, os, random, sys, time, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

{clock}
torch.multiprocessing.set_start_method("fork", force=True)
parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--room", type=int, default=10**6, help="the samples that fit without checkpointing")
parser.add_argument("--grad-checkpointing", action="store_true")
parser.add_argument("--config")
{options}
args = parser.parse_args()
torch.manual_seed(0)
rows = torch.randn(1024, 4)
is_on, reentrant, data = args.grad_checkpointing, False, rows
first, block, head = nn.Linear(4, 8), nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3)), nn.Linear(8, 1)
{setup}
model = nn.ModuleList([first, block, head])
optimizer = torch.optim.SGD(model.parameters(), getattr(args, "lr", 0.01))
for x in DataLoader(data, args.batch_size, shuffle=not isinstance(data, IterableDataset), {loading}):
    if len(x) > args.room and not is_on:
        raise torch.OutOfMemoryError("out of memory")
    {step}
    time.sleep(0.001 * is_on)  # The time of the second forward pass.
    x = first(x)
    head(checkpoint(block, x, use_reentrant=reentrant) if is_on else block(x)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
print("RESULT", json.dumps(dict(rank=0, weights=head.weight.tolist())))
"""
ON, LR = "--grad-checkpointing", "parser.add_argument('--lr', type=float, default=0.01)"
OFF_TO_ON = {"role": "activation_checkpointing", "setting": ON, "default": False, "value": True}


def write(project, options="", setup="", step="pass", clock=STEADY_CLOCK, loading="num_workers=args.workers"):
    script = SCRIPT.format(options=options, setup=textwrap.dedent(setup), step=step, clock=clock, loading=loading)
    project.write("train.py", script)


def plan_of(project, *args, ours=(), **slots):
    write(project, **slots)
    return project.plan("train.py", *LIMIT, *ours, "--", *args)


def test_needless_checkpointing_goes_off_and_the_weights_stay(plain):
    write(plain)
    tuned, own = (plain.launch("train.py", *LIMIT, *ours, "--", ON) for ours in (["--plan=p.json"], ["--no-switches"]))
    assert re.search(rf"checkpointing +on -> off +{ON}; a step is", tuned.err)
    assert tuned.runs == own.runs and "nothing to change" in own.err
    assert (tuned.err.count("autobs: trial"), own.err.count("autobs: trial")) == (2, 1)
    stored = plain.plan("train.py", *LIMIT, "--plan=p.json", "--", ON)
    assert stored["switches"] == [OFF_TO_ON | {"default": True, "value": False}] and ON not in stored["command"]
    assert "--no-switches" in plain.error("train.py", "--plan=p.json", "--no-switches", "--", ON, status=2)


@slow
def test_a_switch_costs_one_trial_and_the_size_still_grows(plain):
    plan = plan_of(
        plain,
        ON,
        options="parser.add_argument('--lr', type=float, default=0.01); dict(os.environ)",
        setup="data = rows.repeat(16, 1)",
    )
    assert (plan["batch_size"], len(plan["trials"]), len(plan["switches"])) == (16, 3, 1)


@slow
def test_the_cache_keeps_a_switch(plain):
    first, second = (plan_of(plain, ON) for _ in range(2))
    assert first["switches"] == second["switches"] != [] and len(second["trials"]) == 1


@slow
def test_checkpointing_stays_if_a_longer_batch_may_come(plain):
    setup = """
        class Stream(IterableDataset):
            def __iter__(self): return (torch.randn(index // 8 % 5 + 1, 4) for index in range(8000))
        data = Stream()
    """
    plan = plan_of(plain, ON, setup=setup)
    assert plan["switches"] == [] and not any(ON in trial["detail"] for trial in plan["trials"])


@slow
def test_checkpointing_that_is_needed_stays(plain):
    plan = plan_of(plain, ON, "--room", 4)
    assert (plan["batch_size"], plan["switches"], plan["warnings"]) == (8, [], [])


@pytest.mark.parametrize("room", [0, pytest.param(4, marks=slow)])
def test_it_goes_on_if_the_global_batch_does_not_fit_without(plain, room):
    plan = plan_of(plain, "--room", room)
    assert (plan["batch_size"], plan["switches"], plan["warnings"]) == (8, [OFF_TO_ON], [])
    assert ON in script_args(plan)


@slow
@pytest.mark.parametrize(
    ("setup", "cause"),
    [
        ("reentrant = True; first.requires_grad_(False)", "without a gradient"),
        ("block.append(nn.BatchNorm1d(8)); block.insert(0, nn.Flatten(0, 1)); block.insert(0, Twice())", "twice"),
    ],
    ids=["frozen inputs", "BatchNorm"],
)
def test_checkpointing_that_changes_training_is_left_as_it_is(plain, setup, cause):
    setup = f"class Twice(nn.Module):\n    def forward(self, x): return torch.stack([x, -x])\n{setup}"
    plan = plan_of(plain, ON, setup=setup)
    assert plan["switches"] == [] and any(cause in note for note in plan["notes"])
    error = plain.error("train.py", *LIMIT, "--", "--room", 0)
    assert re.search(f"{ON} would save memory, but .*{cause}", error) and "turn on activation" not in error


@slow
def test_checkpointing_that_draws_other_dropout_is_left_as_it_is(plain):
    setup = """
        import functools
        checkpoint = functools.partial(checkpoint, preserve_rng_state=False)
    """
    plan = plan_of(plain, ON, setup=setup)
    assert plan["switches"] == [] and any("changes the gradient" in note for note in plan["notes"])


@slow
def test_a_flag_that_is_never_read_stays(plain):
    assert plan_of(plain, ON, setup="is_on = True")["switches"] == []
    assert plan_of(plain, "--room", 4, options=LR, setup="is_on = False")["switches"] == []


@slow
@pytest.mark.parametrize(
    ("option", "is_on", "typed"),
    [
        ("'--act-ckpt', dest='x', default=True, action=argparse.BooleanOptionalAction", "args.x", "--no-act-ckpt"),
        ("'--recompute', dest='x', type=eval", "args.x is not False", "--recompute=False"),
        ("'--disable-recompute', dest='x', action='store_true'", "not args.x", "--disable-recompute"),
        ("'--remat', dest='x', default='selective', choices=['none', 'selective']", "args.x != 'none'", "--remat=none"),
    ],
)
def test_the_ways_to_type_it(plain, option, is_on, typed):
    plan = plan_of(plain, options=f"parser.add_argument({option})", setup=f"is_on = {is_on}")
    assert script_args(plan) == [typed]


@slow
@pytest.mark.parametrize(
    ("name", "text", "load"),
    [
        ("run.yaml", "model:\n  gradient_checkpointing: true  # Why not.\n", "yaml.safe_load"),
        ("run.json", '{"model": {"gradient_checkpointing": true}}', "json.loads"),
        ("run.toml", "[model]\ngradient_checkpointing = true\n", "tomllib.loads"),
    ],
    ids=["yaml", "json", "toml"],
)
def test_a_key_in_a_config_file(plain, name, text, load):
    plain.write(name, text)
    setup = f"""
        import tomllib, yaml
        is_on = {load}(open(args.config).read())["model"]["gradient_checkpointing"]
    """
    plan = plan_of(plain, "--config", name, setup=setup)
    switched = [(switch["setting"], switch["value"]) for switch in plan["switches"]]
    assert switched == [("model.gradient_checkpointing", False)]
    assert "false" in (plain.root / script_args(plan)[1]).read_text() and (plain.root / name).read_text() == text


@pytest.mark.parametrize(
    ("switch", "args", "after"),
    [
        (as_switch(["--grad_ckpt"], True), "--grad_ckpt --lr 1", "--lr 1 --grad_ckpt=False"),
        (as_switch(["--grad_ckpt"], True), "--grad_ckpt true x", "--grad_ckpt False x"),
        (as_switch(["model.remat"], "true"), "+model.remat=true a=1", "+model.remat=false a=1"),
        (as_switch(["act_checkpoint.mode"], "selective"), "", "act_checkpoint.mode=none"),
        (Setting("--remat", 1, ("-r", "--no-remat"), states=("--no-remat", "--remat")), "-r 1", "1 --no-remat"),
    ],
)
def test_a_switch_is_rewritten_as_it_was_typed(switch, args, after):
    assert rewrite(args.split(), switch, 0) == tuple(after.split())


@pytest.mark.parametrize("name", ["--save-checkpoint", "--checkpoint", "--resume-from-checkpoint", "--gc-reentrant"])
def test_a_name_that_speaks_of_saving_is_not_taken_for_checkpointing(name):
    assert not as_switch([name], True).is_like(names.CHECKPOINTING)


SLOW = """
    class Slow(torch.utils.data.{kind}):
        own = random.Random(0)
        def __len__(self): return 800
        def __iter__(self): return map(self.__getitem__, range(800))
        def __getitem__(self, index):
            time.sleep(0.004)
            return {sample}
    data = Slow()
"""


def slow_loading(sample="rows[index % 256] + torch.randn(4)", kind="Dataset"):
    return {"setup": SLOW.format(sample=sample, kind=kind), "step": "time.sleep(0.03)", "clock": ""}


@pytest.mark.slow
def test_workers_are_raised_if_the_loop_waits(plain):
    plan = plan_of(plain, **slow_loading())
    ((role, setting, default, value),) = (switch.values() for switch in plan["switches"])
    assert (role, setting, default) == ("loader_workers", "--workers", 0) and value >= 1
    assert script_args(plan) == [f"--workers={value}"] and len(plan["trials"]) == 2


@slow
@pytest.mark.parametrize(
    ("slots", "cause"),
    [
        (slow_loading(kind="IterableDataset"), "repeat or reorder its stream"),
        (slow_loading("rows[0] + self.own.random()"), "own random numbers"),
        (slow_loading("rows[index % 256] + bool(torch.utils.data.get_worker_info())"), "were not the same"),
        (slow_loading("rows[1 // (not torch.utils.data.get_worker_info())]"), "ZeroDivisionError"),
    ],
    ids=["a stream", "its own generator", "other samples", "no use in a worker"],
)
def test_workers_that_would_change_the_samples_stay(plain, slots, cause):
    plan = plan_of(plain, **slots)
    assert plan["switches"] == [] and not plan["warnings"]
    assert any(re.search(rf"waits for data \d+% of its time; .*{cause}", note) for note in plan["notes"])


@slow
def test_a_loop_that_waits_with_no_setting_or_no_cpu_gets_a_note_and_no_further_trial(plain):
    write(plain, **slow_loading())
    path = plain.root / "train.py"
    path.write_text(path.read_text().replace("time.sleep(0.004)", "sum(range(400_000))"))
    one_cpu = json.loads(
        plain.launch("train.py", *LIMIT, "--json", env={"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "1"}).out
    )
    assert len(one_cpu["trials"]) == 1 and any("give the job more CPUs" in note for note in one_cpu["notes"])
    path.write_text(re.sub(r'.*"--workers".*', "", path.read_text()).replace("args.workers", "0"))
    plan = plain.plan("train.py", *LIMIT)
    assert len(plan["trials"]) == 1 and any("give the DataLoader num_workers=" in note for note in plan["notes"])


@slow
def test_workers_that_wait_for_a_file_system_need_no_cpu_each(plain):
    write(plain, **slow_loading() | {"step": "time.sleep(0.004)"})
    plan = plain.plan("train.py", "--memory-limit", "4GiB", env={"SLURM_JOB_ID": "1", "SLURM_CPUS_ON_NODE": "2"})
    assert [switch["value"] >= 2 for switch in plan["switches"]] == [True]


@slow
@pytest.mark.parametrize("kind", ["Dataset", "IterableDataset"])
def test_a_wait_that_prefetched_batches_hide_in_a_trial_is_found(plain, kind):
    # The workers make a batch every 70 ms for a step of 40 ms, so their 80 prefetched batches last for 186 steps.
    setup = f"""
        class Slow(torch.utils.data.{kind}):
            def __len__(self): return 8000
            def __iter__(self): return map(self.__getitem__, range(8000))
            def __getitem__(self, index):
                time.sleep(0.0175 if torch.utils.data.get_worker_info() else 0)
                return rows[index % 256]
        data, pauses = Slow(), [6]  # The first step lets the workers fill their queue.
    """
    step = "time.sleep(pauses.pop() if pauses else 0.04)"
    write(plain, setup=setup, step=step, clock="", loading="num_workers=2, prefetch_factor=40")
    assert any("waits for data" in note for note in plain.plan("train.py", *LIMIT)["notes"])


@slow
@pytest.mark.parametrize(
    ("workers", "other_draws", "share"),
    [(1, 0, "50%"), (3, 0, None), (3, 5, None), (0.0, 0, "67%")],
    ids=["too few", "enough", "enough, beside another loader", "none, as a float"],
)
def test_the_wait_for_data_is_what_the_workers_cannot_make_in_a_step(plain, workers, other_draws, share):
    # A step takes 8 ms, and a worker makes a batch in 16 ms.
    setup = f"""
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 8000
            def __getitem__(self, index): return time.sleep(0.002) or rows[index % 256]
        data, others = Slow(), []
        def draw_others():
            others[:] = others or [iter(DataLoader(torch.zeros(80_000, 4), 8))]
            return sum(next(others[0]).mean() for _ in range({other_draws}))
    """
    step = "time.sleep(0.007); x = x + draw_others()" if other_draws else "time.sleep(0.007)"
    write(plain, setup=setup, step=step, loading=f"num_workers={workers}")
    notes = " ".join(plain.plan("train.py", *LIMIT)["notes"])
    assert re.findall(r"waits for data (\d+%)", notes) == ([share] if share else [])


@slow
def test_a_dataset_that_caches_its_samples_gets_no_workers(plain):
    slots = slow_loading()
    slots["setup"] += "    import functools; Slow.__getitem__ = functools.cache(Slow.__getitem__)"
    slots["setup"] += "\n    Slow.__len__ = lambda self: 80_000"
    plan = plan_of(plain, **slots)
    assert plan["switches"] == [] and any("keeps what it has read" in note for note in plan["notes"])


@slow
def test_workers_that_run_the_host_out_of_memory_are_lowered(plain):
    setup = """
        class Hungry(torch.utils.data.Dataset):
            def __len__(self): return 256
            def __getitem__(self, index):
                if torch.utils.data.get_worker_info() and not hasattr(self, "held"): self.held = torch.ones(60_000_000)
                return rows[index]
        data = Hungry()
    """
    write(plain, setup=setup)
    plan = plain.plan("train.py", "--memory-limit", "1250MiB", "--", "--workers", 4)
    assert (plan["batch_size"], script_args(plan)) == (8, ["--workers", "2"])


@slow
def test_checkpointing_that_later_work_needs_stays(plain):
    later = "if not is_on and next(steps) == 20: raise torch.OutOfMemoryError('out of memory')"
    plan = plan_of(plain, ON, setup="steps = iter(range(10**6))", step=later)
    assert (plan["batch_size"], plan["switches"]) == (8, [])


@slow
def test_checkpointing_that_does_not_save_enough_stays_off(plain):
    plan = plan_of(plain, "--room", 4, options=LR, step="if len(x) > 6: raise torch.OutOfMemoryError('out of memory')")
    assert (plan["batch_size"], plan["switches"]) == (4, [])


@slow
@pytest.mark.parametrize(
    ("parse", "typed"),
    [
        (
            """
                import click
                options = [click.Option(["--act-ckpt/--no-act-ckpt"], default=True)]
                is_on = click.Command("", params=options).make_context("", own).params["act_ckpt"]
            """,
            "--no-act-ckpt",
        ),
        (
            """
                import tyro
                def main(act_ckpt: bool = True):
                    return act_ckpt
                is_on = tyro.cli(main, args=own)
            """,
            "--no-act-ckpt",
        ),
        (
            """
                import dataclasses, omegaconf, transformers
                Args = dataclasses.make_dataclass("Args", [("act_ckpt", bool, True)])
                config = omegaconf.OmegaConf.create({"other": 1})
                config.merge_with_dotlist(own)
                is_on = transformers.HfArgumentParser(Args).parse_dict(dict(config), True)[0].act_ckpt
            """,
            "act_ckpt=False",
        ),
    ],
    ids=["click", "a function of tyro's", "a dot list for HfArgumentParser"],
)
def test_a_switch_in_another_parser(plain, parse, typed):
    own = "own = sys.argv[1:]; parser.parse_args = lambda parse=parser.parse_args: parse([])"
    assert script_args(plan_of(plain, options=own, setup=parse)) == [typed]
