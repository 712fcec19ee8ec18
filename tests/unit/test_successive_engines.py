"""Frameworks build one engine after another on a model, and leave the old ones to the garbage collector."""

import functools
import gc
import weakref

import pytest
import torch
from harness import Net, Setup, assert_identical, batch, initialize, rank, seeded, train, weights

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)
plain_sgd = functools.partial(torch.optim.SGD, lr=0.1)


class ReadsAcross(Net):
    """Uses a weight without calling its module, as fused losses do."""

    def forward(self, data):
        return super().forward(data) + self.unused.weight.square().sum()


def test_an_old_engine_may_be_collected_in_mid_forward_on_one_rank():
    setup, model = Setup(3), seeded(Net)
    old, *_ = deepspeed_ext.initialize(model=model, optimizer=plain_sgd(model.parameters()), config=setup.config())
    train(old, 1)
    for hooks in (model._forward_pre_hooks, model._forward_hooks):  # as Lightning does; they keep the engine alive
        hooks.clear()
    engine = initialize(model=model, optimizer=plain_sgd(model.parameters()), config=setup.config())
    holder, old = [old], weakref.ref(old)

    def collect(*unused):
        if rank() == 0 and holder:
            holder.clear()
            gc.collect()

    model.blocks[1].up.register_forward_pre_hook(collect)
    setup.twin(make_optimizer=plain_sgd).train(3).assert_weights(train(engine, 2, start=1))
    assert (old() is None) == (rank() == 0)
    for left in holder:
        left.destroy()


def test_an_engine_that_gets_its_model_back_gathers_weights_that_other_modules_read():
    setup = Setup(3)
    engine = train(setup.engine(ReadsAcross), 1)
    evaluator = initialize(model=engine.module, config=setup.config())
    with torch.no_grad():
        evaluator(batch(9))
    evaluator.destroy()
    setup.twin(ReadsAcross).train(3).assert_weights(train(engine, 2, start=1))


def test_an_engine_without_an_optimizer_ignores_the_settings_for_training(caplog):
    """TRL builds its reference and reward models from the config of the trained one."""
    config = Setup(3, sync="step").config(ext={"monitor": {"select": "*.lora_*"}})
    with torch.no_grad():
        loss = initialize(model=seeded(Net), config=config)(batch(0))
    torch.testing.assert_close(loss, Setup(3).twin().model(batch(0)))
    assert "deepspeed_ext" not in caplog.text


class Counts(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(2**40))

    def forward(self, data):
        self.calls += 1
        return super().forward(data)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_a_stage_3_engine_without_an_optimizer_loads_a_checkpoint(precision, shared_path):
    setup = Setup(3, precision)
    saved = train(setup.engine(Counts), 1)
    saved.save_checkpoint(shared_path, client_state={"epoch": 7})
    evaluator = initialize(model=Counts(), config=setup.config())
    with torch.no_grad():
        evaluator(batch(0))  # which leaves some weights whole
        assert evaluator.load_checkpoint(shared_path, load_optimizer_states=False)[1]["epoch"] == 7
        assert evaluator.module.calls == 2**40 + 1
        assert_identical(evaluator(batch(1)), saved(batch(1)))
    assert_identical(weights(evaluator), weights(saved))

    (other := Net()).unused = torch.nn.Linear(3, 4)
    before = weights(misfit := initialize(model=other, config=setup.config()))
    with pytest.raises(DeepSpeedExtError, match=r"does not fit the model: unused\.weight.*unused\.bias"):
        misfit.load_checkpoint(shared_path)
    assert_identical(weights(misfit), before)
