"""Training loops that plain PyTorch accepts, and changes to the model between updates."""

import dataclasses

import pytest
import torch
import torch.distributed.nn.functional as differentiable
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from harness import DEVICE, STAGES, Setup, assert_close, batch, micro_step, sgd, train, weights
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext import DeepSpeedExtError, full_param


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.temperature = nn.Parameter(torch.ones(2))  # for the loss alone

    def forward(self, x):
        return self.second(torch.tanh(self.first(x.to(self.temperature.dtype))))


def plain(model, data):
    return model(data.randn(2, 6)).square().mean()


def regularised(model, data):
    module = getattr(model, "module", model)
    return plain(model, data) * module.temperature.sum() + full_param(module.first.weight).square().sum()


def penalty(model, data):
    x = data.randn(2, 6).requires_grad_()
    return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)[0].square().sum()


LOSSES = {
    "regularised": regularised,
    "twice through": lambda model, data: model(model(data.randn(2, 6))).square().mean(),
    "penalised": lambda model, data: plain(model, data) + penalty(model, data),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", STAGES)
def test_backward_called_on_the_loss_divides_every_term_once(stage):
    setup = Setup(stage, gas=3)
    engine, twin = setup.engine(Small), setup.twin(Small)
    for loss_of in LOSSES.values():
        for number in range(3):
            loss_of(engine, batch(number)).backward()
            engine.step()
            twin.backward(number, loss_of=loss_of)
        twin.step()
        twin.assert_weights(engine)


def test_stage_3_takes_a_penalty_in_a_second_backward():
    setup = Setup(3)
    engine, twin = setup.engine(Small), setup.twin(Small)
    later = penalty(engine, batch(0))
    engine.backward(plain(engine, batch(0)))
    engine.backward(later)
    twin.backward(0, loss_of=LOSSES["penalised"])
    twin.assert_grads(engine.grads.items())


@dataclasses.dataclass
class Box:
    value: torch.Tensor


class Secretive(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.way, self.weight = way, nn.Parameter(torch.randn(6, 6))

    def forward(self, x):
        self.aux = x @ self.weight
        return {"box": Box(self.aux), "box in a tuple": (Box(self.aux), 1), "nothing": None, "indices": x.argmax()}[
            self.way
        ]


class WithSecret(nn.Module):
    def __init__(self, way):
        super().__init__()
        self.first, self.secretive = nn.Linear(6, 6), Secretive(way)

    def forward(self, data):
        self.secretive(self.first(data.randn(2, 6)))
        return vars(self.secretive).pop("aux").square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["box", "box in a tuple", "nothing", "indices"])
def test_stage_3_modules_whose_results_leave_unseen(way):
    setup = Setup(3)
    engine, twin = setup.engine(lambda: WithSecret(way)), setup.twin(lambda: WithSecret(way))
    for number, loss in enumerate([engine(batch(0)), engine(batch(1))]):
        engine.backward(loss)
        twin.backward(number)
    twin.assert_grads(engine.grads.items())


@pytest.mark.parametrize("stage", STAGES)
def test_evaluation_and_reads_in_inference_mode(stage):
    setup = Setup(stage, gas=2, sync="step")
    engine = setup.engine()
    for number in range(4):
        with torch.inference_mode():
            engine(batch(9))
            if number % 2:
                assert max(engine.grads.norms().values()) > 0
        micro_step(engine, number)
    setup.twin().train(2).assert_weights(engine)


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


def test_a_local_hook_cannot_be_bypassed():
    setup = Setup(2)
    engine = setup.engine()
    engine.register_grad_hook(lambda name, grad: None, kind="local")
    with pytest.raises(DeepSpeedExtError, match='"local" hook cannot see it'):
        engine.module(batch(0)).backward()
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


class WithPositions(Small):
    def forward(self, data):
        x = data.randn(6, 6) + self.second.weight
        return checkpoint(self.first, x, use_reentrant=True).square().mean()


@pytest.mark.parametrize("stage", [0, 3])
def test_a_probe_through_a_checkpoint_that_only_another_weight_feeds(stage):
    setup = Setup(stage)
    engine, twin = setup.engine(WithPositions), setup.twin(WithPositions)
    with engine.probe("first.weight") as probe:
        engine.backward(engine(batch(0)))
    twin.backward(0)
    assert_close(dict(probe.grads.items()), {"first.weight": twin.grad("first.weight")})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_stage_0_clears_a_parameter_outside_the_model(precision):
    outsider = nn.Parameter(torch.ones(1, device=DEVICE, dtype=torch.bfloat16 if precision == "bf16" else None))
    engine = Setup(0, precision).engine(Small, lambda params: torch.optim.SGD([*params, outsider], lr=0.125))
    for number in range(4):
        engine.backward(plain(engine, batch(number)) + outsider.sum())
        engine.step()
    assert outsider.item() == 0.5


def test_stage_0_follows_a_cast_and_a_replaced_parameter():
    setup = Setup(0)
    engine, twin = setup.engine(Small), Setup(0, "bf16").twin(Small)
    layer, params = engine.module.first, engine.optimizer.param_groups[0]["params"]
    layer.weight = params[1] = nn.Parameter(layer.weight.detach().clone())
    engine.module.bfloat16()
    before = weights(engine)["first.weight"]
    engine.backward(plain(engine, batch(0)))
    twin.backward(0, loss_of=plain)
    twin.assert_grads(engine.grads.items())
    engine.step()
    assert not torch.equal(weights(engine)["first.weight"], before)


def test_complex_parameters_are_refused_by_name():
    with pytest.raises(DeepSpeedExtError, match="weight is complex"):
        Setup(0).engine(lambda: nn.Linear(2, 2, dtype=torch.complex64), sgd)


def test_stage_3_keeps_a_window_across_offload_states(monkeypatch):
    setup, move = Setup(3, gas=2), torch.Tensor.to
    engine = setup.engine()
    micro_step(engine, 0)
    with monkeypatch.context() as patch:  # between devices a move copies
        patch.setattr(torch.Tensor, "to", lambda *args, **kwargs: move(*args, **kwargs).clone())
        engine.offload_states(include=[OffloadStateTypeEnum.lp_grads], pin_memory=False)
        engine.reload_states()
    micro_step(engine, 1)
    setup.twin().train(1).assert_weights(engine)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("setup", [Setup(0, gas=2), Setup(0, gas=2, sync="backward"), Setup(1, gas=2)], ids=str)
def test_a_submodules_zero_grad_in_mid_window_warns(setup, set_to_none, monkeypatch):
    engine, warnings = setup.engine(), []
    monkeypatch.setattr("deepspeed_ext.gradients.exposure.warn", warnings.append)
    micro_step(engine, 0)
    engine.module.blocks[0].zero_grad(set_to_none)
    micro_step(engine, 1)
    assert len(warnings) == 1 and "blocks.0" in warnings[0]
