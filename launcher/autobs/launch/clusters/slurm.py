"""What SLURM's variables say about this job."""

import contextlib
import itertools
import os
import re
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

from autobs.core.errors import UsageError
from autobs.core.units import MIB
from autobs.launch.clusters import Cluster

_SQUEUE_SECONDS = 2
_VISIBLE_GPUS = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_FIRST_SPECIAL_STEP = 2**32 - 16  # The batch script and salloc's shell have such ids.


@dataclass(frozen=True)
class Slurm(Cluster):
    """A SLURM job, as its variables describe it."""

    environ: Mapping[str, str]
    sends_warnings = True

    def _text(self, name: str) -> str:
        return self.environ.get(f"SLURM_{name}", "").strip()

    def _number(self, name: str) -> int | None:
        if not (text := self._text(name)):
            return None
        if not text.isdecimal() or len(text) > 18:
            raise UsageError(f"SLURM_{name} cannot be {text[:80]!r}", "unset it, and let SLURM set it")
        return int(text)

    @property
    def is_stale(self) -> bool:
        """Whether the variables came along to another machine, as they do into a saved environment."""
        task, node = self._number("TASK_PID"), self.environ.get("SLURMD_NODENAME", "")
        ancestors = [os.getpid(), *(parent.pid for parent in psutil.Process().parents())]
        is_here = node.partition(".")[0] == socket.gethostname().partition(".")[0]
        return bool(task and node) and task not in ancestors and not is_here

    @property
    def job_key(self) -> tuple[str, ...]:
        return self._text("CLUSTER_NAME"), self._text("JOB_ID"), self._text("ARRAY_TASK_ID")

    @property
    def start_id(self) -> str:
        return f"{self._text('JOB_ID')}.{self._text('STEP_ID')}.{self.restarts}"

    @property
    def restarts(self) -> int:
        return self._number("RESTART_COUNT") or 0

    @property
    def in_step(self) -> bool:
        """Whether srun started this on each node. A shell from `srun --pty` runs on one only."""
        is_shell = (self._text("PTY_PORT") and self._has_a_terminal) or (
            self._number("STEP_ID") or 0
        ) >= _FIRST_SPECIAL_STEP
        return bool(self._text("STEP_NODELIST")) and not is_shell

    @property
    def _has_a_terminal(self) -> bool:
        """A step that is started from such a shell inherits its variables, but its tasks have no terminal."""
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(self._number("TASK_PID")).terminal())
        return bool(psutil.Process().terminal())

    @property
    def nodes(self) -> int:
        in_step = self.in_step and self._number("STEP_NUM_NODES")
        return in_step or self._number("JOB_NUM_NODES") or self._number("NNODES") or 1

    @property
    def tasks(self) -> int:
        return (self._number("STEP_NUM_TASKS") or self._number("NTASKS") or self.nodes) if self.in_step else 1

    @property
    def node_rank(self) -> int | None:
        return (self._number("NODEID") or 0) if self.in_step else None

    @property
    def task_rank(self) -> int | None:
        return (self._number("PROCID") or 0) if self.in_step else None

    def host(self, node_rank: int) -> str | None:
        names = re.findall(r"(?:[^,[]|\[[^]]*])+", self._text("STEP_NODELIST"))
        return next(itertools.islice(itertools.chain(*map(_expand, names)), node_rank, None), None)

    @property
    def gpus(self) -> int | None:
        """The user may have narrowed them. SLURM's own setting of these variables lists them all."""
        lists = (self.environ[name] for name in _VISIBLE_GPUS if name in self.environ)
        return (
            min((self._number("GPUS_ON_NODE") or 0, *(len(re.findall(r"(?:^|,)\s*\w", each)) for each in lists)))
            or None
        )

    @property
    def cpus(self) -> int | None:
        return (self._number("CPUS_ON_NODE") or 0) * self.nodes // max(self.tasks, self.nodes) or None

    @property
    def memory_bytes(self) -> int | None:
        shares = {"NODE": 1, "CPU": self._number("CPUS_ON_NODE") or 1, "GPU": self._number("GPUS_ON_NODE") or 1}
        amounts = [each * count for unit, count in shares.items() if (each := self._number(f"MEM_PER_{unit}"))]
        return min(amounts) * MIB if amounts else None

    @property
    def seconds_left(self) -> float | None:
        """SLURM sets the variable from version 23.02 on. Before that only squeue tells, if it is there and answers."""
        if (end := self._text("JOB_END_TIME")).isdecimal():
            return max(int(end) - time.time(), 0)
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            ask = ("squeue", "--noheader", "--format=%L", f"--jobs={self._text('JOB_ID')}")
            answer = subprocess.check_output(ask, stderr=subprocess.DEVNULL, text=True, timeout=_SQUEUE_SECONDS)
            if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", answer.strip()):
                return sum(
                    int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True)
                )
        return None

    @property
    def kills_by_resident_memory(self) -> bool:
        """SLURM does so only under the option OverMemoryKill. A container may have its file and no scontrol."""
        config = ""
        with contextlib.suppress(OSError):
            config = Path(self._text("CONF") or "/etc/slurm/slurm.conf").read_text(errors="replace")
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            config = subprocess.check_output(
                ("scontrol", "show", "config"), stderr=subprocess.DEVNULL, text=True, timeout=10
            )
        params = "".join(re.findall(r"(?m)^\s*jobacctgatherparams\s*=([^#\n]*)", config.lower()))
        return bool(re.search(r"\bovermemorykill", params) and not re.search("usepss|noshare", params))

    def check(self, nodes: int) -> None:
        if self.in_step and self.tasks > self.nodes:
            raise UsageError(
                f"srun started {self.tasks} tasks on {self.nodes} node(s), but autobs-launch starts the ranks itself",
                "ask for one task on each node:  #SBATCH --ntasks-per-node=1\n"
                "or, if the script expects a task for each GPU:  srun autobs-launch python SCRIPT …",
            )
        if nodes > 1 and not self.in_step:
            raise UsageError(
                f"the job has {nodes} nodes, but this runs on one of them alone",
                "start it on each:  srun --ntasks-per-node=1 autobs-launch ...\nor use only this node with --nnodes 1",
            )
        if nodes > self.nodes:
            raise UsageError(f"--nnodes is {nodes}, but srun started {self.nodes}", "drop --nnodes")


def _expand(name: str) -> Iterator[str]:
    """Lists keep their order and padding: `rack[1-2]-n[03,01]` starts with `rack1-n03`."""
    if not (match := re.fullmatch(r"([^[]*)\[(\d[\d,-]*)](.*)", name)):
        yield name
        return
    for low, high in re.findall(r"(\d+)(?:-(\d+))?", match[2]):
        for number in range(int(low), int(high or low) + 1):
            yield from (f"{match[1]}{number:0{len(low)}}{rest}" for rest in _expand(match[3]))


def detect(environ: Mapping[str, str]) -> Slurm | None:
    slurm = Slurm(environ)
    return slurm if environ.get("SLURM_JOB_ID") and not slurm.is_stale else None
