"""What users stored with a release still opens. Releases wrote the files in tests/stored, and 0.1.0 these names."""

import json
import shutil
from dataclasses import fields

import pytest

from autobs.cli import command_line, settings
from autobs.core.report import Report
from autobs.core.scaling import LrScaling
from autobs.launch.backends.torchrun import Torchrun
from autobs.launch.job import Invocation, find_job
from autobs.launch.plans import plan_file, store
from autobs.planning.diagnostics.progress import Progress
from autobs.planning.options import Options
from autobs.planning.trials.trial import Trial
from support import STORED_PLAN


def holds(new, old):
    """Whether `new` is `old` with further keys, at any depth."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return all(holds(*pair) for pair in zip(new, old, strict=True))
    return new == old


@pytest.mark.parametrize("suffix", ["", "-second-release", "-third-release"])
def test_a_plan_opens_whole(suffix):
    path = STORED_PLAN.with_name(f"plan-version-1{suffix}.json")
    stored = json.loads(path.read_text())
    stored.pop("private", None)  # These are a release's notes to itself, which the manual does not describe.
    assert holds(plan_file.read(path).to_dict(), stored)


def test_a_plan_with_switches_is_launched_as_it_was_stored(plain):
    shutil.copy(STORED_PLAN.with_name("train_with_loader.py"), plain.root)
    path = shutil.copy(STORED_PLAN.with_name("plan-version-1-third-release.json"), plain.root / "plan.json")
    text = path.read_text()
    del plain.env["OMP_NUM_THREADS"]  # The plan was made without it, so trials would check the plan first.
    stored, plan = json.loads(text), plain.plan("train_with_loader.py", "--plan", "plan.json")
    assert plan["command"][-4:] == ["--batch-size=16", "--lr=0.014142136", "--max-steps=1000", "--workers=1"]
    assert all(holds(plan[key], stored[key]) for key in ("switches", "trials", "env"))
    assert path.read_text() == text


def test_a_settings_file_opens_whole():
    path = STORED_PLAN.with_name("settings-0.1.0.toml")
    options = settings.gather({"--settings": [str(path)]}, {}).options
    assert (options.goal, options.lr_scaling, options.memory_limit) == ("same-global", LrScaling.LINEAR, 2**32)
    assert (options.lr_arg, options.keep, options.dry_run) == (("--lr",), (str(path.with_name("data")),), True)
    at_default = {field.name for field in fields(Options) if getattr(options, field.name) == field.default}
    assert at_default == {
        "allow_host",
        "fast_math",
        "recipe_gpus",
        "json",
        "explain",
        "no_overlayfs",
        "no_switches",
        "default_total_steps",
        "scale_schedule",
    }


@pytest.mark.parametrize(
    ("words", "requeued", "resumed"),
    [
        ("/dev/null --nproc 2", "d72c174f7184f53ec1e12c0da95bc8ab", "41d57147ac1b9f4e580bff2d71942300"),
        ("/dev/null --nproc 2 --goal largest", "d72c174f7184f53ec1e12c0da95bc8ab", "41d57147ac1b9f4e580bff2d71942300"),
        (
            "-m this --nproc 2 --goal fastest --lr-scaling linear --lr-arg lr --max-batch-size 32 --trial-timeout 9 "
            "--explain -- --epochs 3",
            "7b5b18c3cb09cd29d9df61836bb397ac",
            "a62747984a152b980f24e4f7f95ac7dc",
        ),
    ],
    ids=["a script", "the old default goal", "a module with options"],
)
def test_a_requeued_or_resumed_job_finds_its_plan(words, requeued, resumed, tmp_path, monkeypatch):
    slurm = {"JOB_ID": "77", "CLUSTER_NAME": "c", "ARRAY_TASK_ID": "3", "RESTART_COUNT": "1"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.chdir("/")  # The names depend on the working folder.
    for path in (tmp_path / f"autobs/jobs/{requeued}.json", tmp_path / f"autobs/commands/{resumed}.json"):
        path.parent.mkdir(parents=True)
        shutil.copy(STORED_PLAN, path)
    line = command_line.parse(words.split())
    options = settings.gather(line.options, {}).options
    job = find_job(Invocation(line.script, line.args, options, Torchrun.with_options(line.torchrun)), count_gpus=None)
    assert store.find(job, Progress()).plan.batch_size == 32
    assert store.find_resumed(job, [Trial(None, Report.of(resumed=True))], Progress()).plan.batch_size == 32
