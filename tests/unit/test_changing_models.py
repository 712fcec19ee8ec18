"""Changes to the model, the optimizer or the place of their state after `initialize`."""

import copy

import pytest
import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from harness import DEVICE, Net, Setup, assert_close, batch, train, weights
from small_model import Small, plain
from torch import nn

import deepspeed_ext

pytestmark = pytest.mark.ranks(2)


def test_stage_0_takes_edits_to_grad_and_late_changes_to_the_model():
    def run(stock):
        engine = Setup(0, gas=2).engine(stock=stock)
        model = engine.module
        for number in range(6):
            if number == 2:
                model.frozen.requires_grad_(True)
                model.head.bias = torch.nn.Parameter(torch.zeros(11, device=DEVICE))
                engine.optimizer.add_param_group({"params": [model.head.bias]})
            engine.backward(engine(batch(number)))
            model.embed.weight.grad.mul_(2)
            model.blocks[0].up.bias.grad = model.blocks[0].up.bias.grad * 3
            if number % 2:
                model.gain.grad = None
            engine.step()
        return weights(engine)

    assert_close(run(stock=False), run(stock=True))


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


@pytest.mark.parametrize("setup", [Setup(0), Setup(3, persist_below=0)], ids=str)
def test_a_cast_to_float64_gets_a_named_error(setup):
    engine = train(setup.engine(), 1)
    engine.module.double()
    with pytest.raises(deepspeed_ext.DeepSpeedExtError, match=r"is now float64.*initialize again"):
        train(engine, 1)


def test_hooks_added_after_initialize_still_find_grad():
    engine, seen = Setup(2).engine(), []
    for param in engine.module.blocks.parameters():
        param.register_post_accumulate_grad_hook(lambda param: seen.append(param.grad.shape == param.shape))
    train(engine, 1)
    assert seen == [True] * 12


def test_offload_states_and_back():
    setup = Setup(3, "bf16")
    engine = train(setup.engine(lambda: Net().requires_grad_(True)), 1)
    kinds = [OffloadStateTypeEnum.lp_grads, OffloadStateTypeEnum.contiguous_grad_buffer]
    engine.offload_states(include=kinds, pin_memory=False)
    engine.reload_states()
    setup.twin(lambda: Net().requires_grad_(True)).train(2).assert_weights(train(engine, 1, start=1))


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_a_window_lasts_across_offload_states(stage, monkeypatch):
    setup, move = Setup(stage, gas=2, clip=0.5), torch.Tensor.to
    engine, twin = setup.engine(), setup.twin()
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        with monkeypatch.context() as patch:  # between devices a move copies
            patch.setattr(torch.Tensor, "to", lambda *args, **kwargs: move(*args, **kwargs).clone())
            engine.offload_states(include=[OffloadStateTypeEnum.lp_grads], pin_memory=False)
            if stage == 3:
                with pytest.raises(deepspeed_ext.DeepSpeedExtError, match="reload_states"):
                    engine.grads.norms()
            else:
                twin.assert_grads(engine.grads.items())
            engine.reload_states()
        twin.params["gain"].grad = torch.tensor(5.0, device=DEVICE)
        engine.grads.set("gain", twin.params["gain"].grad)
        engine.step()
    twin.step()
    twin.assert_weights(engine)


def test_a_copy_of_the_model_is_its_own():
    engine = Setup(0).engine()
    engine.backward(engine(batch(0)))
    copy.deepcopy(engine.module).zero_grad()
    assert engine.grads.norms()["gain"] > 0
