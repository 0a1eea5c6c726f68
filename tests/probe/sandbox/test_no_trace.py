"""After the trials, it is as if they had never happened."""

import shutil
import signal
from pathlib import Path

import pytest

from support import UP_TO_32, wait_for

# Ordinary Python must give the same answers as a trial.
FILE_CALLS = """
    import glob, gzip, pathlib, shutil, sqlite3, subprocess, sys, tarfile, tempfile, zipfile
    import numpy
    P = pathlib.Path

    def refuses(kind, call, *args):
        try:
            call(*args)
        except kind:
            return True

    os.makedirs("out/deep")  # It fails if an earlier trial's is seen.
    assert refuses(FileExistsError, os.mkdir, "old") and refuses(FileNotFoundError, open, "none/file", "w")
    assert refuses(OSError, os.rmdir, "old") and refuses(FileExistsError, open, "notes.txt", "x")
    with open("notes.txt", "a") as file:
        file.write(" and more")
    assert P("notes.txt").read_text() == P("alias.txt").read_text() == "mine and more"
    os.chmod("notes.txt", 0o600)
    os.utime("notes.txt", (1, 1))
    os.truncate("notes.txt", 2)
    assert os.stat("notes.txt").st_size == 2
    P("old/new.txt").write_text("new")
    assert sorted(os.listdir("old")) == ["a.txt", "inner", "new.txt"]
    os.rename("old", "moved")
    assert not os.path.exists("old")
    assert sorted(glob.glob("moved/**/*.txt", recursive=True)) == ["moved/a.txt", "moved/inner/b.txt", "moved/new.txt"]
    shutil.copytree("moved", "copy")
    shutil.rmtree("moved")
    shutil.rmtree("doomed")
    os.mkdir("doomed")
    assert os.listdir("doomed") == [] and len(list(P("copy").rglob("*"))) == 4
    os.symlink("copy/a.txt", "latest")
    os.link("copy/a.txt", "hard")
    os.replace("hard", "notes.txt")
    assert P("latest").read_text() == P("notes.txt").read_text() == "a"
    start = os.getcwd()
    os.chdir("out/deep")
    P("../up.txt").touch()
    assert os.getcwd() == start + "/out/deep"
    os.chdir(start)
    assert [(top, names) for top, _, names in os.walk("out")] == [("out", ["up.txt"]), ("out/deep", [])]
    torch.save({"x": torch.ones(2)}, "out/model.pt")
    numpy.save("out/array.npy", [1, 2])
    assert torch.load("out/model.pt", mmap=True)["x"].sum() == 2 and numpy.load("out/array.npy").sum() == 3
    with tarfile.open("out/all.tgz", "w:gz") as archive:
        archive.add("copy")
    shutil.unpack_archive("out/all.tgz", "unpacked")
    assert P("unpacked/copy/inner/b.txt").read_text() == "b"
    sqlite3.connect("out/runs.db").execute("create table runs (id)")
    with tempfile.NamedTemporaryFile(dir="out"), tempfile.TemporaryDirectory():
        P.home().joinpath("dotfile").write_text("x")
    subprocess.run([sys.executable, "-c", "open('out/child.txt', 'w').write('child')"], check=True)
    assert P("out/child.txt").read_text() == "child"
"""


@pytest.mark.cold
def test_a_trial_sees_its_own_writes_and_nobody_else_does(project, sandbox):
    for name, text in {"notes.txt": "mine", "old/a.txt": "a", "old/inner/b.txt": "b", "doomed/c.txt": "c"}.items():
        project.write(name, text)
    (project.root / "alias.txt").symlink_to("notes.txt")
    project.toy(setup=FILE_CALLS)
    before, facts = project.files(), (project.root / "notes.txt").stat()
    assert len(project.plan("train.py", *UP_TO_32)["trials"]) > 1
    assert project.files() == before and not (project.home / "dotfile").exists()
    after = (project.root / "notes.txt").stat()
    assert (after.st_mode, after.st_mtime_ns) == (facts.st_mode, facts.st_mtime_ns)
    assert project.launch("train.py", *UP_TO_32).runs


@pytest.mark.slow
def test_ranks_share_their_writes(project, sandbox):
    setup = """
        if rank == 0:
            torch.save(7, "shared.pt")
        dist.barrier()
        assert torch.load("shared.pt") == 7
    """
    project.toy(setup=setup, top="import own")
    project.write("own.py", "")
    project.plan("train.py", "--nproc", 2, "--goal", "fit", env={"PYTHONDONTWRITEBYTECODE": ""})
    assert project.files().keys() == {"train.py", "own.py"}


@pytest.mark.slow
def test_known_caches_are_written_for_real(project):
    setup = """
        os.makedirs(torch.hub.get_dir())
        torch.save(1, torch.hub.get_dir() + "/weights.pt")
    """
    project.toy(setup=setup)
    project.plan("train.py", "--goal", "fit")
    assert (project.home / ".cache/torch/hub/weights.pt").exists()


@pytest.mark.slow
@pytest.mark.skipif(shutil.disk_usage("/tmp").free < 2**33, reason="the disk is nearly full")
def test_an_endless_checkpoint_does_not_fill_the_disk(project):
    epoch_end = """
        import time
        with open("checkpoint", "wb") as file:
            for part in range(60):
                os.posix_fallocate(file.fileno(), part << 28, 1 << 28)
                time.sleep(0.1)
        run_out_of_memory()
    """
    project.toy(epoch_end=epoch_end)
    assert project.plan("train.py", "--goal", "fit")["batch_size"] == 8
    assert not project.scratch()


@pytest.mark.slow
def test_trackers_are_off_in_trials_only(project):
    step = """
        seen["wandb"] = os.environ["WANDB_MODE"]
        assert seen["wandb"] != "online" or "--lr=0.02" in os.sys.argv
    """
    project.toy(step=step)
    (run,) = project.launch("train.py", *UP_TO_32, env={"WANDB_MODE": "online"}).runs
    assert run["wandb"] == "online"


@pytest.mark.slow
def test_a_cache_variable_does_not_open_the_users_folders(project):
    setup = """
        for folder in ("..", ".", "../scratch", args.out):
            os.makedirs(folder, exist_ok=True)
            torch.save(1, f"{folder}/model.pt")
    """
    project.toy(options="parser.add_argument('--out')", setup=setup)
    caches = {"TORCH_HOME": "..", "HF_HUB_CACHE": ".", "TRITON_CACHE_DIR": "../scratch", "TRANSFORMERS_CACHE": "../big"}
    project.plan("train.py", "--goal", "fit", "--", "--out=../big/run", env=caches)
    assert not list(project.root.parent.rglob("model.pt"))


@pytest.mark.frameworks
def test_known_native_writers_are_redirected(project, sandbox):
    setup = """
        import safetensors.torch, tokenizers
        os.mkdir("out")
        safetensors.torch.save_file({"x": torch.ones(1)}, "out/model.safetensors")
        assert safetensors.torch.load_file("out/model.safetensors")["x"] == 1
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.save("out/tokenizer.json")
        assert all(map(os.path.exists, tokenizer.model.save("out")))
        tokenizers.Tokenizer.from_file("out/tokenizer.json")
    """
    project.toy(setup=setup)
    project.plan("train.py", "--goal", "fit")
    assert project.files().keys() == {"train.py"}


def test_ordinary_scripts_need_no_keep(project, sandbox):
    setup = """
        import importlib, io, sqlite3, subprocess, sys
        os.makedirs("new", exist_ok=True)
        for module in ("new/inner.py", f"beside{rank}.py"):
            open(module, "a").write("VALUE = 7\\n")
        dist.barrier()
        sys.path.insert(0, "new")
        assert importlib.import_module("inner").VALUE == importlib.import_module(f"beside{rank}").VALUE == 7
        assert subprocess.check_output(["cat", "inner.py"], cwd="new").startswith(b"VALUE")
        sqlite3.connect(f"file:runs{rank}.db?mode=rwc", uri=True).execute("create table runs (id)")
        sqlite3.connect(f"file:{os.getcwd()}/runs{rank}.db?mode=ro", uri=True).execute("select * from runs")
        with io.FileIO(f"new/raw{rank}", "w") as raw:
            raw.write(bytes(4))
        assert isinstance(open(raw.name, "rb").raw, io.FileIO) and torch.from_file(raw.name, size=1) == 0
        assert os.pathconf("new", "PC_NAME_MAX")
        handle = os.open("mine.txt", os.O_RDONLY)
        os.fchmod(handle, 0o600)
        os.utime(handle, (1, 1))
        os.fchown(handle, -1, -1)
    """
    group = "dist.init_process_group('gloo', 'file://' + os.path.abspath('meet'), rank=rank, world_size=world)"
    project.toy(setup=setup, group=group)
    facts, before = project.write("mine.txt", "mine").stat(), project.files()
    assert project.plan("train.py", "--nproc", 2, *UP_TO_32)["batch_size"] == 32
    assert project.files() == before
    assert (project.root / "mine.txt").stat().st_ctime_ns == facts.st_ctime_ns


@pytest.mark.frameworks
def test_pyarrow_and_pandas_need_no_keep(project, sandbox):
    setup = """
        import pandas, pyarrow, pyarrow.csv, pyarrow.feather, pyarrow.fs, pyarrow.orc, pyarrow.parquet
        os.mkdir("out")
        frame = pandas.DataFrame({"x": [1, 2], "part": ["a", "b"]})
        table = pyarrow.Table.from_pandas(frame)
        for name in ("out/table", "loose"):
            for kind in ("parquet", "feather", "orc"):
                getattr(frame, f"to_{kind}")(f"{name}.{kind}")
                assert list(getattr(pandas, f"read_{kind}")(f"{name}.{kind}").x) == [1, 2]
            for write, read in (
                (pyarrow.parquet.write_table, pyarrow.parquet.read_table),
                (pyarrow.feather.write_feather, pyarrow.feather.read_table),
                (pyarrow.csv.write_csv, pyarrow.csv.read_csv),
            ):
                write(table, name)
                assert read(name).num_rows == 2
            with pyarrow.OSFile(name, "wb") as sink, pyarrow.ipc.new_file(sink, table.schema) as writer:
                writer.write(table)
            assert pyarrow.ipc.open_file(name).read_all().num_rows == 2
            with pyarrow.csv.CSVWriter(name, table.schema) as writer:
                writer.write(table)
        with pyarrow.fs.LocalFileSystem().open_output_stream("out/stream") as sink:
            pyarrow.parquet.write_table(table, sink)
        assert pyarrow.parquet.read_metadata("out/stream").num_rows == len(pyarrow.parquet.read_table(["out/stream"]))
        frame.to_parquet("out/parts", partition_cols=["part"])
        assert len(pandas.read_parquet("out/parts")) == 2
    """
    project.toy(setup=setup)
    project.plan("train.py", "--goal", "fit")
    assert project.files().keys() == {"train.py"}


@pytest.mark.frameworks
def test_a_xet_download_needs_no_keep(project, sandbox):
    # The Xet service cannot run here. In its place, the C library writes to the path that hf_xet would get.
    setup = """
        import ctypes, pathlib, unittest.mock
        from huggingface_hub import file_download
        from huggingface_hub.utils import _xet

        def download(_, path):
            handle = ctypes.CDLL(None).open(path.encode(), os.O_WRONLY | os.O_CREAT, 0o600)
            os.write(handle, b"weights")

        session = unittest.mock.MagicMock()
        session.new_file_download_group().__enter__().start_download_file = download
        _xet.get_xet_session, _xet.refresh_xet_connection_info = lambda: session, unittest.mock.MagicMock()
        os.makedirs("models/blobs")
        path, data = pathlib.Path("models/blobs/a.incomplete"), _xet.XetFileData("0" * 64, "http://127.0.0.1:9")
        file_download.xet_get(incomplete_path=path, xet_file_data=data, headers={})
        assert path.read_bytes() == b"weights"
    """
    project.toy(setup=setup)
    project.plan("train.py", "--goal", "fit", env={"HF_ENDPOINT": "http://127.0.0.1:9"})
    assert project.files().keys() == {"train.py"}


def test_shared_tensors_of_finished_workers_are_removed(project):
    loader = """
        torch.multiprocessing.set_sharing_strategy("file_system")
        note = lambda _: print(os.getpid(), file=open(os.environ["TRITON_CACHE_DIR"] + "/workers", "a"), flush=True)
        loader = DataLoader(dataset, size, num_workers=2, worker_init_fn=note)
    """
    project.toy(loader=loader)
    project.plan("train.py", "--goal", "fit", env={"TRITON_CACHE_DIR": str(project.home / "cache")})
    workers = (project.home / "cache/workers").read_text().split()
    assert workers and not [path for worker in workers for path in Path("/dev/shm").glob(f"torch_{worker}_*")]


@pytest.mark.cold
def test_the_file_in_which_openmp_registers_a_process_is_removed(project):
    """conda's torch makes one in each process, and pip's makes none."""
    setup = """
        open(f"/dev/shm/__KMP_REGISTERED_LIB_{os.getpid()}_{os.getuid()}", "a")
        for process in (psutil.Process(), *psutil.Process().parents()[:2]):
            print(process.pid, file=open(os.environ["TRITON_CACHE_DIR"] + "/processes", "a"), flush=True)
    """
    project.toy(top="import psutil", setup=setup)
    project.plan("train.py", "--goal", "fit", env={"TRITON_CACHE_DIR": str(project.home / "cache")})
    processes = (project.home / "cache/processes").read_text().split()
    assert processes and not [path for pid in processes for path in Path("/dev/shm").glob(f"__KMP_*_LIB_{pid}_*")]


@pytest.mark.parametrize("ending", [signal.SIGKILL, pytest.param("timeout", marks=pytest.mark.slow)], ids=str)
def test_a_killed_build_leaves_no_lock_but_those_of_others(project, ending):
    setup = """
        import time
        from torch.utils.file_baton import FileBaton
        cache = os.path.expanduser("~/.cache/torch_extensions")
        assert not FileBaton(f"{cache}/theirs/lock").try_acquire()
        os.mkdir(f"{cache}/ours")
        assert FileBaton(f"{cache}/ours/lock").try_acquire()
        open(f"{cache}/ours/build.ninja", "w")
        time.sleep(1e6)
    """
    project.toy(setup=setup)
    cache = project.home / ".cache/torch_extensions"
    (cache / "theirs").mkdir(parents=True)
    (cache / "theirs/lock").touch()
    launcher = project.start("train.py", "--trial-timeout", 2 if ending == "timeout" else 300)
    wait_for((cache / "ours/build.ninja").exists)
    if ending != "timeout":
        launcher.send_signal(ending)
    wait_for(lambda: launcher.poll() is not None and not project.processes())
    assert list(cache.glob("*/lock")) == [cache / "theirs/lock"]
