"""A small real training with DDP on the CPU, whose host memory differs between its ranks and their workers."""

import argparse

import torch
import torch.distributed as dist
from cpu_jobs import WIDTH, Rows
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--epochs", type=int, default=4)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    index = torch.ones(2**28 if dist.get_rank() == 0 else 0)  # The first rank alone holds this GiB.
    layers = (nn.Linear(WIDTH, 2048), nn.GELU(), nn.Linear(2048, 2048), nn.GELU(), nn.Linear(2048, WIDTH))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    dataset = Rows(16384, 0)
    loader = DataLoader(dataset, args.batch_size, sampler=DistributedSampler(dataset), num_workers=2)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    for _ in range(args.epochs):
        for rows in loader:
            optimizer.zero_grad()
            (model(rows) - rows.flip(1)).square().mean().backward()
            optimizer.step()
    del index
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
