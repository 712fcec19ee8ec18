"""What the trial finds that an optimizer needs, and that it leaves no trace."""

import copy
import random

import numpy
import optimizers
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from deepspeed_ext.optim.tree import OptimizerTree
from deepspeed_ext.optim.trial import _ELEMENTWISE, Needs, try_out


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
        *((name, Needs.ELEMENTS) for name in "Lion AdEMAMix MADGRAD ScheduleFreeAdamW Adan".split()),
        *((name, Needs.PARAMETERS) for name in "AdamP SGDP ScalableShampoo Kron CAME StableAdamW LARS".split()),
        *((name, Needs.EVERYTHING) for name in "DAdaptAdam AdamS AdaGC".split()),
    ],
)
def test_more_of_pytorch_optimizer(name, needs):
    assert verdict(getattr(optimizers.collection(), name)(optimizers.two_groups(parameters()))).needs is needs


@pytest.mark.parametrize("base", [base for base in _ELEMENTWISE if base is not torch.optim.SparseAdam])
def test_the_trial_agrees_with_the_list_of_those_that_need_none(base):
    assert verdict(type("Subclass", (base,), {})(parameters())).needs is Needs.ELEMENTS


@pytest.mark.parametrize("smallest", [0, 4096])
@pytest.mark.parametrize("name", ["AdamW8bit", "PagedAdamW8bit", "Lion8bit"])
def test_quantized_state_is_no_dependence_on_shapes(name, smallest):
    import bitsandbytes

    assert verdict(getattr(bitsandbytes.optim, name)(parameters(), min_8bit_size=smallest)).needs is Needs.ELEMENTS


@pytest.mark.parametrize(
    ("rule", "needs"),
    [
        (lambda self, p: p.grad + torch.randn_like(p), Needs.ELEMENTS),
        (lambda self, p: p.grad / self.calls, Needs.ELEMENTS),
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
    optimizer = optimizers.lamb(parameters())
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    assert optimizer.param_groups[0]["lr"] == 0
    assert verdict(optimizer).needs is Needs.PARAMETERS


def test_one_group_among_many_is_enough():
    from galore_torch import GaLoreAdamW

    groups = [{"params": [param], "lr": 0.1 / (1 + n)} for n in range(50) for param in parameters()]
    assert verdict(GaLoreAdamW(groups, no_deprecation_warning=True)).needs is Needs.ELEMENTS
    groups[-2] |= {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
    assert verdict(GaLoreAdamW(groups, no_deprecation_warning=True)).needs is Needs.PARAMETERS


def test_flags_on_parameters_and_in_the_first_state_reach_the_copy():
    def rule(self, param):
        return param.grad / (param.grad.norm() if self.state[param]["normed"] and param.wanted else 1)

    optimizer = Rule(rule)
    for position, param in enumerate(optimizer.param_groups[0]["params"]):
        optimizer.state[param]["normed"], param.wanted = position == 0, True
    assert verdict(optimizer).needs is Needs.PARAMETERS


def test_a_failure_is_reported():
    found = verdict(torch.optim.LBFGS(parameters()))
    assert found.needs is Needs.UNKNOWN and "closure" in found.failure


def test_an_optimizer_with_a_destructor_is_not_copied():
    destroyed = []
    optimizer = type("Native", (torch.optim.Adam,), {"__del__": lambda self: destroyed.append(1)})(parameters())
    assert verdict(optimizer).needs is Needs.UNKNOWN and not destroyed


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
        assert verdict(optimizer).needs is Needs.ELEMENTS
        assert everything() == before and not called and all(param.grad is None for param in params)
        torch.optim.SGD(params).step()
    assert called == ["global hook"]


def large_parameters(side):
    return [nn.Parameter(torch.empty(shape, device="meta")) for shape in [(8, 8), (9, 8), (side, side), (side,)]]


@pytest.mark.parametrize(
    ("rule", "side", "needs"),
    [
        (lambda self, p: p.grad / (p.grad.norm(dim=0) if min(p.shape) >= 256 else 1), 300, Needs.PARAMETERS),
        (lambda self, p: p.grad / (p.grad.norm(dim=0) if min(p.shape) >= 256 else 1), 200, Needs.ELEMENTS),
        (lambda self, p: p.grad * (0.5 if p.ndim == 2 and p.numel() > 10**6 else 1.0), 1100, Needs.PARAMETERS),
        (lambda self, p: p.grad / (p.grad.norm(dim=0) if min(p.shape) > 9000 else 1), 10_000, Needs.PARAMETERS),
        (lambda self, p: p.grad / (p.grad.norm(dim=0) if p.shape[1:] > (9000,) else 1), 10_000, Needs.UNKNOWN),
        (lambda self, p: p.grad.sign(), 100_000, Needs.ELEMENTS),
    ],
)
def test_the_models_own_shapes_decide(rule, side, needs):
    assert verdict(Rule(rule, large_parameters(side))).needs is needs


def test_what_flat_slices_would_lack():
    collection = optimizers.collection()
    assert verdict(collection.SPAM(parameters(), density=0.3)).needs is not Needs.ELEMENTS
    assert verdict(collection.Lookahead(torch.optim.AdamW(parameters()))).needs is Needs.PARAMETERS
    params = parameters()
    params[-1].lr_scale = 0.1
    assert verdict(Rule(lambda self, p: p.grad * getattr(p, "lr_scale", 1), params)).needs is Needs.PARAMETERS


@pytest.mark.parametrize(
    ("change", "needs"),
    [
        (lambda params, real: None, Needs.ELEMENTS),
        (lambda params, real: [p.grad.clamp_(-1, 1) for p in params], Needs.ELEMENTS),
        (lambda params, real: [p.grad.sub_(p.grad.mean(1, True)) for p in params if p.ndim > 1], Needs.PARAMETERS),
        (lambda params, real: nn.utils.clip_grad_norm_(params, 0.1), Needs.EVERYTHING),
        (lambda params, real: real.weight.data.zero_(), Needs.UNKNOWN),
    ],
    ids=["looks", "clamps", "centres", "clips", "writes to the model"],
)
def test_step_hooks_are_tried_too(change, needs):
    model, calls = nn.Linear(3, 3), []
    optimizer = torch.optim.SGD([*parameters(), *model.parameters()], lr=0.1)

    def hook(optimizer, *unused):
        calls.append(change(optimizer.param_groups[0]["params"], model))

    optimizer.register_step_pre_hook(hook)
    assert verdict(optimizer).needs is needs and not calls and model.weight.all()
