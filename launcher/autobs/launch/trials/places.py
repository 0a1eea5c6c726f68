"""Where trials write: scratch space, and the caches that the real run should find filled."""

import contextlib
import getpass
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator

import psutil

from autobs.core.errors import LaunchError

_SOCKET_ROOM = 40  # Loader workers make sockets below it, whose paths end at 107 bytes.
# Under the user's cache folder, unless a variable names another place.
_CACHES = {"HF_HOME": "huggingface", "TORCH_HOME": "torch", "TORCH_EXTENSIONS_DIR": "torch_extensions"}
_CARD_CACHES = {
    "TRITON_HOME": "~/.triton",
    "CUDA_CACHE_PATH": "~/.nv",
    "MIOPEN_USER_DB_PATH": "~/.cache/miopen",
}
_OTHER_CACHES = (
    "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE",
    "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "TIKTOKEN_CACHE_DIR",
)  # fmt: skip


def cache_variables() -> dict[str, str]:
    """Inductor's cache would otherwise follow a trial's temporary folder."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return {"TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default}


def caches() -> Iterator[str]:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    paths = {name: os.path.join(home, folder) for name, folder in _CACHES.items()} | cache_variables()
    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        paths |= _CARD_CACHES
    paths |= {name: os.environ[name] for name in (*paths, *_OTHER_CACHES) if os.environ.get(name)}
    for path in paths.values():
        with contextlib.suppress(OSError):  # A trial can only be let into a folder that exists.
            os.makedirs(path := os.path.abspath(os.path.expanduser(path)), exist_ok=True)
            yield path


def new_scratch() -> str:
    """A name for the keeper to create. On a disk if there is one, since a tmpfs counts as memory."""
    folders = [os.path.realpath(path) for path in (tempfile.gettempdir(), "/tmp", "/var/tmp")]
    usable = [folder for folder in folders if os.access(folder, os.W_OK | os.X_OK)]
    if not usable:
        raise LaunchError("there is no folder for the trials' scratch space", "set TMPDIR to one")
    best = min(usable, key=lambda folder: (len(folder) > _SOCKET_ROOM, _is_in_memory(folder)))
    return os.path.join(best, f"autobs-{secrets.token_hex(4)}")


def scratch_room(scratch: str, host_bytes: int) -> int:
    room = shutil.disk_usage(scratch).free // 2
    return min(room, host_bytes // 10) if _is_in_memory(scratch) else room


def _is_in_memory(folder: str) -> bool:
    mounts = [
        each for each in psutil.disk_partitions(all=True) if f"{folder}/".startswith(f"{each.mountpoint.rstrip('/')}/")
    ]
    return bool(mounts) and max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype in (
        "tmpfs",
        "ramfs",
    )


def sizes_under(folder: str) -> dict[str, int]:
    """The bytes that each file takes."""
    sizes = {}
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with contextlib.suppress(OSError):
                sizes[path] = os.lstat(path).st_blocks * 512
    return sizes
