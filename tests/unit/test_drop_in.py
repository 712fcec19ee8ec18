"""With no new feature in use, the engine is DeepSpeed's."""

import argparse
import functools
import inspect
import json
import logging

import deepspeed
import pytest
import torch
from deepspeed.runtime.zero.stage3 import unwrap_model_for_generation
from deepspeed.utils import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_get_local_grad,
    safe_set_full_fp32_param,
    safe_set_full_grad,
)
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import (
    DEVICE,
    EVERY_LAYOUT,
    Net,
    Setup,
    assert_close,
    assert_identical,
    assert_ours_ran,
    assert_trained_to,
    batch,
    initialize,
    master_weights,
    rank,
    seeded,
    sgd,
    skip_unless_deepspeed_has,
    train,
    weights,
)
from small_model import Small

import deepspeed_ext
from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.compat.names import is_before

adam = functools.partial(torch.optim.AdamW, lr=1e-2, weight_decay=0)  # DeepSpeed would decay the unused layer
FP32_LAYOUTS = [setup for setup in EVERY_LAYOUT if setup.precision == "fp32"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("gas", [1, 3])
@pytest.mark.parametrize("setup", [*FP32_LAYOUTS, Setup(3, persist_below=1000), Setup(3, persist_below=0)], ids=str)
@pytest.mark.pairwise
def test_bitwise_equal_to_stock_in_fp32(setup, gas):
    setup = setup.but(gas=gas)
    stock, ours = (train(setup.engine(stock=stock), 3) for stock in (True, False))
    assert_identical(weights(ours), weights(stock))
    stock, ours = (train(setup.engine(make_optimizer=adam, stock=stock), 3) for stock in (True, False))
    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=1e-6)  # our kernel rounds otherwise
    assert_ours_ran(ours)
    assert isinstance(ours, type(stock)) and isinstance(ours.optimizer, type(stock.optimizer))
    counters = ("global_steps", "global_samples", "micro_steps", "skipped_steps")
    assert [getattr(ours, name) for name in counters] == [getattr(stock, name) for name in counters]


# On stage 0 DeepSpeed's fp16 update is wrong, and its fp32 clipping fails on a scalar; the twin covers those.
@pytest.mark.parametrize(
    "setup", [setup for setup in EVERY_LAYOUT if setup.stage or setup.precision == "bf16"], ids=str
)
@pytest.mark.pairwise
def test_within_rounding_of_stock_with_clipping(setup):
    if setup == Setup(1, "fp16", fp32_accumulation=True) and is_before("0.19.8"):
        pytest.skip("this DeepSpeed itself differs from the twin")
    setup = setup.but(gas=2, clip=0.3)
    stock, ours = train(setup.engine(stock=True), 2), train(setup.engine(), 2)
    assert_trained_to(ours, master_weights(stock), setup.twin().start, setup.precision)
    if stock.get_global_grad_norm() is not None:
        assert float(ours.get_global_grad_norm()) == pytest.approx(float(stock.get_global_grad_norm()), rel=0.03)


OPTIONS = [
    (0, {}, {"gradient_predivide_factor": 4.0}),
    (0, {}, {"prescale_gradients": True}),
    (0, {}, {"gradient_allreduce_op": "sum"}),
    (0, {}, {"wall_clock_breakdown": True, "steps_per_print": 1}),
    (1, {"overlap_comm": True, "round_robin_gradients": True}, {}),
    (2, {"contiguous_gradients": False, "reduce_scatter": False}, {"gradient_allreduce_op": "sum"}),
    (2, {"parameter_alignment": True}, {"communication_data_type": "bf16"}),
    (2, {"compute_grad_norm": False}, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
    (3, {"reduce_scatter": False, "sub_group_size": 50}, {"wall_clock_breakdown": True}),
    (3, {"stage3_max_live_parameters": 100, "stage3_prefetch_bucket_size": 0}, {}),
    (3, {"stage3_max_reuse_distance": 10**9, "stage3_prefetch_bucket_size": 10**9}, {}),
    (3, {"leaf_module": {"names": ["blocks.0"]}, "memory_efficient_linear": False}, {}),
    (3, {}, {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "zero", "extra"), OPTIONS, ids=str)
def test_deepspeeds_options(stage, zero, extra):
    skip_unless_deepspeed_has(zero)
    if "contiguous_gradients" in zero and is_before("0.19.8"):
        pytest.skip("this DeepSpeed itself differs from the twin, and does not sum")
    setup = Setup(stage, gas=2)
    stock, ours = (train(setup.engine(stock=stock, zero=zero, **extra), 3) for stock in (True, False))
    is_rounded = "torch_autocast" in extra or "communication_data_type" in extra
    assert_trained_to(ours, weights(stock), setup.twin().start, "bf16" if is_rounded else "fp32")
    assert_ours_ran(ours)


@pytest.mark.parametrize("setup", [Setup(0, "bf16"), Setup(2, offload=True), Setup(3, "fp16", offload=True)], ids=str)
@pytest.mark.ranks(2)
def test_optimizer_and_scheduler_from_the_config(setup):
    blocks = {
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "eps": 1e-3}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 1e-2, "warmup_num_steps": 4}},
    }
    setup = setup.but(clip=0.3)
    # At stage 0, DeepSpeed begins with a step on zero gradients.
    engines = (setup.but(stage=setup.stage or int(stock)).engine(Net, None, stock, **blocks) for stock in (True, False))
    stock, ours = (train(engine, 3) for engine in engines)
    assert_trained_to(ours, master_weights(stock), setup.twin().start, setup.precision)
    assert ours.get_lr() == stock.get_lr()


@pytest.mark.parametrize("stock_saves", [True, False])
@pytest.mark.parametrize("setup", [*FP32_LAYOUTS, Setup(1, "bf16", fp32_accumulation=True), Setup(3, "fp16")], ids=str)
@pytest.mark.pairwise
def test_checkpoints_load_both_ways(setup, stock_saves, shared_path):
    saver = train(setup.engine(stock=stock_saves), 2)
    saver.save_checkpoint(shared_path)
    loader = train(setup.engine(stock=not stock_saves), 1, start=50)
    loader.load_checkpoint(shared_path)
    assert_identical(weights(loader), saved := weights(saver))
    if setup.stage >= 2 and setup.precision == "fp32":
        consolidated = get_fp32_state_dict_from_zero_checkpoint(shared_path)
        assert_identical({name: consolidated[name].to(DEVICE) for name in saved}, saved)
    start = master_weights(saver)
    assert_trained_to(train(loader, 2, start=2), master_weights(train(saver, 2, start=2)), start, setup.precision)
    assert loader.global_steps == 4


@pytest.mark.parametrize("setup", FP32_LAYOUTS, ids=str)
def test_safe_set_full_grad_reaches_clipping_and_the_update(setup):
    setup = setup.but(clip=0.5)
    engine, twin = setup.engine(), setup.twin()
    engine.backward(engine(batch(0)))
    twin.backward(0)
    for name in ("gain", "blocks.0.down.bias", "embed.weight"):
        twin.params[name].grad = torch.full_like(twin.params[name], 0.25)
        safe_set_full_grad(engine.module.get_parameter(name), twin.params[name].grad)
    twin.assert_grads(engine.grads.items())
    engine.step()
    twin.step()
    twin.assert_weights(engine)


class EvenlyShared(Small):
    """At stage 3, DeepSpeed can only write a weight whose size divides by the number of ranks."""

    def forward(self, data):
        return super().forward(data.randn(2, 6)).square().mean()


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_safe_access_to_weights_and_optimizer_state(stage):
    stock, ours = (train(Setup(stage).engine(EvenlyShared, stock=stock), 1) for stock in (True, False))
    results = []
    for engine in (stock, ours):
        weight, written = engine.module.first.weight, torch.arange(36.0, device=DEVICE).view(6, 6) / 36
        safe_set_full_fp32_param(weight, written)
        assert_identical(safe_get_full_fp32_param(weight), written)
        if engine is stock:  # whose model may get it only with the next update
            with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
                weight.data.copy_(written)
        train(engine, 1, start=1)
        results.append(
            {"w": safe_get_full_fp32_param(weight), "m": safe_get_full_optimizer_state(weight, "momentum_buffer")}
        )
    assert_close(*results)


def test_stage_3_gradients_stay_readable_after_the_step():
    stock, ours = (train(Setup(3, clip=0.1).engine(stock=stock), 2) for stock in (True, False))
    for read in (safe_get_local_grad, safe_get_full_grad):
        assert_close({"g": read(ours.module.embed.weight)}, {"g": read(stock.module.embed.weight)})


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.ranks(2)
def test_step_called_on_the_returned_optimizer(stage):
    setup = Setup(stage, clip=0.5)
    engine = setup.engine()
    for number in range(2):
        engine.backward(engine(batch(number)))
        engine.optimizer.step()
        engine.optimizer.zero_grad()
    setup.twin().train(2).assert_weights(engine)


def test_evaluation_submodule_calls_and_gathers_between_steps():
    setup = Setup(3)
    engine, twin = setup.engine(), setup.twin()
    model, x = engine.module, batch(0).randn(2, 7)
    for number in range(3):
        loss = engine(batch(number))
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            pass  # leaves even the small parameters partitioned
        engine.backward(loss)
        engine.step()
        twin.train(1, start=number)
        with torch.no_grad():
            assert engine(batch(9)).item() == pytest.approx(twin.model(batch(9)).item(), rel=1e-4)
            with unwrap_model_for_generation(engine):
                assert model(batch(9)).item() == pytest.approx(twin.model(batch(9)).item(), rel=1e-4)
            assert_close({"y": model.blocks[1](x)}, {"y": twin.model.blocks[1](x)})
    twin.assert_weights(engine)


def test_signature_config_in_args_and_results(shared_path):
    assert inspect.signature(deepspeed_ext.initialize).parameters == inspect.signature(deepspeed.initialize).parameters
    path = shared_path / f"{rank()}.json"
    path.write_text(json.dumps(Setup(1).config()))
    model, args = seeded(Net), argparse.Namespace(deepspeed_config=str(path))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer := sgd(model.parameters()), 1)
    results = deepspeed_ext.initialize(args, model, optimizer, training_data=[0] * 12, lr_scheduler=scheduler)
    engine = results[0]
    assert results[1:] == (engine.optimizer, engine.training_dataloader, scheduler) and results[2] is not None
    assert args.deepspeed_config == str(path) and deepspeed.dist is deepspeed.comm
    engine.destroy()
    assert "zero_grad" not in vars(model)


def test_a_feature_with_its_own_path_trains_as_stock_and_our_calls_raise(caplog):
    config = Setup(2).config(deepspeed_ext={}, optimizer={"type": "Muon", "params": {"lr": 0.01}})
    with caplog.at_level(logging.WARNING, "deepspeed_ext"):
        ours = initialize(model=seeded(Net), config=config)
    assert caplog.text.count("Muon under ZeRO is on") == (rank() == 0)
    assert type(ours.optimizer).__module__.startswith("deepspeed.")
    for call in (lambda: ours.grads.norms(), lambda: ours.register_step_hook(print), ours.probe):
        with pytest.raises(DeepSpeedExtError, match="not available with Muon"):
            call()
    with torch.compiler.set_stance("force_eager"):
        stock = initialize(stock=True, model=seeded(Net), config=config)
        assert_identical(weights(train(ours, 2)), weights(train(stock, 2)))
    with pytest.raises(DeepSpeedExtError, match=r"does not support the .deepspeed_ext. settings"):
        initialize(model=seeded(Net), config=config | {"deepspeed_ext": {"sync": "step"}})
