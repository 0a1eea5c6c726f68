"""Commands that choose their Python on the way: conda, pyenv, uv and containers."""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import termios
from pathlib import Path

import pytest

from autobs.launch.backends.shell import lines_that_share_arguments
from support import LAUNCH, UP_TO_32

slow = pytest.mark.slow
# It stands still at once, since the tests are of the way to it. Importing torch would only take time.
TELLS = "import os, sys; sys.exit(f'in {sys.prefix} with' + ' a probe' * ('autobs.probe' in sys.modules))"
TRAINS = """
    import argparse, torch
    parser = argparse.ArgumentParser()
    parser.add_argument("--batch-size", type=int, default=8)
    model = torch.nn.Linear(4, 1)
    for batch in torch.utils.data.DataLoader(torch.randn(640, 4), parser.parse_args().batch_size):
        model(batch).mean().backward()
"""


def executable(project, name, text):
    project.write(name, f"#!/bin/bash\n{text}\n").chmod(0o755)
    return f"./{name}"


def environment(folder):
    """Another Python, which has this one's libraries."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages = next(folder.glob("lib/python*/site-packages"))
    (packages / "ours.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "conda-meta").mkdir()
    (folder / "conda-meta/history").touch()
    return folder


@slow
@pytest.mark.parametrize(
    "line",
    [
        'eval "$(micromamba shell hook -s bash)"; micromamba activate {new}; python tells.py',
        "PATH=${{PATH/old/new}} PYTHONPATH=. python tells.py",
        "micromamba run -p {new} python tells.py",
    ],
    ids=["activate", "in place, as conda itself does", "run"],
)
def test_conda_changes_the_python_of_a_trial_too(project, line):
    old, new = (environment(project.home / name) for name in ("old", "new"))
    project.write("tells.py", TELLS)
    script = executable(project, "run.sh", line.format(new=new))
    active = {"PATH": f"{old}/bin:{project.env['PATH']}", "CONDA_PREFIX": str(old), "CONDA_SHLVL": "1"}
    assert f"in {new} with a probe" in project.error(script, env=active)


def test_a_python_that_searches_the_path_again_as_pyenvs_system_does(project):
    real = environment(project.home / "system")
    executable(project, "shims/python", 'exec "$(PATH=${PATH//"${0%/*}":/} command -v python)" "$@"')
    project.write("tells.py", TELLS)
    path = f"{project.root}/shims:{real}/bin:{project.env['PATH']}"
    assert f"in {real} with a probe" in project.error("python", "tells.py", env={"PATH": path})


@slow
@pytest.mark.cold
def test_uv_run(project, sandbox):
    environment(project.root / ".venv")
    project.write("pyproject.toml", '[project]\nname = "run"\nversion = "1"\nrequires-python = ">=3.11"')
    project.write("train.py", TRAINS)
    project.env |= {"PATH": f"{Path(LAUNCH).parent}:{project.env['PATH']}", "UV_OFFLINE": "1"}
    project.run("uv", "sync")
    shutil.rmtree(project.home / ".cache/uv")
    before = project.files()
    assert project.plan("--goal", "fit", "uv", "run", "train.py")["batch_size"] == 8
    assert project.files() == before


@pytest.mark.parametrize(
    ("line", "hint"),
    [
        ("apptainer exec --nv run.sif python train.py", "apptainer exec --nv run.sif autobs-launch python train.py"),
        ("singularity run a.sif torchrun train.py", "singularity run a.sif autobs-launch torchrun train.py"),
        ("./run.sh", "enroot start box autobs-launch python 'my train.py'"),
    ],
)
def test_a_container_gets_the_line_with_the_launcher_inside(project, line, hint):
    for name in ("apptainer", "singularity", "enroot"):
        executable(project, f"bin/{name}", "exit 7")
    executable(project, "run.sh", "enroot start box python 'my train.py'")
    assert hint in project.error(*line.split(), env={"PATH": f"{project.root}/bin:{project.env['PATH']}"})


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('python a.py "$@"\npython b.py \\\n  "${@}"', [1, 3]),
        ('python prepare.py "$@" && python b.py $*', [1]),
        ('for seed in 1 2; do\n  python a.py --seed $seed "$@"\ndone', [2]),
        ('ARGS=("$@")\npython a.py "${ARGS[@]}"\npython b.py "${ARGS[@]}"', [2, 3]),
        ('if [ -n "$A" ]; then python a.py "$@"; fi\npython b.py "$@"', [1, 2]),
        ('echo "$@"\n# python old.py "$@"\npython a.py "$@"\npython export.py', []),
        ('if [ "$N" = 1 ]; then\n python a.py "$@"\nelif x; then exit\nelse\n torchrun a.py "$@"\nfi', []),
        ('case $1 in\n a) python a.py "$@";;\n *) python b.py "$@";;\nesac', []),
        ('if x; then\n python a.py "$@"\n exit\nfi\npython b.py "$@"', []),
        ('for word in "$@"; do echo $word; done\nuntil python a.py "$@"; do sleep 1; done', []),
    ],
)
def test_which_shell_scripts_pass_their_arguments_on_twice(text, lines):
    assert lines_that_share_arguments(text) == lines


@slow
@pytest.mark.cold
def test_a_second_training_never_gets_the_first_ones_numbers(project):
    project.write("train.py", TRAINS)
    script = executable(project, "run.sh", f'{sys.executable} train.py "$@"\n{sys.executable} train.py "$@"')
    assert "more than once (lines 2 and 3)" in project.error(*UP_TO_32, script)


@slow
@pytest.mark.cold
def test_nor_does_one_that_was_added_since_the_plan(project):
    project.write("train.py", TRAINS)
    line = f'{sys.executable} train.py "$@"\n'
    project.plan(*UP_TO_32, "--plan", "plan.json", executable(project, "run.sh", line))
    assert "more than once" in project.error(*UP_TO_32, "--plan", "plan.json", executable(project, "run.sh", 2 * line))


@slow
@pytest.mark.cold
def test_a_command_that_may_be_retried_can_read_the_terminal(project):
    project.write("train.py", TRAINS)
    script = executable(project, "run.sh", f'{sys.executable} train.py "$@"\nread -r answer; echo "got $answer"')
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"yes\n")
    as_in_a_shell = {"start_new_session": True, "preexec_fn": lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)}
    assert "got yes" in project.launch("--goal=fit", "--retry-on-oom=1", script, stdin=terminal, **as_in_a_shell).out
    os.close(keyboard)
    os.close(terminal)
