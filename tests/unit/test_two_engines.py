"""One graph through two engines, and two engines on one model."""

import functools

import pytest
import torch
from harness import Setup, assert_close, batch, initialize, train
from small_model import Small, plain
from torch import nn

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)


def pair():
    return nn.ModuleList([Small(), Small()])


def chained(models, data):
    return models[1](models[0](data.randn(2, 6))).float().square().mean()


def engines(setup, **config_of_second):
    return [setup.engine(lambda: pair()[0]), setup.engine(lambda: pair()[1], **config_of_second)]


@pytest.mark.parametrize("setup", [*(Setup(stage, gas=2) for stage in (0, 2, 3)), Setup(2, "fp16", gas=2)], ids=str)
def test_one_loss_trains_both(setup):
    other_scale = {"fp16": {"enabled": True, "loss_scale": 512}} if setup.precision == "fp16" else {}
    both, twin = engines(setup, **other_scale), setup.twin(pair)
    for number in range(4):
        both[0].backward(chained(both, batch(number)))
        twin.backward(number, loss_of=chained)
        twin.assert_grads({f"{i}.{name}": grad for i, engine in enumerate(both) for name, grad in engine.grads.items()})
        for engine in both:
            engine.step()
        if number % 2:
            twin.step()


def test_the_backward_of_a_stock_engine_is_not_divided_again():
    setup = Setup(2, gas=2)
    both, twin = [setup.engine(lambda: pair()[0], stock=True), setup.engine(lambda: pair()[1])], setup.twin(pair)
    both[0].backward(chained(both, batch(0)))
    twin.backward(0, loss_of=chained)
    assert_close({"g": both[1].grads.full("first.weight")}, {"g": twin.grad("1.first.weight")})


def test_a_frozen_critic_opens_no_window():
    both = engines(Setup(2, "fp16"))
    both[1].requires_grad_(False)
    both[0].backward(chained(both, batch(0)))
    assert not both[1]._training.window.is_open and both[0].grads.norms()["first.weight"] > 0


@pytest.mark.parametrize("stage", [0, 3])
def test_a_probe_does_not_train_the_other_engine(stage):
    setup = Setup(stage)
    (first, second), twin = engines(setup), setup.twin(pair)
    with pytest.raises(DeepSpeedExtError, match="Enter a probe of that one too"), first.probe("first.weight"):
        first.backward(chained([first, second], batch(0)))
    with first.probe("first.weight") as probe, second.probe():
        first.backward(chained([first, second], batch(0)))
    twin.backward(0, loss_of=chained)
    assert_close({"g": probe.grads.full("first.weight")}, {"g": twin.grad("0.first.weight")})
    twin = setup.twin(lambda: pair()[1])
    second.backward(plain(second, batch(1)))
    twin.backward(1, loss_of=plain)
    twin.assert_grads(second.grads.items())


def test_stage_3_training_outlives_an_evaluation_engine_on_its_model():
    setup = Setup(3)
    engine = train(setup.engine(), 1)
    evaluator = initialize(model=engine.module, config=setup.config())
    with torch.no_grad():
        evaluator(batch(9))
    evaluator.destroy()
    setup.twin().train(3).assert_weights(train(engine, 2, start=1))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_a_second_engine_takes_over_a_model(stage):
    setup, plain_sgd = Setup(stage), functools.partial(torch.optim.SGD, lr=0.1)
    model = train(setup.engine(make_optimizer=plain_sgd), 1).module
    second = initialize(model=model, optimizer=plain_sgd(model.parameters()), config=setup.config())
    setup.twin(make_optimizer=plain_sgd).train(3).assert_weights(train(second, 2, start=1))
    assert deepspeed_ext.get_engine(model) is second
