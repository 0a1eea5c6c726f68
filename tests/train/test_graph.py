"""Capture and replay, on GPUs and on a CPU stand-in for a graph."""

import contextlib
import copy
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import autobs.train.graphs.graph
from autobs import captured_eval, captured_training


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators on the tensors that it recorded, and runs no Python."""

    recording = False

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view:
            self.operators.append((operator, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def capture(self, **_):
        Tape.recording = True
        with self:
            yield
        Tape.recording = False

    @torch.no_grad()
    def replay(self):
        for operator, args, kwargs, result in self.operators:
            for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                old.copy_(new)


def kernels_compute():
    return (torch.ones(4, device="cuda") * 2).sum().item() == 8


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        stream = types.SimpleNamespace(wait_stream=lambda other: None)
        stand_ins = {
            "CUDAGraph": Tape,
            "graph": Tape.capture,
            "is_current_stream_capturing": lambda: Tape.recording,
            **dict.fromkeys(["Stream", "current_stream"], lambda device: stream),
            **dict.fromkeys(["stream", "device"], contextlib.nullcontext),
        }
        cuda = types.SimpleNamespace(**stand_ins)
        for module in "graphs.graph", "captured":  # Only ours: torch's own code keeps the real torch.cuda.
            view = types.ModuleType("torch")
            view.__getattr__, view.cuda = lambda name: getattr(torch, name), cuda
            monkeypatch.setattr(f"autobs.train.{module}.torch", view)
        monkeypatch.setattr("autobs.train.graphs.features._graph_obstacle", lambda model, device: None)
    return request.param


@pytest.fixture
def real_numbers(device):
    if device == "cuda" and not kernels_compute():
        pytest.skip("kernels do not compute on this GPU")


@pytest.fixture
def model(device):
    return torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8)).to(device)


@pytest.mark.parametrize("options", [{"amp": False}, {"dtype": torch.bfloat16}, {"dtype": torch.float16}])
def test_replays_train_as_eager_steps_do(model, device, real_numbers, options):
    batches = [torch.randn(3 if index % 7 == 6 else 16, 8, device=device) for index in range(24)]

    def train(net, graph):
        optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
        schedule, losses = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), []
        decorate = captured_training(net, optimizer, graph=graph, **options)
        step = decorate(lambda batch: (net(batch["x"]).float() - batch["x"]).square().mean())
        for x in batches:
            losses.append(step({"x": x}))
            optimizer.zero_grad()
            schedule.step()
        assert step.captured == graph
        return losses, net.state_dict()

    torch.testing.assert_close(train(copy.deepcopy(model), True), train(model, False), rtol=1e-3, atol=1e-4)


def test_replays_see_new_inputs_and_weights_and_leave_both_ends_alone(model, device, real_numbers):
    predict = captured_eval(model, amp=False, warmup_steps=1)(lambda x: {"y": [model(x)]})
    inputs = torch.randn(5, 4, 8, device=device)
    untouched, got, expected = inputs.clone(), [], []
    for x in inputs:
        model[0].bias.data += 1
        got.append(predict(x)["y"][0])
        expected.append(model(x))
    assert predict.captured
    torch.testing.assert_close((got, inputs), (expected, untouched))


def test_two_steps_share_a_model(model, device, real_numbers):
    batches = torch.randn(6, 4, 8, device=device)

    def train(net, graph):
        steps = [
            captured_training(part, torch.optim.SGD(part.parameters(), 0.1), amp=False, graph=graph, warmup_steps=2)
            for part in (net[0], net[2])
        ]
        first, second = steps[0](lambda x: net(x).square().mean()), steps[1](lambda x: net(x).sin().mean())
        return [(first(x), second(x)) for x in batches], net.state_dict()

    torch.testing.assert_close(train(copy.deepcopy(model), True), train(model, False))


def test_a_lazy_module_is_warmed_up_after_its_first_call(device):
    model, x = torch.nn.LazyLinear(8, device=device), torch.ones(4, 8, device=device)
    decorate = captured_training(model, torch.optim.AdamW(model.parameters()), amp=False, warmup_steps=2)
    step, captured = decorate(lambda x: model(x).mean()), []
    for _ in range(5):
        step(x)
        captured.append(step.captured)
    assert captured == [False, False, False, True, True]


def test_each_instance_gets_its_own_result_from_a_method(model, device, real_numbers):
    class Scaled(torch.nn.Module):
        @captured_eval(model, amp=False, warmup_steps=1)
        def predict(self, x):
            return model(x) * self.factor

    first, second, x = Scaled(), Scaled(), torch.randn(4, 8, device=device)
    first.factor, second.factor = 2, 3
    for each in first, first, second, first:
        torch.testing.assert_close(each.predict(x), model(x) * each.factor)
    assert first.predict.captured


def test_a_failed_capture_names_the_call_that_failed(model, monkeypatch, device):
    def forbidden(x):
        if autobs.train.graphs.graph.torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not while capturing")
        return model(x)

    monkeypatch.setattr(Tape, "recording", False)  # The failure would leave it set for the next test.
    predict, x = captured_eval(model, amp=False, warmup_steps=1)(forbidden), torch.ones(4, 8, device=device)
    predict(x)
    with pytest.raises(RuntimeError, match=r"forbidden\(\) failed at .*test_graph.py:\d+ with: not while capturing"):
        predict(x)


def test_only_a_call_like_the_captured_one_is_replayed(model, device):
    eager, x = [], torch.ones(4, 8, device=device)

    @captured_eval(model, amp=False, warmup_steps=2)
    def predict(x, factor=1):
        eager.append(1)
        return model(x.float()) * factor

    def replays(*args):
        eager.clear()
        predict(*args)
        return not eager

    assert [replays(x, 2) for _ in range(4)] == [False, False, False, True]
    assert not any([replays(x[:3], 2), replays(x.half(), 2), replays(x, 3), replays(x)])
    model.eval()
    assert not replays(x, 2)
    model.train()
    assert replays(x.clone(), 2)
    model[0].bias = torch.nn.Parameter(torch.ones(8, device=device))
    assert not replays(x, 2)


@pytest.mark.parametrize(
    ("argument", "output", "reason"),
    [
        (lambda x, i: types.SimpleNamespace(x=x), lambda y: y, "holds a SimpleNamespace"),
        (lambda x, i: x.to("meta"), lambda y: y, "is on meta"),
        (lambda x, i: x.clone().requires_grad_(), lambda y: y, "requires a gradient"),
        (lambda x, i: i, lambda y: y, "keep changing"),
        (lambda x, i: x, lambda y: types.SimpleNamespace(y=y), "returns a SimpleNamespace"),
    ],
)
def test_what_a_graph_cannot_serve_runs_eagerly_with_one_message(model, device, caplog, argument, output, reason):
    x = torch.ones(4, 8, device=device)
    predict = captured_eval(model, amp=False)(lambda _: output(model(x)))
    for index in range(40):
        predict(argument(x, index))
    (message,) = caplog.messages
    assert reason in message
    assert not predict.captured


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_11_steps_warm_up_on_a_side_stream_before_one_capture(dtype):
    model, calls = torch.nn.Linear(8, 8), []

    @captured_training(model, torch.optim.AdamW(model.parameters()), dtype=dtype)
    def step(x):
        on_side_stream = torch.cuda.current_stream() != torch.cuda.default_stream()
        calls.append((on_side_stream, torch.cuda.is_current_stream_capturing(), (y := model(x)).dtype))
        return y.float().mean()

    model.cuda()
    losses = [step(torch.ones(4, 8, device="cuda")) for _ in range(15)]
    assert calls == [(True, False, dtype)] * 11 + [(True, True, dtype)]
    assert len({loss.data_ptr() for loss in losses}) == 15
    assert bool(step.state_dict()) == (dtype == torch.float16)


@pytest.mark.gpu
def test_a_graph_keeps_the_gradients_of_another_model_that_it_writes_to():
    own, other = torch.nn.Linear(8, 8).cuda(), torch.nn.Linear(8, 8).cuda()
    decorate = captured_training(own, torch.optim.SGD(own.parameters(), 0.1), warmup_steps=1)
    step, x = decorate(lambda x: other(own(x)).float().mean()), torch.ones(4, 8, device="cuda")
    step(x), step(x)
    written = other.weight.grad.data_ptr()
    other.zero_grad()
    step(x)
    assert other.weight.grad.data_ptr() == written


@pytest.mark.gpu
def test_a_function_that_waits_for_the_gpu_gets_a_hint(run_program):
    assert "graph=False" in run_program("uncapturable.py")


@pytest.mark.gpu
def test_checkpointing_that_saves_no_random_state_is_captured(run_program):
    assert "captured: True" in run_program("checkpointed.py")


@pytest.mark.gpu
def test_checkpointing_that_cannot_save_the_random_state_is_named_as_the_cause(run_program):
    output = run_program("checkpointed.py", "refuses")
    assert "trains without a graph" in output and "activation checkpointing" in output and ".item()" not in output


@pytest.mark.gpu
def test_ddp_is_captured_and_trains_as_eager_steps_do(run_program, tmp_path):
    ranks = min(torch.cuda.device_count(), 2)
    assert "the 11 warm-up steps that DDP needs" in run_program("captured_ddp.py", tmp_path, ranks=ranks)
    for rank in range(ranks):
        replayed, eager = torch.load(tmp_path / f"{rank}.pt")
        assert (replayed["captured"], eager["captured"]) == ([True, True], [False, False])
        if kernels_compute():
            torch.testing.assert_close(replayed["numbers"], eager["numbers"], rtol=1e-3, atol=1e-4)
