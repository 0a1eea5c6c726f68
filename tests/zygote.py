"""Saves the imports of torch, which are two thirds of a small launch's time.

A process that has imported torch forks the launcher, and a fork stands in for each new Python below it: the fork
server, torchrun and its ranks. They remain real processes with the usual parents. A test that depends on a fresh
interpreter, its memory or its command line has the mark `cold`.
"""

import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from unittest import mock

AT_IMPORT = {"OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
_READ_AT_START = {"PYTHONPATH", "PHANTOM_SPEED"}
_MODULES = (
    "numpy.random",
    "torch._dynamo",
    "torch.distributed.run",
    "autobs.cli.frontend",
    "autobs.probe.server.serve",
)
_SET_CHILD_SUBREAPER = 36
_gate = []  # While torchrun starts its ranks, the two ends of a pipe that is closed after the last.
_fork_exec, _execvpe = subprocess._fork_exec, os.execvpe


def can_stand_in(options):
    """Whether a fork would behave like a new process with these options of subprocess.Popen."""
    env = options["env"]
    has_the_same_start = AT_IMPORT.items() <= env.items() and not env.keys() & _READ_AT_START
    has_several_gpus = "," in env["CUDA_VISIBLE_DEVICES"]  # torchrun then initialises CUDA, and cannot fork.
    return has_the_same_start and not has_several_gpus and "preexec_fn" not in options


def popen(words, env, **options):
    """Like subprocess.Popen, from a process that has imported torch."""

    def ask(args, _, __, ___, cwd, ____, stdin, _a, _b, stdout, _c, stderr, _d, _e, _f, new_session, group, *_g):
        streams = [number if each == -1 else each for number, each in enumerate((stdin, stdout, stderr))]
        _adopt_orphans(True)  # This makes the new process our child, so that Popen can wait for it.
        socket.send_fds(channel, [pickle.dumps((args, os.fspath(cwd), env, new_session, group))], streams)
        process = int(channel.recv(100))
        _adopt_orphans(False)
        return process

    channel = _channel()
    with mock.patch.object(subprocess, "_fork_exec", ask):
        return subprocess.Popen(words, env=env, **options)


@functools.cache
def _channel():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        env = {name: value for name, value in os.environ.items() if name != "TORCH_CPP_LOG_LEVEL"} | AT_IMPORT
        env["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # A fork cannot use a GPU once an import has initialised CUDA.
        subprocess.Popen([sys.executable, "-P", __file__], stdin=theirs, env=env)
    assert ours.recv(100)
    return ours


def _adopt_orphans(adopts):
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (adopts, 0, 0, 0)))


def _serve(channel):
    for module in _MODULES:
        importlib.import_module(module)
    gc.freeze()
    channel.send(b"ready")
    while (order := socket.recv_fds(channel, 1 << 20, 3))[0]:
        (args, cwd, env, new_session, group), streams = pickle.loads(order[0]), order[1]
        reading, writing = os.pipe()
        if not (between := os.fork()):
            if not os.fork():
                _enter(streams, cwd, new_session, group)
                os.write(writing, b"%d" % os.getpid())
                _become([sys.executable, *args], env)
            os._exit(0)
        os.waitpid(between, 0)
        channel.send(os.read(reading, 100))
        for each in (*streams, reading, writing):
            os.close(each)


def _enter(streams, cwd, new_session, group):
    for number, each in enumerate(streams):
        if each != -1:
            os.dup2(each, number)
    os.chdir(cwd or ".")
    if new_session:
        os.setsid()
    if group >= 0:
        os.setpgid(0, group)


def _is_python(args):
    return args[0] == sys.executable and args[1] in ("-P", "-u") and "-c" not in args[:4]


def _fork(args, paths, close, kept, cwd, env, stdin, _a, _b, stdout, _c, stderr, _d, errors, *more):
    variables = dict(os.fsdecode(each).split("=", 1) for each in env) if env else dict(os.environ)
    # torchrun's store has a thread that takes locks when a rank connects, and a fork at that moment would inherit them
    # and hang. So a node's ranks wait until all are forked, and a store that other nodes reach starts fresh Pythons.
    hosts_other_nodes = variables.get("GROUP_RANK") == "0" and variables.get("GROUP_WORLD_SIZE", "1") != "1"
    if not _is_python(args) or hosts_other_nodes:
        return _fork_exec(args, paths, close, kept, cwd, env, stdin, _a, _b, stdout, _c, stderr, _d, errors, *more)
    is_a_rank = "TORCHELASTIC_RUN_ID" in variables and "TORCHELASTIC_RUN_ID" not in os.environ
    if is_a_rank and not _gate:
        _gate.extend(os.pipe())
    if process := os.fork():
        if is_a_rank and int(variables["LOCAL_RANK"]) + 1 == int(variables["LOCAL_WORLD_SIZE"]):
            while _gate:
                os.close(_gate.pop())
        return process
    _enter((stdin, stdout, stderr), cwd, *more[1:3])
    if before_exec := more[7]:
        before_exec()
    if is_a_rank:
        os.close(errors)  # Popen waits for this before the next rank is started.
        os.close(_gate.pop())
        os.read(_gate.pop(), 1)
    return _become(args, variables, set(kept) - {errors})


def _exec(path, args, env):
    is_alone = len(os.listdir("/proc/self/task")) == 1  # Only a real exec ends the other threads.
    (_become if is_alone and _is_python(args) else functools.partial(_execvpe, path))(args, env)


def _become(args, env, kept=()):
    """Runs `args` in this process, as nearly as possible as an exec would."""
    status = 1
    try:
        gc.freeze()
        for descriptor in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
            with contextlib.suppress(OSError):
                os.close(descriptor)
        _reset(env)
        status = _run(list(args[1:]))
        threading._shutdown()
        atexit._run_exitfuncs()
        gc.collect()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _reset(env):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    atexit._clear()
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    sys.stdin = sys.__stdin__ = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__ = [
        io.TextIOWrapper(io.FileIO(number, "w", closefd=False), errors="backslashreplace", write_through=True)
        for number in (1, 2)
    ]
    sys.modules["numpy.random"].seed()
    sys.modules["torch"].default_generator.seed()


def _run(words):
    is_safe = "-P" in words[:2] or words[0].endswith("autobs-launch")
    while words[0] in ("-P", "-u"):
        del words[0]
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    if not is_safe:
        sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    starts_pythons = is_safe and sys.argv[0] != "autobs.probe"  # What a script starts itself is always new.
    subprocess._fork_exec, os.execvpe = (_fork, _exec) if starts_pythons else (_fork_exec, _execvpe)
    subprocess._USE_POSIX_SPAWN = False
    try:
        if sys.argv[0] == "torch.distributed.run":
            sys.modules["torch.distributed.run"].main()
        elif is_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, str):
            print(stop.code, file=sys.stderr)
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


if __name__ == "__main__":
    _serve(socket.socket(fileno=os.dup(0)))
