"""What the trial finds that an optimizer needs, and that it leaves no trace."""

import copy
import random

import numpy
import optimizers
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from deepspeed_ext.optim.known import is_elementwise
from deepspeed_ext.optim.tree import OptimizerTree
from deepspeed_ext.optim.trial import Needs, try_out


def parameters():
    return list(nn.Sequential(nn.Linear(20, 30), nn.LayerNorm(30), nn.Linear(30, 10), nn.Linear(10, 10)).parameters())


def verdict(optimizer):
    shapes = {param: param.shape for group in optimizer.param_groups for param in group["params"]}
    return try_out(OptimizerTree(optimizer), shapes, torch.device("cpu"))


class Rule(torch.optim.Optimizer):
    """`rule(optimizer, param)` gives the direction."""

    def __init__(self, rule, params=None):
        super().__init__(params or parameters(), {"lr": 0.01})
        self.rule, self.calls = rule, 0

    @torch.no_grad()
    def step(self, closure=None):
        self.calls += 1
        for group in self.param_groups:
            for param in group["params"]:
                param.sub_(self.rule(self, param), alpha=group["lr"])


@pytest.mark.parametrize("make", optimizers.NEED_SHAPES)
def test_optimizers_that_depend_on_shapes(make):
    assert verdict(make(parameters())).needs is Needs.PARAMETERS


@pytest.mark.parametrize("make", optimizers.COUPLE)
def test_optimizers_that_couple_parameters(make):
    assert verdict(make(parameters())).needs is Needs.EVERYTHING


@pytest.mark.parametrize(
    ("name", "needs"),
    [
        *((name, Needs.PARAMETERS) for name in "Lion AdEMAMix MADGRAD ScheduleFreeAdamW Adan".split()),
        *((name, Needs.PARAMETERS) for name in "AdamP SGDP ScalableShampoo Kron CAME StableAdamW LARS".split()),
        *((name, Needs.EVERYTHING) for name in "DAdaptAdam AdamS AdaGC".split()),
    ],
)
def test_more_of_pytorch_optimizer(name, needs):
    assert verdict(getattr(optimizers.collection(), name)(optimizers.two_groups(parameters()))).needs is needs


def test_only_a_known_class_with_its_own_step_counts_as_elementwise():
    import bitsandbytes

    def subclass(**methods):
        return type("AdamW", (torch.optim.AdamW,), methods)(parameters())

    scheduled, wrapped = subclass(), subclass()
    torch.optim.lr_scheduler.StepLR(scheduled, 1)
    wrapped.step = lambda: None
    assert all(map(is_elementwise, [subclass(), scheduled, bitsandbytes.optim.PagedAdamW8bit(parameters())]))
    others = [subclass(step=lambda self: None), subclass(_init_group=lambda *args: None), wrapped]
    others += [optimizers.collection().Lion(parameters()), bitsandbytes.optim.LAMB(parameters())]
    assert not any(map(is_elementwise, others))


@pytest.mark.parametrize(
    ("rule", "needs"),
    [
        (lambda self, p: p.grad + torch.randn_like(p), Needs.PARAMETERS),
        (lambda self, p: p.grad / self.calls, Needs.PARAMETERS),
        (lambda self, p: p.grad / p.grad.norm().clamp(min=10), Needs.PARAMETERS),
        (lambda self, p: p.grad / (p.grad.norm(dim=0) if min(p.shape) >= 128 else 1), Needs.PARAMETERS),
        (lambda self, p: (p.grad.view(10, -1).softmax(1) * p.grad.view(10, -1)).view_as(p), Needs.PARAMETERS),
        (lambda self, p: p.grad / len(self.param_groups[0]["params"]), Needs.EVERYTHING),
        (lambda self, p: torch.ops._c10d_functional.all_reduce(p.grad, "sum", "0"), Needs.OTHER_RANKS),
    ],
    ids=["noise", "counter", "clips", "factors large only", "counts on real shapes", "counts parameters", "reduces"],
)
def test_rules(rule, needs):
    assert verdict(Rule(rule)).needs is needs


def test_a_warm_up_from_zero_hides_nothing():
    optimizer = optimizers.lamb_with_global_norm(parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    assert optimizer.param_groups[0]["lr"] == 0
    assert verdict(optimizer) == (Needs.EVERYTHING, "")


def test_a_failure_is_reported():
    found = verdict(torch.optim.LBFGS(parameters()))
    assert found.needs is Needs.EVERYTHING and "closure" in found.failure


def test_an_optimizer_with_a_destructor_is_not_copied():
    destroyed = []
    optimizer = type("Native", (torch.optim.Adam,), {"__del__": lambda self: destroyed.append(1)})(parameters())
    assert verdict(optimizer).needs is Needs.EVERYTHING and not destroyed


def test_the_trial_leaves_no_trace():
    class Helper:
        seen = 0

    def rule(self, param):
        self.helper.seen += 1
        self.history.append(random.random() + numpy.random.rand() + torch.rand(1, generator=self.generator))
        self.param_groups[0]["step"] = self.calls
        self.state[param]["last"] = param.grad
        self.count_on_the_original()
        return param.grad + torch.randn_like(param)

    params, called = parameters(), []
    inner = Rule(rule, params)
    inner.helper, inner.history, inner.generator, inner.closure_calls = Helper(), [], torch.Generator(), 0
    inner.count_on_the_original = lambda: setattr(inner, "closure_calls", inner.closure_calls + 1)
    optimizer = optimizers.Apart(inner)
    for member in optimizer, inner:
        member.register_step_pre_hook(lambda *_: called.append("hook"))
    torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def everything():
        generators = torch.get_rng_state(), inner.generator.get_state(), numpy.random.get_state()[1]
        attributes = inner.calls, inner.closure_calls, inner.helper.seen, inner.history, sorted(vars(optimizer))
        tensors = [tensor.tolist() for tensor in (*generators, *params)]
        return copy.deepcopy((tensors, attributes, random.getstate(), optimizer.state_dict(), inner.state_dict()))

    before = everything()
    with register_optimizer_step_post_hook(lambda *_: called.append("global hook")):
        assert verdict(optimizer).needs is Needs.PARAMETERS
        assert everything() == before and not called and all(param.grad is None for param in params)
        torch.optim.SGD(params).step()
    assert called == ["global hook"]
