"""After an exception, `discard()` lets training go on as if the window had never begun."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, EACH_STORAGE, STAGES, Setup, assert_identical, batch, micro_step, rank, train, weights

from deepspeed_ext import DeepSpeedExtError


class Failure(Exception):
    pass


def fail(*arguments):
    raise Failure


def failing_in(place, engine):
    block = engine.module.blocks[0]
    if place == "forward":
        return block.down.register_forward_pre_hook(fail)
    if place == "backward":
        return block.up.weight.register_hook(fail)
    if place == "step hook":
        return engine.register_step_hook(fail)
    return engine.register_grad_hook(fail, place, select="blocks.1.down.weight")


@pytest.mark.parametrize("setup", [*EACH_STORAGE, Setup(3, sync="step")], ids=str)
@pytest.mark.pairwise
def test_exceptions_on_all_ranks(setup):
    setup = setup.but(gas=2)
    engine = train(setup.engine(wall_clock_breakdown=True), 1)
    places = ["forward", "backward", "local", "shard", "full", "step hook"]
    for update, place in enumerate(places, start=1):
        micro_step(engine, 90)
        with failing_in(place, engine), pytest.raises(Failure):
            micro_step(engine, 91)
        engine.grads.discard()
        train(engine, 1, start=2 * update)
    clean = train(setup.engine(), 1 + len(places))
    assert_identical(weights(engine), weights(clean))
    assert (engine.global_steps, engine.micro_steps) == (clean.global_steps, clean.micro_steps)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("place", ["forward", "backward", "shard"])
@pytest.mark.pairwise
def test_an_exception_on_one_rank_reaches_the_others_and_all_recover(stage, place):
    engine = train(Setup(stage).engine(), 2)
    trap = failing_in(place, engine) if rank() == 1 else contextlib.nullcontext()
    with trap, pytest.raises(Failure if rank() == 1 else DeepSpeedExtError):
        micro_step(engine, 90)
    engine.grads.discard()
    assert_identical(weights(train(engine, 2, start=2)), weights(train(Setup(stage).engine(), 4)))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("direct", [False, True])
def test_carrying_on_after_a_failed_backward_is_refused_until_the_window_is_dropped(stage, direct):
    setup = Setup(stage)
    engine = setup.engine()
    with failing_in("backward", engine), pytest.raises(Failure):
        engine(batch(90)).backward() if direct else engine.backward(engine(batch(90)))
    for call in (engine.step, engine.grads.norms, lambda: engine.backward(engine(batch(0)))):
        with pytest.raises(DeepSpeedExtError, match=r"Call engine\.grads\.discard\(\)"):
            call()
    with pytest.warns(UserWarning, match="after a failed backward"):
        engine.zero_grad()
    setup.twin().train(2).assert_weights(train(engine, 2))


@pytest.mark.parametrize("stage", STAGES)
def test_discard_in_the_loop_and_in_a_step_hook(stage):
    setup = Setup(stage, gas=2)
    engine = setup.engine()
    engine.backward(engine(batch(90)))
    engine.grads.discard()
    engine.step()
    with engine.register_step_hook(lambda engine: engine.grads.discard()):
        train(engine, 1, start=80)
    assert not engine.was_step_applied()
    setup.twin().train(2).assert_weights(train(engine, 2))


@pytest.mark.parametrize("stage", [1, 3])
def test_nothing_goes_on_once_a_rank_has_missed_a_collective(stage):
    """Rank 1 fails just before a gather on the parameters' group, which the others start and do not wait for."""
    engine = train(Setup(stage).engine(), 1)
    group = engine._training.window.layouts[0].group
    assert (group.group is dist.group.WORLD) == (stage == 3)
    flat = torch.ones(group.size, device=DEVICE)
    wait = group.all_gather(flat, None) if rank() != 1 else None
    with pytest.raises(DeepSpeedExtError, match=r"out of step \(\d+ on ranks? 0.*Restart"):
        engine.grads.discard()
    (wait or group.all_gather(flat, None))()
