"""An ordinary training script with two small networks for the CPU. It prints the time of each step."""

import argparse
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))

import digits

_VOCABULARY, _CONTEXT, _WIDTH = 128, 16, 64


def _language() -> tuple[nn.Module, TensorDataset]:
    layers = (nn.TransformerEncoderLayer(_WIDTH, 4, 4 * _WIDTH, dropout=0, batch_first=True) for _ in range(2))
    head = (nn.Flatten(), nn.Linear(_CONTEXT * _WIDTH, _VOCABULARY))
    tokens = torch.randint(_VOCABULARY, (20_000, _CONTEXT + 1))
    model = nn.Sequential(nn.Embedding(_VOCABULARY, _WIDTH), *layers, *head)
    return model, TensorDataset(tokens[:, :-1], tokens[:, -1])


NETWORKS = {"convolutional": lambda: (digits.make_model(), digits.make_datasets()[0]), "transformer": _language}


def step_seconds(network: str, size: int) -> Iterator[float]:
    model, dataset = NETWORKS[network]()
    optimizer = torch.optim.AdamW(model.parameters())
    start = time.perf_counter()
    for inputs, targets in DataLoader(dataset, size, shuffle=True):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        yield time.perf_counter() - start
        start = time.perf_counter()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=NETWORKS)
    parser.add_argument("--batch-size", type=int, default=1)
    args = parser.parse_args()
    for seconds in step_seconds(args.network, args.batch_size):
        print(seconds)
