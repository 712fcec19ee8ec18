"""Backward passes that the program starts itself, with `loss.backward()`."""

import dataclasses

import pytest
import torch
from harness import STAGES, Setup, batch, train
from small_model import LOSSES, Small
from torch import nn
from torch.utils.checkpoint import checkpoint

from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)


@pytest.mark.parametrize(
    "setup", [*(Setup(stage, gas=2) for stage in STAGES), Setup(2, "fp16"), Setup(0, "fp16")], ids=str
)
def test_backward_called_on_the_loss(setup):
    engine = setup.engine()
    if setup.precision == "fp16":
        with pytest.raises(DeepSpeedExtError, match="must be scaled"):
            engine(batch(9)).backward()
    for number in range(2 * setup.gas):
        inputs = [param for param in engine.parameters() if param.requires_grad] if number == 1 else None
        engine.scale(engine(batch(number))).backward(inputs=inputs)
        engine.step()
    setup.twin().train(2).assert_weights(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_backward_that_bypasses_the_engine_is_divided_and_reduced_alike(stage):
    setup = Setup(stage, gas=3)
    engine, twin = setup.engine(), setup.twin()
    for number, model in enumerate([engine.module, engine, engine.module]):
        loss = model(batch(number))
        engine.backward(loss) if model is engine else loss.backward()
        engine.step()
        engine.zero_grad()
    twin.train(1).assert_weights(engine)


def test_autograd_grad_is_not_divided():
    engine, twin = Setup(2, gas=3).engine(), Setup(2).twin()
    found = [torch.autograd.grad(model(batch(0)), model.gain)[0] for model in (engine.module, twin.model)]
    torch.testing.assert_close(*found)


def test_one_call_of_scale_serves_one_pass():
    engine = Setup(2, "fp16").engine()
    engine.scale(engine.module(batch(0))).backward()
    with pytest.raises(DeepSpeedExtError, match="must be scaled"):
        engine(batch(1)).backward()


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


def test_a_local_hook_cannot_be_bypassed():
    setup = Setup(2)
    engine = setup.engine()
    engine.register_grad_hook(lambda name, grad: None, kind="local")
    with pytest.raises(DeepSpeedExtError, match='"local" hook cannot see it'):
        engine.module(batch(0)).backward()
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


@dataclasses.dataclass(slots=True)
class Output:
    policy: torch.distributions.Normal


class Boxing(Small):
    def forward(self, x):
        return Output(torch.distributions.Normal(super().forward(x), 1))


@pytest.mark.parametrize("setup", [Setup(0, gas=2), Setup(3, gas=2), Setup(2, "fp16", gas=2)], ids=str)
def test_outputs_inside_objects(setup):
    def loss_of(model, data):
        return model(data.randn(2, 6)).policy.mean.float().square().mean()

    engine, twin = setup.engine(Boxing), setup.twin(Boxing)
    engine.scale(loss_of(engine, batch(0))).backward()
    twin.backward(0, loss_of=loss_of)
    twin.assert_grads(engine.grads.items())


class Headed(Small):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(6, 5)


def chunked(model, data):
    """The head runs after the engine, so backward reaches it first."""
    head = getattr(model, "module", model).head
    return sum(checkpoint(head, chunk, use_reentrant=True).square().mean() for chunk in model(data.randn(2, 6)))


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("engine_first", [False, True])
def test_a_head_outside_the_engine_and_both_ways_to_start_backward(stage, engine_first):
    setup = Setup(stage, gas=3)
    engine, twin = setup.engine(Headed), setup.twin(Headed)
    if engine_first:
        engine.backward(chunked(engine, batch(9)))
        engine.zero_grad()
    for number, backward in enumerate([torch.Tensor.backward, engine.backward, torch.Tensor.backward]):
        backward(chunked(engine, batch(number)))
        engine.step()
        twin.backward(number, loss_of=chunked)
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 2])
def test_an_unscaled_gradient_from_outside_the_engine_may_be_cleared_but_not_used(stage):
    setup = Setup(stage, "fp16")
    engine = setup.engine()
    engine.module(batch(9)).backward()
    for use in (engine.step, engine.grads.norms, lambda: engine.backward(engine(batch(9)))):
        with pytest.raises(DeepSpeedExtError, match="no loss scale"):
            use()
    engine.zero_grad()
    setup.twin().train(1).assert_weights(train(engine, 1))
