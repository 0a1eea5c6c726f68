"""What ten times the dataset and 8 ranks cost the search, on the BERT workload. It needs 8 GPUs."""

import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


def host_bytes(launcher: psutil.Process) -> int:
    """With each shared page counted once. It is 0 if a process came or went meanwhile, which shifts the shares."""
    with contextlib.suppress(psutil.Error):
        children = launcher.children(recursive=True)
        shares = [process.memory_full_info().pss for process in (launcher, *children)]
        if all(shares) and launcher.children(recursive=True) == children:
            return sum(shares)
    return 0


def measure(ranks: int, samples: int) -> None:
    options = [f"--nproc={ranks}", "--no-cache", "--json", "--", f"--samples={samples}"]
    start, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "autobs", "--goal=largest", Path(__file__).with_name("bert.py"), *options]
    launcher = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    while launcher.poll() is None:
        peak = max(peak, host_bytes(launcher))
        time.sleep(0.3)
    seconds, plan = time.perf_counter() - start, json.load(launcher.stdout)
    cells = (ranks, f"{samples:,}", f"{seconds:.1f}", f"{peak / 2**30:.1f}", len(plan["trials"]), plan["batch_size"])
    print("|", " | ".join(map(str, cells)), "|", "part" if "were measured" in str(plan["warnings"]) else "all", "|")


if __name__ == "__main__":
    print("| ranks | samples | seconds | host GiB | trials | answer | samples scanned |")
    print("| ---: | ---: | ---: | ---: | ---: | ---: | --- |")
    for ranks, samples in ((1, 60_000), (1, 600_000), (8, 60_000)):
        measure(ranks, samples)
