"""Reducing only at the step, and the one rule for `zero_grad`."""

import contextlib
import warnings

import pytest
import torch
from harness import (
    EACH_STORAGE,
    EVERY_LAYOUT,
    STAGES,
    Setup,
    Traffic,
    assert_identical,
    batch,
    micro_step,
    rank,
    train,
    weights,
    world_size,
)

from deepspeed_ext import DeepSpeedExtError


@pytest.mark.parametrize("setup", EVERY_LAYOUT, ids=str)
@pytest.mark.pairwise
def test_sync_at_the_step_reads_and_trains_right(setup):
    setup = setup.but(gas=3, sync="step", clip=0.5, persist_below=1000)
    engine, twin = setup.engine(), setup.twin()
    for number in range(6):
        loss = engine(batch(number))
        with Traffic() as traffic:
            engine.backward(loss)
        assert (traffic.calls > 0) == (number % 3 == 2)
        twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.step()
        if number % 3 == 2:
            twin.step()
    twin.assert_weights(engine)


@contextlib.contextmanager
def flag_cleared(engine):
    engine.require_backward_grad_sync = False
    yield
    engine.require_backward_grad_sync = True


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("holding", [lambda engine: engine.no_sync(), flag_cleared], ids=["no_sync", "flag"])
@pytest.mark.parametrize("held", [2, 3], ids=["last one syncs", "all held"])
@pytest.mark.pairwise
def test_n_micro_batches_cost_the_traffic_of_one(stage, holding, held):
    setup = Setup(stage, gas=3, sync="backward", persist_below=1000, bucket=10**6)
    engine, single = train(setup.engine(), 1), train(setup.but(gas=1).engine(), 1)
    with Traffic() as three:
        for number in range(3, 6):
            with holding(engine) if number - 3 < held else contextlib.nullcontext():
                micro_step(engine, number)
    with Traffic() as one:
        micro_step(single, 0)
    assert (three.calls, three.elements) == (one.calls, one.elements)
    setup.twin().train(2).assert_weights(engine)


@pytest.mark.parametrize("stage", STAGES)
def test_small_buckets_send_each_held_gradient_once(stage):
    def elements_sent(gas):
        engine = train(Setup(stage, gas=gas, sync="step", persist_below=1000).engine(), 1)
        with Traffic() as traffic:
            train(engine, 1)
        return traffic.elements

    assert elements_sent(4) == elements_sent(1)


def test_stage_3_with_partitioned_weights_holds_back_too():
    setup = Setup(3, gas=3, sync="step", persist_below=0)
    engine = setup.engine()
    micro_step(engine, 0)
    micro_step(engine, 1)
    assert engine._training.window.reducer.buckets_reduced == 0
    micro_step(engine, 2)
    setup.twin().train(2).assert_weights(train(engine, 1, start=3))


@pytest.mark.parametrize("stage", [0, 2])
def test_ranks_may_hold_back_different_numbers_of_micro_batches(stage):
    setup = Setup(stage)
    engine, twin = setup.engine(), setup.twin()
    with engine.no_sync():
        for number in range(rank()):
            engine.backward(engine(batch(number)))
    engine.step()
    for other in range(world_size()):
        for number in range(other):
            twin.backward(number, ranks=[other], divisor=world_size())
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.parametrize("in_fp32", [True, False])
@pytest.mark.pairwise
def test_local_accumulation_honours_grad_accum_dtype(stage, in_fp32):
    setup = Setup(stage, "bf16", gas=16, sync="step", fp32_accumulation=in_fp32)
    engine = setup.engine(lambda: torch.nn.Linear(1, 12, bias=False), communication_data_type="fp32")
    for size in [256] + [1] * 8:  # in bf16, 256 + 1 is 256
        engine.backward(
            engine(torch.full((1, 1), size, dtype=torch.bfloat16, device=engine.device)).sum(), scale_wrt_gas=False
        )
    assert engine.grads.full("weight").flatten().tolist() == pytest.approx([264 if in_fp32 else 256] * 12)


@pytest.mark.parametrize("stage", STAGES)
def test_the_memory_that_holding_costs_is_logged(stage, caplog):
    Setup(stage, sync="step").engine(lambda: torch.nn.Linear(512, 1024, bias=False))
    assert caplog.text.count("2 MiB more memory") == (stage >= 2 and rank() == 0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("gas", [1, 3])
@pytest.mark.ranks(2)
def test_a_coalesced_block_and_one_step_is_one_update(stage, gas):
    setup = Setup(stage, gas=gas)
    engine, twin = setup.engine(), setup.twin()
    for update in range(2):
        with engine.coalesce_grad_reduction():
            for number in range(3 * update, 3 * update + 3):
                engine.backward(engine(batch(number)))
                twin.backward(number)
            assert engine._training.window.contents.name == "UNREDUCED"
        engine.step()
        twin.step()
    assert engine.global_steps == 2
    twin.assert_weights(engine)


def test_a_step_that_does_not_update_after_a_full_window_warns():
    engine = Setup(2, gas=3).engine()
    with engine.no_sync():
        for number in range(3):
            engine.backward(engine(batch(number)))
    with pytest.warns(UserWarning, match="did not update after 3 backward passes"):
        engine.step()


@pytest.mark.parametrize("stage", STAGES)
def test_unmanaged_accumulation_with_sync_at_the_step(stage):
    setup = Setup(stage, gas=3, sync="step")
    engine = setup.engine(managed_gradient_accumulation=False)
    for number in range(3):
        engine.backward(engine(batch(number)))
    assert engine._training.window.reducer.buckets_reduced == 0
    engine.step()
    setup.twin().train(1).assert_weights(engine)


def owners_of_zero_grad(engine):
    return [engine, engine.optimizer, engine.module, engine.basic_optimizer]


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(2, sync="step")], ids=str)
@pytest.mark.ranks(2)
def test_zero_grad_at_the_top_or_the_bottom_changes_nothing(setup):
    setup = setup.but(gas=3)
    engine = setup.engine()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "deepspeed_ext")
        for number in range(6):
            for owner in owners_of_zero_grad(engine):
                owner.zero_grad(set_to_none=number % 2 == 0)
            micro_step(engine, number)
            engine.zero_grad()
    assert_identical(weights(engine), weights(train(setup.engine(), 2)))


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.ranks(2)
def test_zero_grad_drops_a_complete_window(setup):
    engine = setup.engine()
    for number, owner in enumerate(owners_of_zero_grad(engine)):
        engine.backward(engine(batch(90)))
        owner.zero_grad()
        with pytest.raises(DeepSpeedExtError, match="no gradients"):
            engine.grads.norms()
        micro_step(engine, number)
    assert_identical(weights(engine), weights(train(setup.engine(), 4)))


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.ranks(2)
def test_a_step_on_an_emptied_window_warns_and_changes_nothing(setup):
    setup = setup.but(gas=2)
    engine = train(setup.engine(), 1)
    micro_step(engine, 90)
    engine.backward(engine(batch(91)))
    engine.zero_grad()
    with pytest.warns(UserWarning, match=r"zero_grad\(\) dropped them"):
        engine.step()
    assert_identical(weights(train(engine, 1, start=2)), weights(train(setup.engine(), 2)))


@pytest.mark.parametrize("stage", [0, 1])
def test_gradients_cleared_by_hand_in_mid_window_are_not_lost_in_silence(stage):
    engine = Setup(stage, gas=2).engine()
    micro_step(engine, 0)
    engine.module.blocks.zero_grad()
    with pytest.warns(UserWarning, match="earlier micro-batches are lost"):
        micro_step(engine, 1)


@pytest.mark.parametrize("set_to_none", [False, True])
@pytest.mark.parametrize("setup", [Setup(0, gas=2), Setup(0, gas=2, sync="backward")], ids=str)
def test_a_submodules_zero_grad_in_mid_window_warns(setup, set_to_none, monkeypatch):
    engine, warnings = setup.engine(), []
    monkeypatch.setattr("deepspeed_ext.gradients.param_grad_view.warn", warnings.append)
    micro_step(engine, 0)
    engine.module.blocks[0].zero_grad(set_to_none)
    micro_step(engine, 1)
    assert len(warnings) == 1 and "blocks.0" in warnings[0]
