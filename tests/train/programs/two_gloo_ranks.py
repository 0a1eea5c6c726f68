"""Runs each case on this rank, and saves what it saw for the tests to judge."""

import contextlib
import copy
import datetime
import sys
import types
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import autobs

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
RANK = dist.get_rank()


def exhaust_memory(*_):
    torch.empty(2**59, dtype=torch.uint8)


class Net(torch.nn.Module):
    """On rank 1, a microbatch of over 4 samples runs out of memory in the pass that `fails_in` names."""

    def __init__(self, fails_in=None, sparse=False, branches=False):
        super().__init__()
        torch.manual_seed(0)
        self.fails_in = fails_in
        self.first, self.last = torch.nn.Embedding(9, 4, sparse=sparse), torch.nn.Linear(4, 1)
        self.on_rank_0, self.nowhere = (torch.nn.Linear(4, 4) if branches else None for _ in range(2))
        self.register_buffer("offset", torch.zeros(()))

    def forward(self, tokens):
        hidden = self.first(tokens).tanh()
        if self.on_rank_0 and RANK == 0:
            hidden = self.on_rank_0(hidden)
        if RANK == 1 and len(tokens) > 4 and self.fails_in == "forward":
            exhaust_memory()
        if RANK == 1 and len(tokens) > 4 and self.fails_in == "backward":
            hidden.register_hook(exhaust_memory)
        return (self.last(hidden) + self.offset).square().mean()


def batches(count):
    return torch.randint(9, (count, 11), generator=torch.Generator().manual_seed(RANK))


def gradients(model):
    return [None if p.grad is None else p.grad.to_dense().clone() for p in model.parameters()]


def against_plain_ddp(net, accumulate=1, **options):
    plain = DistributedDataParallel(copy.deepcopy(net), **options)
    plain.module.fails_in = None
    model = DistributedDataParallel(net, **options)
    seen = {"got": [], "expected": [], "reductions": 0, "pieces": []}

    def count_reductions(group, bucket):
        seen["reductions"] += bucket.is_last()
        return allreduce_hook(group, bucket)

    model.register_comm_hook(None, count_reductions)
    micro = autobs.Microbatcher(model)
    for index, batch in enumerate(batches(6), 1):
        last = index % accumulate == 0
        for each, backward in (plain, lambda fn, b: fn(b).backward()), (model, micro.backward):
            each.module.offset += RANK + 1  # The ranks differ until DDP broadcasts the buffer.
            with contextlib.nullcontext() if last else each.no_sync():
                backward(each, batch)
            seen["got" if each is model else "expected"].append(gradients(each))
            if last:
                each.zero_grad(set_to_none=not options.get("gradient_as_bucket_view"))
        seen["pieces"].append(micro.pieces)
    return seen


def error_of(call):
    try:
        call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def one_rank_fails_for_good(fail):
    model = DistributedDataParallel(Net())
    micro, batch = autobs.Microbatcher(model), batches(1)[0, :2]
    error = error_of(lambda: micro.backward(fail if RANK == 1 else model, batch))
    micro.backward(model, batch)
    return {"error": error, "next": gradients(model)}


def evaluation():
    model = DistributedDataParallel(Net("forward"))
    micro, batch = autobs.Microbatcher(model), batches(1)[0]
    got = micro.evaluate(model, batch)
    return {"got": got, "expected": Net()(batch).detach(), "pieces": micro.pieces}


def fastest():
    clock = types.SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)

    def step(size):  # Rank 0 alone would choose 32.
        clock.now += max(size, 4) if RANK == 1 else 1

    with mock.patch("autobs.train.fastest.time", clock):
        return autobs.fastest_batch_size(step, max_batch_size=32)


def sizes_for_100_samples():
    sizes = set()
    autobs.fastest_batch_size(sizes.add, dataset_size=100, min_batch_size=10)
    return sorted(sizes)


def training_after_a_search(wrap):
    def train(tuned):
        model = wrap(Net())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def step(size):
            optimizer.zero_grad()
            (loss := model(batches(1)[0, :size])).backward()
            optimizer.step()
            return loss.item()

        if tuned:
            autobs.fastest_batch_size(step, max_batch_size=2)
        return [step(4) for _ in range(3)]

    return {"got": train(True), "expected": train(False)}


def captured():
    model = DistributedDataParallel(Net())
    step = autobs.captured_training(model, torch.optim.SGD(model.parameters(), 0.1))(model)
    losses = [step(batches(1)[0]).item() for _ in range(5)]
    return {"losses": losses, "weights": model.state_dict()}


def refusal(model, **options):
    return error_of(lambda: autobs.Microbatcher(DistributedDataParallel(model, **options)))


seen = {
    "forward": against_plain_ddp(Net("forward")),
    "backward": against_plain_ddp(Net("backward")),
    "bucket views": against_plain_ddp(Net("backward"), gradient_as_bucket_view=True),
    "unused parameters": against_plain_ddp(Net("backward", branches=True), find_unused_parameters=True),
    "sparse gradients": against_plain_ddp(Net("backward", sparse=True)),
    "no_sync": against_plain_ddp(Net("backward"), accumulate=2),
    "never fits": one_rank_fails_for_good(exhaust_memory),
    "bug": one_rank_fails_for_good(lambda microbatch: 1 / 0),
    "evaluation": evaluation(),
    "static graph": refusal(Net(), static_graph=True),
    "SyncBatchNorm": error_of(lambda: autobs.Microbatcher(torch.nn.SyncBatchNorm(2))),
    "retry": error_of(autobs.find_executable_batch_size(lambda size: RANK and exhaust_memory())),
    "fastest": fastest(),
    "fastest sizes": sizes_for_100_samples(),
    "fastest OOM": error_of(lambda: autobs.fastest_batch_size(exhaust_memory)),
    "search under DDP": training_after_a_search(DistributedDataParallel),
    "captured": captured(),
}
if hasattr(torch.cpu.Stream, "record_event"):
    seen["search under FSDP"] = training_after_a_search(
        lambda net: fully_shard(net, mesh=init_device_mesh("cpu", (2,)))
    )
torch.save(seen, f"{sys.argv[1]}/{RANK}.pt")
dist.destroy_process_group()
