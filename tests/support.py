"""A user's folder and home, in which tests run the real command."""

import contextlib
import functools
import json
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

import zygote

REPOSITORY = Path(__file__).parent.parent
LAUNCH = str(Path(sys.executable).with_name("autobs-launch"))
PATIENCE_SECONDS = 900  # Only a hang comes near it. The self-test takes over 300 s on two busy cores.
UP_TO_32 = ("--max-batch-size", 32)
LARGEST = "--goal=largest"
# Slots of the toy script for an accumulation of 4, which the default goal trades for a batch size of 32.
ACCUMULATES = {
    "options": "parser.add_argument('--accum', type=int, default=4)",
    "settings": "size, lr, accum = args.batch_size, args.lr, args.accum",
}
STORED_PLAN = REPOSITORY / "tests/stored/plan-version-1.json"  # Never regenerate it: later releases must read it.
# A clock on which a backward pass takes 1 ms at any size, as on a starved GPU, and a sleep takes just its time.
# With it, what a test's trials measure does not depend on the machine's load.
_CLOCK = """
import threading as _threading, time as _time, torch as _torch
_now = [1.0]
def _advancing(function, seconds):
    def advance_and_call(*args, **options):
        if _threading.current_thread() is _threading.main_thread():  # A progress bar sleeps in a thread.
            _now[0] += seconds(*args)
        return function(*args, **options)
    return advance_and_call
_time.perf_counter = lambda: _now[0]
_time.sleep = _advancing(_time.sleep, lambda seconds: seconds)
_torch.Tensor.backward = _advancing(_torch.Tensor.backward, lambda *_: 0.001)
"""
STEADY_CLOCK = f"exec({_CLOCK!r}, {{}})"  # With no source, its sum is not taken for a schedule of the script's.
_NOT_INHERITED = ("AUTOBS_", "ADAPTIVE_", "XDG_", "PET_", "SLURM_JOB", "HF_HOME", "NO_COLOR", "TORCH_CPP")


@dataclass
class Done:
    status: int
    out: str
    err: str

    @property
    def runs(self):
        """What each rank of the real run saw."""
        return sorted(map(json.loads, re.findall(r"RESULT (\{.*\})", self.out)), key=lambda run: run["rank"])

    @property
    def command(self):
        return re.findall(r"command: +(.*)", self.err)[-1]


class Project:
    def __init__(self, folder, temp):
        self.root, self.home, self.temp = folder / "work", folder / "home", temp
        self.root.mkdir()
        self.home.mkdir()
        self.spawned, self.python = [], sys.executable
        self.uses_zygote = True
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        self.env |= {"HOME": str(self.home), "TMPDIR": str(temp), "CUDA_VISIBLE_DEVICES": ""}
        self.env.setdefault("SLURM_CONF", os.devnull)  # Without it, SLURM's programs would ask DNS for a cluster.
        self.env["AUTOBS_GOAL"] = "largest"  # Most tests are of the search for memory, and their runs are short.
        self.env |= {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def toy(self, name="train.py", **slots):
        def fill(line):
            code = slots.pop(line["slot"], None)
            return line[0] if code is None else textwrap.indent(textwrap.dedent(code).strip("\n"), line["indent"])

        slots.setdefault("clock", STEADY_CLOCK)
        source = Path(__file__).with_name("toy.py").read_text()
        source = re.sub(r"^(?P<indent> *).*# <(?P<slot>\w+)>$", fill, source, flags=re.MULTILINE)
        assert not slots
        return self.write(name, source)

    def spawn(self, *command, env=None, **options):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        words = list(map(str, command))
        options = pipes | options | {"cwd": self.root, "env": self.env | (env or {})}
        if words[0] == LAUNCH and self.uses_zygote and zygote.can_stand_in(options):
            process = zygote.popen(words, **options)
        else:
            process = subprocess.Popen(words, **options)
        self.spawned.append(process)
        return process

    def start(self, *args, **options):
        return self.spawn(LAUNCH, *args, **options)

    def run(self, *command, status=0, **options):
        return finish(self.spawn(*command, **options), status)

    def launch(self, *args, **options):
        return self.run(LAUNCH, *args, **options)

    def plan(self, *args, **options):
        return json.loads(self.launch(*args, env={"AUTOBS_JSON": "1"} | options.pop("env", {}), **options).out)

    def error(self, *args, status=1, **options):
        done = self.launch(*args, status=status, **options)
        assert not done.runs
        assert "autobs/" not in "".join(re.findall(r'File ".*"', done.err)), "our own traceback"
        assert "hint: " in done.err
        return done.err

    def processes(self):
        """All that this project has started and that still runs, known by its home or its folder."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.home) or process.cwd() == str(self.root):
                    found.append(process)
        return found

    def scratch(self):
        return list(self.temp.glob("autobs-*"))

    def files(self):
        paths = (path for path in self.root.rglob("*"))
        return {str(path.relative_to(self.root)): path.is_file() and path.read_bytes() for path in paths}


def finish(process, status=0):
    out, err = process.communicate(timeout=PATIENCE_SECONDS)
    assert status is None or process.returncode == status, f"exit status {process.returncode}\n{out}\n{err}"
    return Done(process.returncode, out, err)


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS / 3
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def outcomes(plan):
    return [(trial["batch_size"], trial["outcome"]) for trial in plan["trials"]]


def script_args(plan):
    return plan["command"][plan["command"].index("--") + 2 :]


@functools.cache
def can_mount():
    """Asks the system's own tools, so that a fault in our check cannot skip the tests."""
    with tempfile.TemporaryDirectory() as folder:
        mount = "mkdir l u w && mount -t overlay -o lowerdir=l,upperdir=u,workdir=w,userxattr o l && chmod 700 w/work"
        return (
            subprocess.run(f"unshare -Urm sh -c '{mount}'", shell=True, cwd=folder, capture_output=True).returncode == 0
        )
