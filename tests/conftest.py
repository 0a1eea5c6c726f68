import contextlib
import os
import signal
import subprocess
import sysconfig
import tempfile
from pathlib import Path

import psutil
import pytest
from hypothesis import settings

pytest.register_assert_rewrite("support")

from support import Project, can_mount  # noqa: E402

os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # The store warns of each connection.
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job passes it on as ignored.
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=300)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slurm") and not os.environ.get("SLURM_CONF"):
        pytest.skip("SLURM_CONF names no cluster")
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("there is no CUDA GPU")


@pytest.fixture
def project(tmp_path, request):
    # pytest's own folders are too long for the sockets of loader workers.
    with tempfile.TemporaryDirectory() as temp:
        project = Project(tmp_path, Path(temp))
        is_on_real_gpus = request.node.get_closest_marker("gpu") and "PHANTOM_GPUS" not in os.environ
        if is_on_real_gpus or any(map(request.node.get_closest_marker, ("cold", "slurm"))):
            project.uses_zygote = False
        yield project
        for process in project.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        for unread in (each for each in project.spawned if each.stderr and not each.stderr.closed):
            with contextlib.suppress(subprocess.TimeoutExpired):  # It may be why another process hung.
                print(unread.args, unread.communicate(timeout=5)[1])


@pytest.fixture
def plain(project):
    """A project whose launches have no goal, as a new user's."""
    del project.env["AUTOBS_GOAL"]
    return project


@pytest.fixture
def library(project):
    """Installs `shelf` among the user's site packages. It counts its imports in a kept folder."""
    scheme = {"userbase": str(project.home / ".local")}
    folder = project.root / sysconfig.get_path("purelib", "posix_user", vars=scheme)
    folder.mkdir(parents=True)
    (project.root / "kept").mkdir()
    project.env |= {"PYTHONPATH": str(folder), "AUTOBS_KEEP": "kept"}

    def install(code=""):
        (folder / "shelf.py").write_text(f"import os\nprint(file=open('kept/shelf', 'a'), flush=True)\n{code}")

    return install


@pytest.fixture(params=["overlayfs", "redirect"])
def sandbox(request, project):
    """Runs a test with the kernel's overlayfs, and as in a container that forbids it."""
    if request.param == "redirect":
        project.env["AUTOBS_NO_OVERLAYFS"] = "1"
    elif not can_mount():
        pytest.skip("this system forbids overlayfs")
    return request.param
