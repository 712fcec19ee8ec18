"""Backward passes that the program starts itself, with `loss.backward()`."""

import pytest
from harness import STAGES, Setup, batch, train
from small_model import LOSSES, Small

from deepspeed_ext import DeepSpeedExtError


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
def test_backward_that_bypasses_the_engine_is_still_reduced(stage):
    setup = Setup(stage)
    engine, twin = setup.engine(), setup.twin()
    engine.module(batch(0)).backward()
    engine.backward(engine(batch(1)))
    engine.module(batch(2)).backward()
    engine.step()
    for number in range(3):
        twin.backward(number)
    twin.step()
    twin.assert_weights(engine)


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


def test_a_local_hook_cannot_be_bypassed():
    setup = Setup(2)
    engine = setup.engine()
    engine.register_grad_hook(lambda name, grad: None, kind="local")
    with pytest.raises(DeepSpeedExtError, match='"local" hook cannot see it'):
        engine.module(batch(0)).backward()
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))
