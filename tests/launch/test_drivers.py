"""Stand-ins for drivers and kernels that are not here. Each behaves as its source says."""

import os
import sys
import textwrap
import types

import psutil
import pytest
import torch

from autobs.core.protocol import Limits
from autobs.launch.clusters import slurm
from autobs.launch.system import gpus
from autobs.launch.system.processes import ProcessTree
from autobs.launch.trials import caches
from autobs.probe.memory import gpu_meter, host_meter
from autobs.probe.server import gpus as listing
from support import UP_TO_32, outcomes

GIB = 2**30
NVML = """
    import types

    class NVMLError(Exception): pass
    def nvmlInit(): pass
    def nvmlShutdown(): pass
    def nvmlDeviceGetCount(): return 3
    def nvmlDeviceGetHandleByIndex(index): return index
    def nvmlDeviceGetName(index): return ["T4", "A100", "GB10"][index]
    def nvmlDeviceGetUUID(index): return f"GPU-{index}abc"
    def nvmlDeviceGetHandleByUUID(name):
        if not name.startswith("MIG-"): raise NVMLError
        return 1
    def nvmlDeviceGetMemoryInfo(index):
        if index == 2: raise NVMLError  # An integrated GPU has no such query.
        return types.SimpleNamespace(total=index + 1, free=70)
"""


@pytest.fixture
def nvml(project, monkeypatch):
    module = types.ModuleType("pynvml")
    exec(project.write("driver/pynvml.py", NVML).read_text(), vars(module))
    monkeypatch.setitem(sys.modules, "pynvml", module)


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        ("1", ("A100 2",)),
        ("2,0", ("GB10 0", "T4 1")),
        ("GPU-1a", ("A100 2",)),
        ("0,7,1", ("T4 1",)),
        ("", ()),
        ("-1", ()),
    ],
)
def test_the_likely_gpus_are_the_visible_ones(nvml, monkeypatch, visible, names):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert gpus.likely_gpus.__wrapped__() == names


def test_under_mig_the_devices_are_counted_once_cuda_has_started(nvml, monkeypatch):
    started = []
    backend = types.SimpleNamespace(
        init=lambda: started.append(True),
        device_count=lambda: 1 if started else 8,
        get_device_properties=lambda index: types.SimpleNamespace(uuid="slice", total_memory=100),
        mem_get_info=None,
    )
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch, "get_device_module", lambda _: backend)
    assert [(gpu.nvml_name, gpu.used_bytes) for gpu in listing.find()] == [("MIG-slice", 30)]


@pytest.mark.slow
def test_the_driver_starts_with_its_privileges_and_an_unused_gpu_is_warned_of(project, nvml):
    source = """
        #include <stdio.h>
        #include <sys/prctl.h>
        int cuInit(unsigned flags) {
            FILE *file = fopen("no_new_privs", "w");
            return fprintf(file, "%d", prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0)), fclose(file), 100;
        }
    """
    project.run("gcc", "-shared", "-fPIC", "-o", "driver/libcuda.so.1", project.write("driver/cuda.c", source))
    as_after_a_boot = """
        import os
        exists = os.path.exists
        os.path.exists = lambda path: path != "/dev/nvidia-uvm" and exists(path)
    """
    project.write("driver/sitecustomize.py", as_after_a_boot)
    project.toy()
    folder = str(project.root / "driver")
    env = {"PYTHONPATH": folder, "LD_LIBRARY_PATH": folder, "CUDA_VISIBLE_DEVICES": "0"}
    (warning,) = project.plan("train.py", "--goal", "fit", "--no-overlayfs", env=env)["warnings"]
    assert "the driver lists a GPU but torch finds none" in warning
    assert (project.root / "no_new_privs").read_text() == "0"


def test_an_integrated_gpu_may_take_the_page_cache(monkeypatch):
    counts = {"all": {"current": GIB, "peak": GIB}}
    backend = types.SimpleNamespace(
        get_device_properties=lambda _: types.SimpleNamespace(name="GB10", is_integrated=1),
        mem_get_info=lambda _: (GIB // 2, 100 * GIB),
        memory_stats_as_nested_dict=lambda _: {"allocated_bytes": counts, "reserved_bytes": counts},
    )
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(available=95 * GIB))
    monkeypatch.setattr(gpu_meter.patching, "missing", [])
    memory = gpu_meter._Gpu(backend, 0, Limits(GIB, GIB)).measure(resting=False, is_autotuning=False)
    assert (memory.peak_bytes, memory.budget_bytes) == (5 * GIB, 95 * GIB)


def test_gvisors_files_are_enough(monkeypatch, tmp_path):
    (status := tmp_path / "status").write_text("Name:\tpython\nVmSize:\t900 kB\nVmRSS:\t500 kB\nVmData:\t700 kB\n")
    monkeypatch.setattr(host_meter, "open", lambda _: status.open(), raising=False)
    assert host_meter.status()["VmHWM"] >= 500 * 1024

    def io_counters(_):
        raise ValueError("b'rchar' field was not found in /proc/1/io")

    monkeypatch.setattr(psutil.Process, "io_counters", io_counters)
    assert ProcessTree(os.getpid()).was_busy()


@pytest.mark.parametrize(
    ("device", "folders"),
    [("kfd", {".config/miopen", ".cache/miopen", ".triton"}), ("dxg", {".triton", ".nv"}), ("dri", {".triton"})],
)
def test_each_vendors_compiler_caches_stay_open(monkeypatch, tmp_path, device, folders):
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "MIOPEN_CUSTOM_CACHE_DIR": f"{tmp_path}/miopen-7"})
    monkeypatch.setattr(caches, "_has_device", lambda *names: device in names)
    assert {str(tmp_path / name) for name in (*folders, "miopen-7")} <= set(caches.of_compilers(()))


def test_only_a_new_file_of_miopens_is_progress(tmp_path):
    for name in ("miopen", "triton"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "kernel").touch()
        os.utime(tmp_path / name / "kernel", (100, 100))
    assert caches.miopen_has_written([f"{tmp_path}/miopen"], since=99)
    assert not caches.miopen_has_written([f"{tmp_path}/miopen"], since=101)


def test_the_launcher_waits_until_a_dead_trials_memory_is_back():
    readings = [9 * GIB, 9 * GIB, 4 * GIB, GIB, GIB]
    gpus.await_release(lambda: readings.pop(0), before=GIB, pulse=list)
    assert readings == [GIB]


@pytest.mark.parametrize(
    ("params", "kills"),
    [("OverMemoryKill", True), ("NoOverMemoryKill", False), ("UsePss,OverMemoryKill", False), ("", False)],
)
def test_slurm_counts_shared_pages_only_where_it_kills_by_them(tmp_path, monkeypatch, params, kills):
    (tmp_path / "slurm.conf").write_text(f"#JobAcctGatherParams=OverMemoryKill\nJobAcctGatherParams={params}\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert slurm.describe({"SLURM_CONF": str(tmp_path / "slurm.conf")}).kills_by_resident_memory() == kills


@pytest.mark.slow
def test_the_shared_pages_of_many_workers_count_once(project):
    step = """
        import time
        time.sleep(0.1)
    """
    project.toy(loader="loader = DataLoader(dataset[:64], size, num_workers=8)", step=step)
    env = {"SLURM_JOB_ID": "7", "SLURM_MEM_PER_NODE": "2000", "SLURM_CONF": os.devnull}
    assert outcomes(project.plan("train.py", "--goal", "fit", env=env)) == [(8, "fits")]


@pytest.mark.slow
def test_a_device_error_above_a_size_that_passed_bounds_the_search(project):
    project.toy(step="if size > 20: raise RuntimeError('CUDA error: an illegal memory access was encountered')")
    assert project.plan("train.py", *UP_TO_32, "--multiple-of", 8)["batch_size"] == 16


@pytest.mark.slow
def test_the_ranks_can_take_each_others_descriptors(project, sandbox):
    setup = """
        both = [None, None]
        dist.all_gather_object(both, (os.getpid(), ctypes.CDLL(None).memfd_create(b"buffer", 0)))
        os.open("/proc/{}/fd/{}".format(*both[1 - rank]), os.O_RDWR)
    """
    project.toy(top="import ctypes", setup=setup)  # Some builds of Python have no os.memfd_create.
    assert outcomes(project.plan("train.py", "--nproc", 2, "--goal", "fit")) == [(8, "fits")]


@pytest.mark.slow
def test_the_ranks_wait_for_one_that_is_slow_alone(project):
    patience = "sys.modules['autobs.probe.phases.any_rank']._PATIENCE_SECONDS = 0.2"
    # With no gradients to share, nothing else keeps the ranks together, as with NCCL.
    setup = f"{patience}\nmodel, counter = network, dist.distributed_c10d._get_default_store()"
    step = """
        counter.add(f"steps of {rank}", 1)
        if step == 1:  # Both ranks have shown by now that they train, however late one of them started.
            dist.barrier()
        if rank == 0 and step == 20:  # The ranks vote after each of these steps, but not in every phase.
            time.sleep(2)
            assert counter.add("steps of 1", 0) <= 21
    """
    project.toy(top="import sys, time", setup=setup, step=step)
    plan = project.plan("train.py", "--nproc", 2, "--goal", "fit")
    assert outcomes(plan) == [(8, "fits")] and plan["warnings"] == []


@pytest.mark.slow
def test_trials_are_bound_as_torchrun_would_bind_them(project, library):
    shelf = """
        from torch.numa import binding
        import os
        CPU = max(os.sched_getaffinity(0))
        binding._get_logical_cpus_to_bind_to = lambda gpu_index, numa_options: {CPU}
    """
    library(textwrap.dedent(shelf))
    project.toy(top="import shelf", setup="assert os.sched_getaffinity(0) == {shelf.CPU}")
    assert project.plan("--numa-binding", "node", "--goal", "fit", "train.py")["warnings"] == []
