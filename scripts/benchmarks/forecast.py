"""Compares each plan's forecast with its whole run, and prints the table of docs/benchmarks.md."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from scale import host_bytes

LAUNCH = str(Path(sys.executable).with_name("autobs-launch"))
SCRIPTS = Path(__file__).resolve().parent.parent
MIB = 2**20
ON_GPUS = {"ResNet-50": "benchmarks/resnet50.py --stop-after 300"}


def on_the_cpu() -> dict[str, str]:
    sys.path.insert(0, str(SCRIPTS / "study"))
    from run import TASKS

    return {task.name: f"study/{task.command}" for task in TASKS} | {
        "bound by its loader": "benchmarks/cpu_jobs.py --effort 40 --workers 1",
        "a third is evaluation": "benchmarks/cpu_jobs.py --held-out 49152",
        "2 unequal ranks with workers": "benchmarks/cpu_ranks.py --nproc 2",
    }


def row(name: str, line: str, variables: dict[str, str]) -> str:
    script, *args = line.split()
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | variables | {"XDG_STATE_HOME": folder}
        ask = variables | {"AUTOBS_NO_CACHE": "1", "AUTOBS_JSON": "1"}
        plan = json.loads(subprocess.check_output([LAUNCH, SCRIPTS / script, *args], cwd=folder, env=ask))
        began, peak, quiet = time.monotonic(), 0, subprocess.DEVNULL
        run = psutil.Popen(plan["command"], cwd=folder, env=variables | plan["env"], stdout=quiet, stderr=quiet)
        while run.poll() is None:
            peak = max(peak, host_bytes(run))
            time.sleep(0.1)
        seconds, forecast = time.monotonic() - began, plan["forecast"]
    if run.returncode or not forecast["seconds"]:
        return f"| {name} | {'failed' if run.returncode else 'unknown'} | | | |"
    (low, high), mark = forecast["seconds"], "" if forecast["seconds"][0] <= seconds <= forecast["seconds"][1] else "**"
    memory = f"{peak / MIB:.0f} MiB | {forecast['host_memory_bytes'] / peak:.2f}"
    return f"| {name} | {low:.0f} to {high:.0f} s | {mark}{seconds:.0f} s{mark} | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="run the job for real GPUs instead")
    parser.add_argument("--jobs", default="", help="only those whose name matches this pattern")
    args = parser.parse_args()
    variables = {} if args.gpu else {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    print("| job | forecast | true time | true memory | forecast / true |\n| --- | ---: | ---: | ---: | ---: |")
    for name, line in (ON_GPUS if args.gpu else on_the_cpu()).items():
        if re.search(args.jobs, name):
            print(row(name, line, variables), flush=True)


if __name__ == "__main__":
    main()
