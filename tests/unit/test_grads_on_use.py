"""`.grad` on stages 1 to 3 is the reduced gradient, and edits of it reach the update."""

import math

import pytest
import torch
import torch.distributed as dist
from harness import EACH_STORAGE, Setup, Traffic, assert_close, batch, micro_step, rank, train
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from deepspeed_ext.errors import RankMismatchError

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(1, 2, 3), pytest.mark.filterwarnings("error:deepspeed_ext")]
SHARDED = [setup for setup in EACH_STORAGE if setup.stage]


def trainable(model):
    return [param for param in model.parameters() if param.grad is not None]


def elementwise(model):
    for param in trainable(model):
        param.grad.mul_(3).add_(param.detach(), alpha=0.1).clamp_(-0.2, 0.3)
        param.grad.data /= 2
    model.embed.weight.grad.masked_fill_(torch.arange(11, device=model.gain.device)[:, None] > 7, 0)


def through_views(model):
    model.embed.weight.grad[2:5] = 0
    model.blocks[0].up.weight.grad.T[1].neg_()
    model.blocks[1].up.weight.grad -= model.blocks[1].up.weight.grad.mean(0)


def assignments(model):
    model.embed.weight.grad = model.embed.weight.grad.sign() / 10
    model.blocks[0].up.weight.grad.data = model.blocks[1].up.weight.grad * 2
    model.gain.grad = torch.zeros_like(model.gain)
    model.gain.grad.data.add_(0.5)
    model.blocks[0].up.bias.grad = kept = torch.ones_like(model.blocks[0].up.bias)
    model.embed.weight.grad.norm()
    kept.mul_(0.25)


EDITS = {
    "clip the norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "clip the largest": lambda model: clip_grad_norm_(model.parameters(), 0.05, math.inf, foreach=False),
    "clip values": lambda model: clip_grad_value_(model.parameters(), 0.1),
    "elementwise": elementwise,
    "through views": through_views,
    "assignments": assignments,
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("setup", SHARDED, ids=str)
@pytest.mark.parametrize("when", ["after backward", "in a step hook", "unreduced"])
def test_edits_reach_the_update(edit, setup, when):
    engine, twin = setup.engine(), setup.twin()
    engine.require_backward_grad_sync = when != "unreduced"
    if when == "in a step hook":
        engine.register_step_hook(lambda engine: EDITS[edit](engine.module))
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        if when != "in a step hook":
            EDITS[edit](engine.module)
        EDITS[edit](twin.model)
        engine.step()
        twin.step()
        assert all(param.grad is None for param in engine.parameters())
    if setup.precision == "fp32" or edit != "assignments":  # a sign may differ
        twin.assert_weights(engine)


@pytest.mark.parametrize("setup", SHARDED, ids=str)
def test_reading_in_every_micro_step(setup):
    engine, twin = (setup := setup.but(gas=2)).engine(), setup.twin()
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        named = {name: param for name, param in engine.module.named_parameters() if param.grad is not None}
        assert_close({n: p.grad.clone() for n, p in named.items()}, {n: twin.grad(n) for n in named}, setup.precision)
        assert {n: p.grad.norm().item() for n, p in named.items()} == pytest.approx(engine.grads.norms(list(named)))
        assert engine.module.frozen.weight.grad is None
        engine.step()
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_norms_and_elementwise_edits_gather_nothing(stage):
    engine = Setup(stage).engine()
    engine.backward(engine(batch(0)))
    with Traffic() as traffic:
        clip_grad_norm_(engine.parameters(), 0.1)
    assert traffic.elements <= 3 * 16 * traffic.calls and traffic.calls <= 2
    with Traffic() as traffic:
        engine.module.embed.weight.grad.data.clamp_(max=0.01).mul_(engine.module.embed.weight.grad).zero_()
    assert traffic.calls == 0


@pytest.mark.ranks(2, 3)
def test_one_rank_reads_while_the_others_edit():
    engine, twin = Setup(2).engine(), Setup(2).twin()
    engine.backward(engine(batch(0)))
    twin.backward(0)
    grad = engine.module.embed.weight.grad
    if rank() == 0:
        assert_close({"": grad.clone()}, {"": twin.grad("embed.weight")})
    grad.mul_(2)
    assert grad.norm().item() == pytest.approx(2 * twin.grad("embed.weight").norm().item(), rel=1e-5)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_gradient_set_to_none_leaves_its_parameter_alone(stage):
    engine, twin = train(Setup(stage).engine(), 1), Setup(stage).twin().train(1)
    engine.backward(engine(batch(1)))
    engine.module.embed.weight.grad = None
    assert engine.module.gain.grad.norm() > 0 and engine.module.embed.weight.grad is None
    engine.step()
    assert_close({"": engine.module.embed.weight.detach().clone()}, {"": twin.params["embed.weight"]})


@pytest.mark.parametrize("setup", [Setup(1, "bf16"), Setup(2), Setup(3)], ids=str)
def test_a_backward_pass_outside_the_engine_adds_each_ranks_own_gradient(setup):
    def penalty(model, data):
        return getattr(model, "module", model).embed.weight.float().square().sum() * (data.rank + 1) / 10

    engine, twin = setup.engine(), setup.twin()
    engine.backward(engine(batch(0)))
    penalty(engine, batch(0)).backward()
    twin.backward(0)
    twin.backward(0, loss_of=penalty)
    twin.assert_grads(engine.grads.items())


@pytest.mark.parametrize("stage", [2, 3])
def test_a_gradient_that_is_kept_past_the_update_keeps_its_values(stage):
    engine, twin = Setup(stage, clip=0.01).engine(), Setup(stage).twin()
    engine.backward(engine(batch(0)))
    kept = engine.module.embed.weight.grad.detach()
    engine.step()
    micro_step(engine, 1)
    twin.backward(0)
    assert_close({"": kept.clone()}, {"": twin.grad("embed.weight")})
    assert not kept.zero_().any()


@pytest.mark.ranks(2, 3)
def test_edits_that_differ_between_the_ranks_are_refused():
    engine = Setup(2).engine()
    engine.backward(engine(batch(0)))
    grad = engine.module.embed.weight.grad
    with pytest.raises(RankMismatchError, match="same edit"):
        grad.mul_(rank() + 2)
    with pytest.raises(RankMismatchError, match="different values"):
        grad.add_(batch(0).randn(11, 7))
    if rank() == 0:
        with pytest.raises(RankMismatchError, match="Only some ranks"):
            grad.zero_()
    dist.barrier()
    engine.step()
    Setup(2).twin().train(1).assert_weights(engine)
