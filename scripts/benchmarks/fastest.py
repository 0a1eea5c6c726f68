"""Compares `--goal fastest` on the demo's network with a sweep of sizes, on one CPU thread."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

EXAMPLES = Path(__file__).parent.parent / "examples"
sys.path.insert(0, str(EXAMPLES))

from digits import make_datasets, make_model  # noqa: E402

SEARCHES, ROUNDS, STEPS = 3, 5, 3


def search() -> int:
    command = [
        sys.executable,
        "-m",
        "autobs",
        EXAMPLES / "digits.py",
        "--goal",
        "fastest",
        "--json",
        "--",
        "--batch-size=1",
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    return json.loads(subprocess.run(command, env=env, capture_output=True, check=True).stdout)["batch_size"]


def sweep(choices: list[int]) -> dict[int, float]:
    """Samples a second at four sizes in each doubling, taken in turns so that a busy minute slows all alike."""
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    dataset, model = make_datasets()[0], nn.parallel.DistributedDataParallel(make_model())
    optimizer = torch.optim.AdamW(model.parameters())
    sizes = {*choices, *(round(2 ** (quarter / 4)) for quarter in range(37))}
    seconds: dict[int, list[float]] = {size: [] for size in sorted(sizes)}
    for size in list(seconds) * ROUNDS:
        batches = iter(DataLoader(dataset, size, shuffle=True))
        for step in range(1 + STEPS):
            start = time.perf_counter()
            images, labels = next(batches)
            optimizer.zero_grad()
            F.cross_entropy(model(images), labels).backward()
            optimizer.step()
            seconds[size] += [time.perf_counter() - start] * (step > 0)
    return {size: size / statistics.median(times) for size, times in seconds.items()}


if __name__ == "__main__":
    choices = [search() for _ in range(SEARCHES)]
    speeds = sweep(choices)
    best = max(speeds, key=speeds.__getitem__)
    print(f"the sweep's best: {best}, at {speeds[best]:,.0f} samples/s")
    for size in choices:
        print(f"autobs chose {size}: {speeds[size] / speeds[best]:.1%} of the best")
