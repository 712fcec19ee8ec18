"""Checkpoints of the whole layout, and of the flat one in an engine that would be whole."""

import pytest
from deepspeed.utils import groups, safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from harness import (
    FewerRanks,
    Net,
    Setup,
    assert_close,
    assert_identical,
    initialize,
    master_weights,
    other_start,
    rank,
    seeded,
    train,
    weights,
    world_size,
)
from optimizers import adafactor, collection, galore, lamb, muon, prodigy, shampoo, soap
from whole_layout import FLAT, WHOLE, assert_same_weights, slow, train_together, whole_of


def kron(params):  # draws random numbers
    return collection().Kron(params, lr=0.01)


@pytest.mark.parametrize(
    ("setup", "make"),
    [
        (Setup(2, "fp16"), muon),
        slow(Setup(3, "bf16"), galore),
        slow(Setup(1, "bf16", fp32_accumulation=True), soap),
        slow(Setup(3, offload=True), prodigy),
        slow(Setup(2, offload=True), kron),
        slow(Setup(0, "bf16"), muon),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_resuming_is_exact(setup, make, shared_path):
    def start(model):
        scheduler = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.05, "warmup_num_steps": 5}}
        return setup.but(clip=0.5).engine(model, make, scheduler=scheduler)

    engine = train(start(Net), 2)
    engine.save_checkpoint(shared_path)
    saved, expected = master_weights(engine), master_weights(train(engine, 2, start=2))
    for resumed in start(other_start), engine:
        resumed.load_checkpoint(shared_path)
        assert_identical(master_weights(train(resumed, 2, start=2)), expected)
    if setup.stage > 1:
        converted = get_fp32_state_dict_from_zero_checkpoint(shared_path)
        assert_identical({name: converted[name].float() for name in saved}, {n: w.cpu() for n, w in saved.items()})


def follower(twin, engine):
    """All ranks train on one batch, so their number does not matter."""
    return lambda updates, start: train_together(
        engine, twin, updates, start, lambda model, data: model(type(data)((data.number, 0)))
    )


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    ("setup", "make"),
    [(Setup(3), galore), slow(Setup(2, "fp16"), soap), slow(Setup(1, "bf16", fp32_accumulation=True), shampoo)],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_resuming_on_fewer_ranks_and_then_on_more(setup, make, shared_path):
    def resume(folder, start, mpu):
        model, groups.mpu = seeded(other_start), mpu
        config = setup.config(checkpoint={"tag_validation": "ignore"})
        engine = initialize(model=model, optimizer=make(model.parameters()), mpu=mpu, config=config)
        engine.load_checkpoint(folder, "tag")
        assert_same_weights(engine, twin)
        follower(twin, engine)(2, start)
        assert_same_weights(engine, twin)
        assert whole_of(engine).steps == engine.global_steps == start + 2
        return engine

    engine, twin = setup.engine(Net, make), setup.twin(Net, make)
    follower(twin, engine)(2, 0)
    engine.save_checkpoint(shared_path / "all", "tag")
    fewer = resume(shared_path / "all", 2, FewerRanks())
    assert fewer.dp_world_size < world_size()
    (folder := shared_path / ("alone" if rank() == world_size() - 1 else "together")).mkdir(exist_ok=True)
    fewer.save_checkpoint(folder, "tag")
    resume(shared_path / "together", 4, None)


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_resuming_with_other_owners(shared_path):
    def with_a_flag():
        model = other_start()
        model.blocks[1].up.weight.is_special = True  # which makes it a kind of its own
        return model

    engine, twin = Setup(3).engine(Net, lamb), Setup(3).twin(Net, lamb)
    train_together(engine, twin, 2)
    engine.save_checkpoint(shared_path)
    resumed = Setup(3).engine(with_a_flag, lamb)
    owners = [{layout.name: owner for layout, owner in whole_of(each).owners.items()} for each in (engine, resumed)]
    assert owners[0] != owners[1]
    resumed.load_checkpoint(shared_path)
    train_together(resumed, twin, 2, start=2)
    assert_same_weights(resumed, twin)


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(1, "bf16", fp32_accumulation=True)), slow(Setup(3))], ids=str)
def test_a_flat_checkpoint_goes_on_flat(setup, shared_path, caplog):
    train(setup.engine(Net, lamb, stock=True), 2).save_checkpoint(shared_path)
    flat, engine, fresh = (setup.engine(other_start, lamb, ext=ext) for ext in (FLAT, {}, {}))
    for each in flat, engine:
        each.load_checkpoint(shared_path)
    assert whole_of(engine) is None and caplog.text.count("goes on with flat slices") == (rank() == 0)
    fresh.load_checkpoint(shared_path, load_optimizer_states=False)
    assert_identical(master_weights(fresh), master_weights(flat))
    assert whole_of(train(fresh, 1)).steps == 1
    assert_identical(*(master_weights(train(each, 2, start=2)) for each in (engine, flat)))
    assert_identical(*(safe_get_full_optimizer_state(each.module.gain, "exp_avg") for each in (engine, flat)))
    engine.save_checkpoint(shared_path, "flat again")
    flat.load_checkpoint(shared_path, "flat again")


@pytest.mark.parametrize("setup", [Setup(2), slow(Setup(3))], ids=str)
def test_others_can_have_the_weights_but_never_lose_the_state_unawares(setup, shared_path):
    engine = train(setup.engine(Net, lamb), 1)
    engine.save_checkpoint(shared_path)
    for other, error in [
        (setup.engine(other_start, lamb, ext=FLAT), "state for whole parameters"),
        (setup.engine(other_start, adafactor), "is that of Lamb, not of Adafactor"),
        (setup.engine(other_start, lamb, stock=True), "parameter groups"),
    ]:
        with pytest.raises(ValueError, match=error):
            other.load_checkpoint(shared_path)
        if "Adafactor" not in error:  # whose one group is flattened in another order
            other.load_checkpoint(shared_path, load_optimizer_states=False)
            assert_identical(weights(other), weights(engine))


@pytest.mark.slow
def test_the_fused_wrapper_of_stage_0(shared_path):
    from deepspeed.ops.adam import FusedAdam

    for ext in WHOLE, FLAT:
        engine = train(Setup(0, "bf16").engine(Net, FusedAdam, ext=ext), 1)
        engine.save_checkpoint(shared_path)
        (resumed := Setup(0, "bf16").engine(other_start, FusedAdam, ext=WHOLE)).load_checkpoint(shared_path)
        assert (whole_of(resumed) is None) == (ext is FLAT)
        assert_close(*(master_weights(train(each, 2, start=1)) for each in (resumed, engine)))
