import logging
import math

import pytest
import torch
from harness import EACH_STORAGE, EVERY_LAYOUT, STAGES, Setup, assert_identical, batch, rank, train, weights

from deepspeed_ext import DeepSpeedExtError

NAME = "blocks.1.up.weight"


def run_window(engine, spoiled_micro_step, value=math.nan):
    def spoil(grad):
        grad = grad.clone()
        grad[2, 3] = value
        return grad

    for number in range(engine.gradient_accumulation_steps()):
        is_spoiled = rank() == 1 and number == spoiled_micro_step
        with engine.module.get_parameter(NAME).register_hook(spoil if is_spoiled else lambda grad: None):
            engine.backward(engine(batch(90 + number)))
        engine.step()


@pytest.mark.parametrize("setup", [*EVERY_LAYOUT, Setup(3, sync="step"), Setup(2, "bf16", sync="step")], ids=str)
@pytest.mark.pairwise
def test_the_update_is_skipped_and_the_origin_named(setup, caplog):
    setup = setup.but(gas=3, clip=float(setup.stage % 2))
    engine = train(setup.engine(), 1)
    before = weights(engine)
    for micro_step, value in enumerate([math.nan, math.inf, -math.inf]):
        run_window(engine, micro_step, value)
        assert engine.grads.nonfinite == [(NAME, 1, micro_step)] and not engine.was_step_applied()
    assert_identical(weights(engine), before)
    assert engine.skipped_steps == 3
    lines = [record.getMessage() for record in caplog.records if "NaN or Inf" in record.getMessage()]
    assert len(lines) == (3 if rank() == 0 and setup.precision != "fp16" else 0)  # for fp16 it is routine
    assert all(f"{NAME} (rank 1, micro-step {micro_step})" in line for micro_step, line in enumerate(lines))
    setup.twin().train(2).assert_weights(train(engine, 1, start=3))
    assert engine.grads.nonfinite == []


@pytest.mark.parametrize("stage", STAGES)
def test_raise_stops_every_rank_with_nothing_lost(stage):
    setup = Setup(stage, gas=2, clip=1.0)
    engine = setup.engine(ext={"on_nonfinite": "raise"})
    with pytest.raises(DeepSpeedExtError, match=rf"{NAME} \(rank 1, micro-step 0\)"):
        run_window(engine, 0)
    assert engine.grads.stats(NAME)[NAME].nonfinite == 1 and math.isnan(engine.grads.stats()[NAME].max_abs)
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


@pytest.mark.parametrize("stage", STAGES)
def test_a_loss_scale_finds_its_level_quietly_but_a_nan_loss_raises(stage, caplog):
    fp16 = {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}
    engine = Setup(stage, "fp16").engine(ext={"on_nonfinite": "raise"}, fp16=fp16)
    with caplog.at_level(logging.INFO, "deepspeed_ext"):
        train(engine, 10)
    assert 0 < engine.skipped_steps < 10 and engine.was_step_applied() and "NaN or Inf" not in caplog.text
    engine.backward(engine(batch(0)) * (math.nan if rank() == 1 else 1))
    with pytest.raises(DeepSpeedExtError, match=r"NaN or Inf.*The loss itself was not finite on rank 1,"):
        engine.step()


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_values_that_a_step_hook_writes_are_checked_and_can_mend(setup):
    engine = setup.engine()
    before = weights(engine)
    with engine.register_step_hook(lambda engine: engine.grads.set("gain", torch.tensor(math.inf))):
        train(engine, 1)
    assert {record.name for record in engine.grads.nonfinite} == {"gain"}
    assert_identical(weights(engine), before)
    engine.register_step_hook(lambda engine: engine.grads.set(NAME, engine.grads.full(NAME).nan_to_num()))
    run_window(engine, 0)
    assert engine.was_step_applied() and weights(engine)[NAME].isfinite().all()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_nan_put_into_one_ranks_grad_on_stage_0(precision):
    engine = Setup(0, precision).engine()
    before = weights(engine)
    engine.backward(engine(batch(0)))
    if rank() == 1:
        engine.module.embed.weight.grad.data[0, 0] = math.nan
    engine.step()
    assert engine.grads.nonfinite == [("embed.weight", 1, 0)]
    assert_identical(weights(engine), before)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("fp16", [{"loss_scale": 64}, {"initial_scale_power": 4, "loss_scale_window": 1}], ids=str)
def test_fp16_updates_have_the_right_size_also_when_the_scale_grows(stage, fp16):
    setup = Setup(stage, "fp16")
    engine = train(setup.engine(fp16={"enabled": True, **fp16}), 5)
    assert engine._training.stage.loss_scale() >= 64 and engine.skipped_steps == 0
    setup.twin().train(5).assert_weights(engine)


def test_stage_0_with_fused_adam_in_fp16():
    setup, settings = Setup(0, "fp16"), {"lr": 1e-2, "eps": 0.1, "weight_decay": 0.0}
    engine = setup.engine(make_optimizer=None, optimizer={"type": "AdamW", "params": settings})
    assert type(engine.optimizer).__name__ == "FusedStage0Optimizer"
    engine.backward(engine(batch(0)))
    twin = setup.twin()
    twin.backward(0)
    twin.assert_grads(engine.grads.items())
    engine.step()
    assert float(engine.get_global_grad_norm()) == pytest.approx(twin.step() or twin.norm, rel=0.01)


@pytest.mark.parametrize("setup", [*map(Setup, STAGES), Setup(2, gas=2, sync="step", bucket=10**6)], ids=str)
def test_the_origin_comes_before_the_layers_that_it_spread_to(setup, caplog):
    engine = setup.engine()

    def spoil(module, inputs, output):
        output.register_hook(lambda grad: grad * (math.nan if rank() == 1 else 1))

    with engine.module.blocks[1].up.register_forward_hook(spoil):
        train(engine, 1)
    layers = list(dict.fromkeys(record.name.rpartition(".")[0] for record in engine.grads.nonfinite))
    assert layers[:3] == ["blocks.1.up", "blocks.1.norm", "blocks.0.down"] and layers[-1] == "embed"
    assert ("first in blocks.1.up." in caplog.text) == (rank() == 0) and "The loss itself" not in caplog.text
