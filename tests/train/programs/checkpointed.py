"""Trains with activation checkpointing, in a process of its own because CUDA may not recover from a failed capture."""

import sys

import torch
from torch.utils.checkpoint import checkpoint

import autobs

model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).cuda()
refuses, get_rng_state = "refuses" in sys.argv, torch.cuda.get_rng_state


def as_in_older_versions(device="cuda"):
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("Cannot call CUDAGeneratorImpl::current_seed during CUDA graph capture.")
    return get_rng_state(device)


torch.cuda.get_rng_state = as_in_older_versions


def train(graph):
    decorate = autobs.captured_training(model, torch.optim.SGD(model.parameters()), graph=graph, warmup_steps=1)
    step = decorate(lambda x: checkpoint(model, x, use_reentrant=False, preserve_rng_state=refuses).mean())
    for _ in range(3):
        step(torch.ones(4, 8, device="cuda"))
    return step


train(graph=False)
print("trains without a graph")
try:
    print("captured:", train(graph=True).captured)
except RuntimeError as error:
    print(error)
