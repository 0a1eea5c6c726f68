"""The script that the stored plan of the third release was made for. A change would have it checked by trials."""

import argparse
import time

import torch
from torch.utils.data import DataLoader, Dataset


class SlowRows(Dataset):
    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        time.sleep(0.001)
        return torch.full((4,), index / len(self))


parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--lr", type=float, default=0.01)
parser.add_argument("--max-steps", type=int, default=2000)
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.AdamW(model.parameters(), args.lr)
for step, rows in enumerate(DataLoader(SlowRows(), args.batch_size, num_workers=args.workers)):
    if step >= args.max_steps:
        break
    optimizer.zero_grad()
    model(rows).square().mean().backward()
    optimizer.step()
