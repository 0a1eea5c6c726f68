import contextlib
import copy
import random
import types

import numpy
import pytest
import torch

from autobs import fastest_batch_size


@pytest.fixture
def tune(monkeypatch):
    """The answer and the sizes tried, on a clock that each step moves by `seconds(size)`."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr("autobs.train.fastest.time", types.SimpleNamespace(perf_counter=lambda: clock.now))

    def run(seconds, **options):
        tried = {}

        def step(size):
            clock.now += 0 if size in tried else 1000  # Warm-up must not count.
            tried[size] = True
            clock.now += seconds(size)

        return fastest_batch_size(step, **options), list(tried)

    return run


def test_takes_the_smallest_size_on_the_plateau(tune):
    assert tune(lambda size: max(size, 8), dataset_size=10_000) == (8, [1, 2, 4, 8, 16, 32])


@pytest.mark.parametrize(
    ("options", "tried"),
    [
        ({"dataset_size": 40}, [1, 2, 4, 8]),
        ({"dataset_size": 3}, [1]),
        ({"max_batch_size": 6}, [1, 2, 4, 6]),
        ({"max_trials": 3}, [1, 2, 4]),
        ({"min_batch_size": 3, "max_batch_size": 12}, [3, 6, 12]),
    ],
)
def test_stops_at_a_bound_with_a_size_that_ran(tune, options, tried):
    assert tune(lambda size: 1, **options) == (tried[-1], tried)


def test_stops_at_an_oom_and_resets_after_every_trial(tune, exhaust_memory):
    resets = []
    outcome = tune(lambda size: 1 if size < 8 else exhaust_memory(), reset=lambda: resets.append(1))
    assert (outcome, len(resets)) == ((4, [1, 2, 4, 8]), 4)


def test_returns_nothing_if_no_size_ran(exhaust_memory):
    with pytest.raises(RuntimeError, match="even at size 1") as caught:
        fastest_batch_size(lambda size: exhaust_memory())
    assert "DefaultCPUAllocator" in str(caught.value.__cause__)


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("expanded", torch.ones(1).expand(4))

    def forward(self, x):
        self.calls = self.calls + 1
        return x * self.expanded


@pytest.mark.parametrize(("steps_before", "ends_in_error"), [(0, False), (2, False), (2, True)])
def test_training_goes_on_as_if_there_had_been_no_tuning(steps_before, ends_in_error):
    def train(tuned):
        for seed in torch.manual_seed, random.seed, numpy.random.seed:
            seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), Counting())
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3)

        def step(size):
            if size == 4 and ends_in_error:
                raise KeyError(size)
            optimizer.zero_grad()
            model(torch.randn(size, 4) + random.random() + numpy.random.rand()).sin().sum().backward()
            optimizer.step()
            schedule.step()

        for _ in range(steps_before):
            step(3)
        if tuned:
            with pytest.raises(KeyError) if ends_in_error else contextlib.nullcontext():
                fastest_batch_size(step, min_batch_size=2, max_batch_size=4, preserve=[schedule])
            assert all(parameter.grad is None for parameter in model.parameters())
        for _ in range(3):
            step(3)
        return model.state_dict(), optimizer.state_dict()["state"], schedule.get_last_lr()

    torch.testing.assert_close(train(tuned=True), train(tuned=False), rtol=0, atol=0)


def test_weights_updated_without_an_optimizer_are_restored():
    model = torch.nn.Linear(2, 2)
    before = copy.deepcopy(model.state_dict())

    def step(size):
        (gradient,) = torch.autograd.grad(model(torch.ones(size, 2)).sum(), model.bias)
        model.bias.data -= gradient

    fastest_batch_size(step, max_trials=1)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("use", ["frozen", "no_grad", "never called", "bare tensors"])
def test_a_moving_average_is_restored(use):
    model, teacher = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1).requires_grad_(use == "no_grad")
    averages = [each.clone() for each in teacher.parameters()] if use == "bare tensors" else None
    before = copy.deepcopy((teacher.state_dict(), averages))

    def step(size):
        with torch.no_grad():
            for average, weight in zip(averages or teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(weight, 0.1)
            if use in ("frozen", "no_grad"):
                teacher(torch.ones(size, 4))
        model(torch.ones(size, 4)).sum().backward()

    fastest_batch_size(step, max_batch_size=2)
    torch.testing.assert_close((teacher.state_dict(), averages), before, rtol=0, atol=0)


def test_a_module_that_only_a_call_reveals_is_restored():
    class Registry:
        teacher = torch.nn.Linear(1, 1).requires_grad_(False)

    before = Registry.teacher.bias.item()
    fastest_batch_size(lambda size: Registry.teacher.bias.add_(Registry.teacher(torch.ones(1))), max_trials=1)
    assert Registry.teacher.bias.item() == before


class Caching(torch.nn.Module):
    """Grows a table with its input, and keeps the table's length in several kinds of attribute."""

    def __init__(self, table):
        super().__init__()
        self.length, self.lengths, self.state = 0, {"seen": []}, types.SimpleNamespace(length=0)
        self.kind, self.calls = table, torch.zeros(())
        self.store(torch.zeros(0))

    def store(self, table):
        if self.kind == "attribute":
            self.table = table
        elif self.kind == "resized" and len(table):
            self.table.resize_(len(table)).copy_(table)
        else:
            self.register_buffer("table", table, persistent=self.kind == "buffer")

    def forward(self, x):
        self.calls += 1
        if len(x) > max(self.length, self.state.length, *self.lengths["seen"]):
            self.length = self.state.length = self.last = len(x)
            self.lengths["seen"].append(len(x))
            self.store(torch.arange(float(len(x))))
        return x + self.table[: len(x)]


@pytest.mark.parametrize("table", ["buffer", "non-persistent buffer", "attribute", "resized"])
def test_a_growing_cache_is_restored_with_its_attributes(table):
    model = torch.nn.Sequential(Caching(table))
    fastest_batch_size(lambda size: model(torch.ones(size)), min_batch_size=4, max_batch_size=8)
    assert (len(model[0].table), model[0].calls, hasattr(model[0], "last")) == (0, 0, False)
    assert model(torch.ones(2)).tolist() == [1, 2]


def test_a_lazy_module_stays_initialised():
    model = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d())
    fastest_batch_size(lambda size: model(torch.randn(size, 4)).sum().backward(), min_batch_size=2, max_batch_size=4)
    assert (model(torch.randn(2, 4)).shape, model[0].in_features) == ((2, 3), 4)


def test_a_module_that_the_step_does_not_train_keeps_its_gradients():
    other = torch.nn.Linear(1, 1)
    other(torch.ones(1)).backward()
    fastest_batch_size(lambda size: other.bias + size, max_trials=1)
    assert other.bias.grad == 1


@pytest.mark.gpu
def test_tuning_leaves_the_gpu_as_it_was(small_gpu):
    model = torch.nn.Linear(256, 256).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    def step(size):
        model(torch.randn(size, 64, 256, device="cuda")).sum().backward()
        optimizer.step()

    before = torch.cuda.memory_allocated(), torch.cuda.get_rng_state().tolist()
    assert fastest_batch_size(step, min_batch_size=1024) == 1024
    assert (torch.cuda.memory_allocated(), torch.cuda.get_rng_state().tolist()) == before


@pytest.mark.parametrize(
    "options", [{"dataset_size": 0}, {"max_trials": 0}, {"min_batch_size": 4, "max_batch_size": 2}]
)
def test_bad_bounds_are_explained(options):
    with pytest.raises(ValueError, match=f"{list(options)[-1]} must be at least"):
        fastest_batch_size(print, **options)
