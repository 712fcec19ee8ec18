"""Parameters that are unfrozen or added to the optimizer after `initialize`."""

import pytest
import torch
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import DEVICE, EACH_STORAGE, Net, Setup, assert_close, assert_identical, batch, train, weights
from optimizers import adafactor, adamw, decaying_sgd
from torch import nn
from whole_layout import slow

pytestmark = pytest.mark.filterwarnings("error:deepspeed_ext")


def but_the_second_block(make):
    return lambda params: make([param for number, param in enumerate(params) if not 8 <= number < 14])


def unfreeze(model, optimizer):
    model.frozen.requires_grad_(True)


def add_group(model, optimizer):
    optimizer.add_param_group({"params": list(model.blocks[1].parameters()), "lr": 0.03})


def add_parameter(model, optimizer):
    model.head.bias = nn.Parameter(torch.zeros(11, device=DEVICE, dtype=model.gain.dtype))
    optimizer.add_param_group({"params": [model.head.bias]})


CHANGES = [unfreeze, add_group, add_parameter]


def change_both(change, engine, twin):
    change(engine.module, engine.optimizer), change(twin.model, twin.optimizer)
    twin.params = dict(twin.model.named_parameters())
    twin.start.setdefault("head.bias", torch.zeros(11, device=DEVICE))


def step(twin, updates, start):
    for number in range(updates):
        twin.model.zero_grad()  # as the engine's step has
        twin.train(1, start + number * twin.setup.gas)
    return twin


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, "bf16", gas=2, persist_below=100)], ids=str)
@pytest.mark.parametrize(
    ("change", "make"), [(unfreeze, adamw), (add_parameter, decaying_sgd), slow(add_group, adafactor)]
)
def test_they_train(setup, change, make):
    make = but_the_second_block(make)
    engine, twin = train(setup.engine(Net, make), 2), step(setup.twin(Net, make), 2, 0)
    change_both(change, engine, twin)
    step(twin, 3, 10).assert_weights(train(engine, 3, start=10))


@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.ranks(2)
def test_a_group_that_is_added_between_backward_and_step(stage):
    make = but_the_second_block(adamw)
    engine, twin = Setup(stage).engine(Net, make), Setup(stage).twin(Net, make)
    engine.backward(engine(batch(0))), twin.backward(0)
    change_both(add_group, engine, twin)
    engine.step(), twin.step()
    twin.assert_weights(engine)
    param, twins = engine.module.blocks[1].up.weight, twin.model.blocks[1].up.weight
    assert_close({"": safe_get_full_fp32_param(param)}, {"": twins.detach()})
    assert_close({"": safe_get_full_optimizer_state(param, "exp_avg")}, {"": twin.optimizer.state[twins]["exp_avg"]})


@pytest.mark.parametrize(
    ("saving", "loading"),
    [
        (Setup(2, "bf16"), Setup(2, "bf16")),
        (Setup(3), Setup(1)),
        slow(Setup(1), Setup(3)),
        slow(Setup(3, "bf16", offload=True), Setup(3, "bf16", offload=True)),
        slow(Setup(0, "bf16"), Setup(0, "bf16")),
    ],
    ids=str,
)
@pytest.mark.parametrize("make", [adamw, slow(adafactor)])
def test_resuming_takes_on_what_was_unfrozen(saving, loading, make, shared_path):
    make = but_the_second_block(make)
    engine, resumed = train(saving.engine(Net, make), 1), loading.engine(Net, make)
    for change in CHANGES:
        change(engine.module, engine.optimizer)
    train(engine, 2, start=1).save_checkpoint(shared_path)
    if saving.stage > 1:
        converted = get_fp32_state_dict_from_zero_checkpoint(shared_path)
        assert_identical(converted["frozen.weight"].float(), weights(engine)["frozen.weight"].cpu())
    add_group(resumed.module, resumed.optimizer), add_parameter(resumed.module, resumed.optimizer)
    resumed.load_checkpoint(shared_path)
    unfreeze(resumed.module, None)
    compare = assert_identical if saving == loading else assert_close
    compare(*(weights(train(each, 2, start=3)) for each in (resumed, engine)))


@pytest.mark.parametrize("stage", [2, slow(3)])
@pytest.mark.ranks(2)
def test_resuming_with_it_trainable_from_the_start_and_rolling_back(stage, shared_path):
    def unfrozen():
        return Net().requires_grad_(True)

    engine, twin = train(Setup(stage).engine(Net, adamw), 1), Setup(stage).twin(Net, adamw).train(1)
    engine.save_checkpoint(shared_path, "before")
    change_both(unfreeze, engine, twin)
    train(engine, 2, start=1).save_checkpoint(shared_path, "after")
    (resumed := Setup(stage).engine(unfrozen, adamw)).load_checkpoint(shared_path, "after")
    engine.load_checkpoint(shared_path, "before")
    twin.train(3, start=1).assert_weights(train(resumed, 1, start=3))
    twin.assert_weights(train(engine, 3, start=1))
