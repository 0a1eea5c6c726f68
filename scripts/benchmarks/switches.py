"""Trains with and without the switches, and prints the table of docs/benchmarks.md."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCH = str(Path(sys.executable).with_name("autobs-launch"))
JOB = str(Path(__file__).resolve().with_name("cpu_jobs.py"))
HABITS = {"Needless checkpointing": "--grad-checkpointing", "Slow loading": "--effort 20"}


def train(options: list[str], args: str) -> tuple[float, str, str]:
    """The seconds of the training, a digest of its weights, and what the summary says of a switch."""
    with tempfile.TemporaryDirectory() as folder:
        variables = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "XDG_STATE_HOME": folder}
        command = [LAUNCH, "--no-cache", *options, JOB, *args.split()]
        done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if not (found := re.search(r"trained for (\S+) s to the weights (\w+)", done.stdout)):
        sys.exit(done.stderr)
    return (
        float(found[1]),
        found[2],
        ", ".join(re.findall(r"(?:checkpointing|workers): +(\S+ \S+ -> \S+)", done.stderr)),
    )


def main() -> None:
    print(
        "| script | change | `--no-switches` | no option | gain | weights |\n| --- | --- | ---: | ---: | ---: | --- |"
    )
    for name, args in HABITS.items():
        (own, own_weights, _), (tuned, weights, change) = train(["--no-switches"], args), train([], args)
        same = "the same" if weights == own_weights else "**differ**"
        print(f"| {name} | `{change}` | {own:.1f} s | {tuned:.1f} s | {own / tuned:.2f} | {same} |", flush=True)


if __name__ == "__main__":
    main()
