"""Small real trainings on the CPU, each with one habit that the switches or the forecast have to deal with."""

import argparse
import hashlib
import time

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

WIDTH = 512


class Rows(Dataset):
    """Each sample takes `effort` rounds of arithmetic to load, as decoding an image would."""

    def __init__(self, length: int, effort: int) -> None:
        self.rows, self.effort = torch.randn(1024, WIDTH), effort
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        row = self.rows[index % len(self.rows)]
        for _ in range(self.effort):
            row = row.sin() * 1.01
        return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--samples", type=int, default=32768)
    parser.add_argument("--held-out", type=int, default=0)
    parser.add_argument("--effort", type=int, default=0)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--grad-checkpointing", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(3)
    )
    loader = DataLoader(Rows(args.samples, args.effort), args.batch_size, shuffle=True, num_workers=args.workers)
    held_out = DataLoader(Rows(args.held_out, 0), args.batch_size) if args.held_out else ()
    optimizer = torch.optim.SGD(blocks.parameters(), args.lr)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        state = rows
        for block in blocks:
            state = state + (checkpoint(block, state, use_reentrant=False) if args.grad_checkpointing else block(state))
        return (state - rows.flip(1)).square().mean()

    began = time.perf_counter()
    for _ in range(args.epochs):
        blocks.train()
        for rows in loader:
            optimizer.zero_grad()
            loss_of(rows).backward()
            optimizer.step()
        blocks.eval()
        with torch.no_grad():
            sum(map(loss_of, held_out))
    weights = hashlib.sha256(nn.utils.parameters_to_vector(blocks.parameters()).detach().numpy()).hexdigest()[:12]
    print(f"trained for {time.perf_counter() - began:.2f} s to the weights {weights}")


if __name__ == "__main__":
    main()
