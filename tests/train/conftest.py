import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAMS = Path(__file__).parent / "programs"


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture
def exhaust_memory():
    """Draws the allocator's real error, with a request that no address space can hold."""
    return lambda: torch.empty(2**59, dtype=torch.uint8)


@pytest.fixture
def small_gpu():
    """Caps the allocator at 256 MiB more than is in use."""
    torch.nn.Linear(8, 8).cuda()(torch.ones(8, 8).cuda()).sum().backward()  # cuBLAS takes its workspaces.
    torch.cuda.empty_cache()
    cap = torch.cuda.memory_reserved() + 256 * 2**20
    torch.cuda.set_per_process_memory_fraction(cap / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(scope="session")
def run_program():
    """Runs a file of programs/, under torchrun if it is given ranks. A deadlock ends in the timeout."""

    def run(name, *args, ranks=0):
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher = [*torchrun, f"--nproc-per-node={ranks}"] if ranks else []
        command = [sys.executable, *launcher, str(PROGRAMS / name), *map(str, args)]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        with subprocess.Popen(command, env=environment, **pipes) as process:
            try:
                output, _ = process.communicate(timeout=300)
            finally:
                process.terminate()  # Unlike a kill, this lets torchrun end its workers.
        assert process.returncode == 0, output
        return output

    return run


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """The helpers collect garbage after each failure, which is slow once earlier tests have imported much."""
    gc.freeze()
    yield
    gc.unfreeze()
