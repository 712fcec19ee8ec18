"""Ranks that use different parameters get the single-process result."""

import deepspeed
import pytest
import torch
import torch.distributed.nn.functional as differentiable
from harness import STAGES, Setup, assert_close, assert_ours_ran, batch, train
from small_model import Small
from torch import nn

PATHS = {
    "one expert each": lambda data: [data.rank % 2],
    "opposite order": lambda data: [0, 1, 2][:: -1 if data.rank % 2 else 1],
    "skipped on one rank": lambda data: [0, 2] if data.rank == 1 else [0, 1, 2],
    "different number of times": lambda data: [1] * (data.rank + 1),
    "changing": lambda data: [(data.rank + data.number * step) % 3 for step in range(1 + data.number % 3)],
}


class Router(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.path, self.experts = path, nn.ModuleList(nn.Linear(9, 9) for _ in range(3))

    def forward(self, x, data):
        for index in self.path(data):
            x = torch.tanh(self.experts[index](x))
        return x


class Picker(nn.Module):
    """One module that chooses among its own weights."""

    def __init__(self, path):
        super().__init__()
        self.path = path
        for index in range(3):
            self.register_parameter(f"w{index}", nn.Parameter(torch.randn(9, 9) / 3))

    def forward(self, x, data):
        for index in self.path(data):
            x = torch.tanh(x @ getattr(self, f"w{index}"))
        return x


class Routed(nn.Module):
    def __init__(self, path, chooser=Router, leaf=False):
        super().__init__()
        self.before, self.moe, self.after = nn.Linear(9, 9), chooser(PATHS.get(path, path)), nn.Linear(9, 9)
        if leaf:
            deepspeed.utils.set_z3_leaf_modules(self, [Router])

    def forward(self, data):
        return self.after(self.moe(self.before(data.randn(2, 9)), data)).square().mean()


def check_against_twin(setup, make_model):
    engine, twin = setup.engine(make_model), setup.twin(make_model)
    for number in range(3 * setup.gas):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.step()
        if (number + 1) % setup.gas == 0:
            twin.step()
    twin.assert_weights(engine)
    assert_ours_ran(engine)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    "setup", [Setup(0, gas=2), Setup(1, gas=2), Setup(2), Setup(2, gas=2, offload=True, bucket=10**6)], ids=str
)
@pytest.mark.pairwise
def test_stages_0_to_2(setup, path):
    check_against_twin(setup, lambda: Routed(path))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("how", ["modules", "own weights", "leaf", "never partitioned"])
@pytest.mark.pairwise
def test_stage_3(path, how):
    setup = Setup(3, gas=2, offload=how == "leaf", persist_below=1000 if how == "never partitioned" else 10)
    check_against_twin(setup, lambda: Routed(path, Picker if how == "own weights" else Router, leaf=how == "leaf"))


def test_stage_3_takes_a_path_that_changes_alike_on_all_ranks():
    check_against_twin(Setup(3), lambda: Routed(lambda data: [data.number % 3, 1, data.number // 2 % 3]))


@pytest.mark.parametrize("stage", STAGES[2:])
def test_an_unused_parameter_holds_no_bucket_back(stage):
    def make_model():
        model = nn.Sequential(*(nn.Linear(10, 10, bias=False) for _ in range(12)))
        model[-1].unused = nn.Parameter(torch.ones(20))
        return model

    engine, held = Setup(stage, bucket=200).engine(make_model), []
    window = engine._training.window
    local = window.reducer.local
    for layer in engine.module:
        layer.weight.register_post_accumulate_grad_hook(
            lambda _: held.append(
                sum(each.param.grad is not None or local.get(each) is not None for each in window.layouts)
            )
        )
    engine.backward(engine(batch(0).randn(2, 10)).sum())
    assert len(held) == 12 and max(held) == 2


class Contrastive(Small):
    def forward(self, data):
        x = self.first(data.randn(2, 6))
        x = x + 0 * differentiable.all_reduce(x) if self.communicates else x
        return (self.second(self.third(x)) if data.rank == 0 else x).square().mean()


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_a_model_with_its_own_collective_in_backward(stage):
    def make(communicates):
        model = Contrastive()
        model.third, model.communicates = nn.Linear(6, 6), communicates
        return model

    setup = Setup(stage, bucket=10)
    engine = setup.engine(lambda: make(True))
    engine.require_backward_grad_sync = stage == 0  # the other stages would reduce during backward
    setup.twin(lambda: make(False)).train(2).assert_weights(train(engine, 2))


class Reordered(Small):
    def forward(self, data):
        first, second = (self.first, self.second)[:: -1 if data.rank else 1]
        return second(first(data.randn(2, 6))).square().mean()


def test_a_full_hook_gets_whole_gradients_when_ranks_differ_in_order():
    setup, calls = Setup(2, bucket=10), []
    engine, twin = setup.engine(Reordered), setup.twin(Reordered)
    engine.register_grad_hook(lambda name, grad: calls.append((name, grad)))
    engine.backward(engine(batch(0)))
    twin.backward(0)
    assert len(calls) == 4
    assert_close(dict(calls), {name: twin.grad(name) for name, _ in calls})
