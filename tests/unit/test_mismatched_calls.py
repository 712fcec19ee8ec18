"""Calls that need all ranks end in an error if only some make them, or make them differently. Training goes on."""

import time

import pytest
import torch
import torch.distributed as dist
from harness import GROUP_TIMEOUT, STAGES, Net, Setup, batch, rank, train

from deepspeed_ext import DeepSpeedExtError

ABSENT = r"ranks? 1(, 2)? "


def hold_back(engine, number):
    with engine.no_sync():
        engine.backward(engine(batch(number)))


@pytest.mark.parametrize("stage", STAGES)
def test_different_arguments_raise_on_all_ranks(stage):
    setup = Setup(stage)
    engine, is_first = setup.engine(), rank() == 0
    hold_back(engine, 0)
    grads = engine.grads
    for call, message in [
        (lambda: grads.full("gain" if is_first else "embed.weight"), r"rank 0 called grads.full\('gain'\)"),
        (lambda: grads.full("gain", dst=rank()), "dst=0"),
        (lambda: grads.norms("blocks.0.*" if is_first else "blocks.1.*"), "different calls"),
        (grads.norms if is_first else grads.stats, r"grads.norms.*grads.stats"),
        (lambda: grads.full("gian" if is_first else "gain"), "no parameter named 'gian'"),
        (lambda: grads.set("gain", torch.ones(() if is_first else 2)), "must have shape"),
        (lambda: grads.set("unused.bias", torch.eye(5)[rank()]), "different values"),
        (lambda: grads.gathered(writeback=is_first).__enter__(), "writeback=True"),
    ]:
        with pytest.raises(DeepSpeedExtError, match=message):
            call()
    engine.step()
    setup.twin().train(1).assert_weights(engine)


def test_a_call_on_one_rank_times_out_and_names_the_others():
    setup = Setup(3)
    engine = setup.engine(ext={"call_timeout": 0.3})
    hold_back(engine, 0)
    calls = {
        r"grads\.full": lambda: engine.grads.full("gain"),
        r"engine\.probe": lambda: engine.probe("gain").__enter__(),
    }
    for name, call in calls.items():
        if rank() == 0:
            with pytest.raises(DeepSpeedExtError, match=rf"{name}\(\) must be.*{ABSENT}did not call it within 0.3 s"):
                call()
    dist.barrier()
    engine.destroy()
    engine = setup.engine()
    engine.backward(engine(batch(0)))
    assert engine.grads.norms()["gain"] > 0


@pytest.mark.parametrize("where", ["after backward", "mid-window", "step hook"])
def test_a_call_on_one_rank_fails_at_once_when_the_others_train_on(where):
    setup = Setup(2, gas=2)
    engine = setup.engine()

    def write_alone(engine):
        with pytest.raises(DeepSpeedExtError, match=rf"grads\.set\(\).*{ABSENT}went on with training"):
            engine.grads.set("gain", torch.ones(()))

    if rank() == 0 and where == "step hook":
        engine.register_step_hook(write_alone)
    for number in range(2):
        engine.backward(engine(batch(number)))
        if rank() == 0 and where == ["mid-window", "after backward"][number]:
            write_alone(engine)
        engine.step()
    setup.twin().train(1).assert_weights(engine)


def test_a_slow_rank_is_waited_for():
    engine = Setup(1).engine()
    engine.backward(engine(batch(0)))
    time.sleep(0.7 * (rank() == 1))
    assert engine.grads.norms()["gain"] > 0


def test_leaving_items_early_on_one_rank_is_noticed():
    engine = Setup(2).engine()
    hold_back(engine, 0)
    items = engine.grads.items()
    next(items)
    if rank() == 0:
        with pytest.raises(DeepSpeedExtError, match="went on with training"):
            list(items)
    engine.step()
    assert engine.global_steps == 1


@pytest.mark.parametrize("mistake", ["full hook", "zero_grad", "extra backward"])
def test_training_calls_that_differ_raise_on_all_ranks(mistake):
    setup = Setup(2)
    engine = setup.engine()
    handle = engine.register_grad_hook(print) if rank() == 0 and mistake == "full hook" else None
    with pytest.raises(DeepSpeedExtError, match="Ranks took different paths: rank 0 went to"):
        engine.backward(engine(batch(0)))
        if rank() == 0:
            engine.zero_grad() if mistake == "zero_grad" else engine.backward(engine(batch(1)))
        engine.step()
    if handle:
        handle.remove()
    engine.grads.discard()
    setup.twin().train(1).assert_weights(train(engine, 1))


def test_different_models_are_named_at_start():
    def make_model():
        model = Net()
        model.gain.requires_grad_(rank() == 0)
        return model

    with pytest.raises(DeepSpeedExtError, match="different models or configs: 16 parameters to train on rank 0; 15"):
        Setup(2).engine(make_model)


def test_groups_get_the_timeout_of_init_distributed():
    engine = Setup(2).engine()
    assert engine.data_parallel_group is not dist.group.WORLD
    backend = engine.data_parallel_group._get_backend(engine.device)
    assert backend.options._timeout.total_seconds() == GROUP_TIMEOUT
