"""The caches that trials write for real, so that later trials and the run find them filled."""

import contextlib
import getpass
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

# Below the user's cache folder by default. A variable may name a folder that holds more than caches.
_HOMES = {
    "HF_HOME": ("huggingface", ("hub", "datasets", "modules", "xet", "assets", "metrics")),
    "TORCH_HOME": ("torch", ("hub", "kernels")),
}
_FOLDERS = (
    "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_MODULES_CACHE", "HF_XET_CACHE", "HF_ASSETS_CACHE",
    "HUGGINGFACE_HUB_CACHE", "TRANSFORMERS_CACHE", "TRITON_CACHE_DIR", "NUMBA_CACHE_DIR", "TIKTOKEN_CACHE_DIR",
)  # fmt: skip


def variables() -> dict[str, str]:
    """Inductor's cache would otherwise follow a trial's temporary folder."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    default = os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")
    return {"TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or default}


def folders() -> Iterator[str]:
    for folder in (os.path.realpath(os.path.expanduser(path)) for path in _known()):
        if any(Path(own).resolve().is_relative_to(folder) for own in (".", os.path.expanduser("~"))):
            continue
        with contextlib.suppress(OSError):  # A trial can only be let into a folder that exists.
            os.makedirs(folder, exist_ok=True)
            yield folder


def _known() -> Iterator[str]:
    read = os.environ.get
    home = read("XDG_CACHE_HOME") or "~/.cache"
    for variable, (default, parts) in _HOMES.items():
        yield from [f"{read(variable)}/{part}" for part in parts] if read(variable) else [f"{home}/{default}"]
    yield from variables().values()
    yield from filter(None, map(read, _FOLDERS))
    yield read("TORCH_EXTENSIONS_DIR") or f"{home}/torch_extensions"
    if os.path.exists("/dev/nvidiactl"):
        yield read("CUDA_CACHE_PATH") or "~/.nv"
    if os.path.exists("/dev/kfd"):
        yield read("MIOPEN_USER_DB_PATH") or "~/.cache/miopen"
    if any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd"))):
        yield f"{read('TRITON_HOME') or '~'}/.triton"
