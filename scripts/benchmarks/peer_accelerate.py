"""accelerate's decorator on the workload that is named: three steps at each size, from 1024 down."""

import importlib
import itertools
import json
import sys

import torch
from accelerate import find_executable_batch_size
from loop import train
from torch.utils.data import DataLoader

workload = importlib.import_module(sys.argv[1]).WORKLOAD
torch.manual_seed(0)
model, dataset, sizes = workload.make_model().cuda(), workload.make_dataset(workload.samples), []


@find_executable_batch_size(starting_batch_size=1024)
def attempt(size: int) -> None:
    sizes.append(size)
    train(workload, model, itertools.islice(DataLoader(dataset, size, shuffle=True, collate_fn=workload.collate), 3))


attempt()
print(json.dumps({"batch_size": sizes[-1], "trials": sizes}))
