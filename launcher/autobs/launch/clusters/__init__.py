"""Where the job runs. A new kind of cluster is one file here, with a function `detect` that returns a `Cluster`."""

import importlib
import os
import pkgutil
from collections.abc import Mapping


class Cluster:
    """What a scheduler says about the job. This class itself is the local machine, which has none."""

    sends_warnings = False  # It signals every process with SIGUSR1 or SIGUSR2 before it preempts the job.

    @property
    def nodes(self) -> int:
        return 1

    @property
    def node_rank(self) -> int | None:
        """This node's place among them, if the scheduler started the launcher on each."""
        return None

    @property
    def tasks(self) -> int:
        """How many launchers the scheduler has started, on all nodes."""
        return self.nodes

    @property
    def task_rank(self) -> int | None:
        return self.node_rank

    @property
    def gpus(self) -> int | None:
        """How many the job has on this node."""
        return None

    @property
    def cpus(self) -> int | None:
        """How many each launcher has."""
        return None

    @property
    def memory_bytes(self) -> int | None:
        """The job's host memory on this node."""
        return None

    @property
    def kills_by_resident_memory(self) -> bool:
        """Whether it adds up the processes' resident memory, shared pages and all, and kills a job above its limit."""
        return False

    @property
    def seconds_left(self) -> float | None:
        """Until the job's time limit."""
        return None

    @property
    def job_key(self) -> tuple[str, ...] | None:
        """Names the job, and stays the same when it is requeued."""
        return None

    @property
    def start_id(self) -> str | None:
        """Names this one start of the launcher, and is the same on all its nodes."""
        return None

    @property
    def restarts(self) -> int:
        return 0

    def host(self, node_rank: int) -> str | None:
        return None

    def check(self, nodes: int) -> None:
        """Raise UsageError if the launcher was started in a way that cannot run on this many nodes."""


def find_cluster(environ: Mapping[str, str] = os.environ) -> Cluster:
    modules = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
    return next(filter(None, (module.detect(environ) for module in modules)), Cluster())
