"""The script that the stored plans of the second release were made for. A change would have them checked by trials."""

import argparse

import torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--max-steps", type=int, default=100)
args = parser.parse_args()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), args.lr)
for _ in range(args.max_steps):
    model(torch.randn(args.batch_size, 4)).mean().backward()
    optimizer.step()
