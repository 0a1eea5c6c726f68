"""The further shims that a command gets. Some refuse a program, and the others keep the probe in Python."""

import contextlib
import os
import shlex
import shutil
from pathlib import Path

from autobs.core.protocol import HELD_FILE
from autobs.probe import sandbox
from autobs.probe.network import programs, shims

# These hand their work to a daemon or another machine, which would run the whole job for real.
_REMOTE = (
    "docker", "podman", "nerdctl", "kubectl", "ssh", "pdsh", "srun", "salloc", "systemd-run", "tmux", "screen",
)  # fmt: skip
_SUBMITTERS = ("sbatch", "qsub", "bsub")  # These are only held back, since a job may submit its successor and go on.
_REFUSED_FILE = "refused"


def install(folder: Path) -> None:
    scripts = {
        name: f"echo {name} >{shlex.quote(str(folder / _REFUSED_FILE))}\nwhile sleep 60; do :; done"
        for name in filter(shutil.which, _REMOTE)
    }
    # Many shell scripts overwrite PYTHONPATH, through which the probe arrives.
    for name in _python_programs():
        if real := shutil.which(name):
            path = f"{shlex.quote(sandbox.SITE)}${{PYTHONPATH:+:$PYTHONPATH}}"
            scripts[name] = f'PYTHONPATH={path} exec {shlex.quote(os.path.abspath(real))} "$@"'
    shims.add(scripts)


def leaves_the_sandbox(program: str) -> bool:
    return os.path.basename(program) in (*_REMOTE, *_SUBMITTERS)


def refused(folder: Path) -> str:
    """The program that the command has tried to start, if any."""
    with contextlib.suppress(FileNotFoundError):
        return (folder / _REFUSED_FILE).read_text().strip()
    return ""


def submitted_with(folder: Path) -> str:
    """The program through which the command has tried to submit a job, if any."""
    held = (folder / HELD_FILE).read_text().split() if (folder / HELD_FILE).exists() else []
    return next((name for name in _SUBMITTERS if f"{name}/" in held), "")


def _python_programs() -> set[str]:
    """The interpreter, and the commands that packages have installed beside it."""
    names, python = {"python", "python3"}, shutil.which("python3")
    for path in Path(python).parent.iterdir() if python else ():
        with contextlib.suppress(OSError), path.open("rb") as file:
            start = file.read(1000)  # For a long path, installers start Python from a shell on the second line.
            names |= {path.name} if start.startswith(b"#!") and b"python" in b"".join(start.splitlines()[:2]) else set()
    return names - {*_REMOTE, *programs.RULES}
