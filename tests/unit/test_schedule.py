"""Steady passes replay a schedule of collectives, and ranks that leave it still get the right gradient."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, STAGES, Net, Setup, assert_identical, batch, micro_step, rank, train, weights
from test_different_paths import PATHS, Contrastive, Routed
from torch import nn

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.comm.hosts import Hosts

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(2, 3)]


class Deep(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(12, 12) for _ in range(10)))

    def forward(self, data):
        return super().forward(data.randn(2, 12)).square().mean()


@contextlib.contextmanager
def counting_exchanges():
    union, purposes = Hosts.union, []
    Hosts.union = lambda self, *arguments: purposes.append(str(arguments[2])) or union(self, *arguments)
    try:
        yield purposes
    finally:
        Hosts.union = union


def replayed(engine):
    return engine._training.comm.rank_sync.replayed


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(("gas", "sync", "offload"), [(1, None, False), (3, "step", False), (2, "backward", True)])
def test_a_steady_micro_step_has_at_most_three_exchanges(stage, gas, sync, offload):
    setup = Setup(stage, gas=gas, sync=sync, offload=offload and stage > 0)
    engine = train(setup.engine(Deep), 4)
    before = replayed(engine)
    for number in range(4 * gas, 5 * gas):
        with counting_exchanges() as purposes:
            micro_step(engine, number)
        assert len(purposes) <= 3, purposes
    assert replayed(engine) >= before + 5
    setup.twin(Deep).train(5).assert_weights(engine)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("setup", [Setup(0, bucket=50), Setup(2, bucket=50), Setup(3, bucket=50)], ids=str)
def test_ranks_that_part_after_the_schedule_has_settled(setup, path):
    def make_model():
        return Routed(lambda data: PATHS[path](data) if data.number in (5, 9) else [0, 1, 2])

    engine, twin = setup.engine(make_model), setup.twin(make_model)
    for number in range(11):
        before = replayed(engine)
        engine.backward(engine(batch(number)))
        assert number != 4 or replayed(engine) > before
        twin.backward(number)
        twin.assert_grads(engine.grads.items())
        engine.step()
        twin.step()


def test_evaluation_and_skipped_backward_passes_between_replayed_steps():
    setup = Setup(3)
    engine = setup.engine(Deep)
    for number in range(8):
        micro_step(engine, number)
        if number in (3, 6):
            engine(batch(90))
            for _ in range(7):
                with torch.no_grad(), counting_exchanges() as purposes:
                    engine(batch(91))
            assert len(purposes) == 1
    setup.twin(Deep).train(8).assert_weights(engine)


def parting_at_99():
    return Routed(lambda data: PATHS["skipped on one rank"](data) if data.number == 99 else [0, 1, 2])


def test_ranks_that_part_in_a_replayed_evaluation():
    engine, twin = Setup(3).engine(parting_at_99), Setup(3).twin(parting_at_99)
    with torch.no_grad():
        for number in [*range(7), 99, 7]:
            assert engine(batch(number)).item() == pytest.approx(twin.model(batch(number)).item(), rel=1e-5)
    twin.train(2).assert_weights(train(engine, 2))


@pytest.mark.parametrize("settled", [0, 5])
@pytest.mark.parametrize("remedy", ["discard", "zero"])
@pytest.mark.skipif(DEVICE.type != "cpu", reason="a device lets the other hosts run past the failure")
def test_one_rank_raises_in_forward_and_the_loop_all_reduces_before_backward(settled, remedy):
    engine, twin = train(Setup(3).engine(Deep), settled), Setup(3).twin(Deep).train(settled)
    with engine.module[1].register_forward_pre_hook(lambda *unused: (1 / (rank() != 1)) and None):
        try:
            loss = engine(batch(90))
        except (ZeroDivisionError, DeepSpeedExtError):
            assert rank() == 1 or remedy == "discard"
            loss = engine.grads.discard() if remedy == "discard" else torch.zeros((), requires_grad=True)
    assert (loss is None) == (remedy == "discard")
    if loss is not None:
        dist.all_reduce(loss.detach().clone())
        engine.backward(loss)
        engine.step()
        twin.backward(90, loss_of=lambda model, data: model(data) * (data.rank != 1))
        twin.step()
    twin.train(2, start=settled).assert_weights(train(engine, 2, start=settled))


def test_a_rank_that_skips_backward_and_steps_is_named():
    engine = train(Setup(3).engine(Deep), 4)
    before = weights(engine)
    with pytest.raises(DeepSpeedExtError, match=r"different paths.*engine\.join"):
        loss = engine(batch(4))
        engine.step() if rank() == 1 else engine.backward(loss)
    engine.grads.discard()
    assert_identical(weights(engine), before)
    Setup(3).twin(Deep).train(6).assert_weights(train(engine, 2, start=4))


@pytest.mark.parametrize(("stage", "place"), [(0, "_flatten"), (2, "_flatten"), (3, "_flatten"), (3, "start")])
@pytest.mark.parametrize("settled", [1, 5])
def test_running_out_of_memory_on_one_rank_between_agreeing_and_starting(stage, place, settled):
    engine, calls = train(Setup(stage).engine(Deep), settled), []
    owner = engine._training.fetcher.gatherer.transport if place == "start" else engine._training.window.reducer._queue

    def fail_once(bucket):
        calls.append(bucket)
        if len(calls) == 3 and rank() == 1:
            raise torch.OutOfMemoryError
        return getattr(type(owner), place)(owner, bucket)

    setattr(owner, place, fail_once)
    with pytest.raises(torch.OutOfMemoryError if rank() == 1 else DeepSpeedExtError):
        micro_step(engine, 90)
    engine.grads.discard()
    Setup(stage).twin(Deep).train(settled + 2).assert_weights(train(engine, 2, start=settled))


def test_stage_0_does_not_give_a_gradient_to_a_layer_frozen_since():
    engine = train(Setup(0, bucket=20).engine(Net), 5)
    engine.module.blocks[1].requires_grad_(False)
    engine.backward(engine(batch(5)))
    assert all(param.grad is None for param in engine.module.blocks[1].parameters())


@pytest.mark.parametrize("communicates", [False, True])
def test_stage_0_overlaps_unless_backward_has_collectives_of_its_own(communicates):
    def make_model(communicates=communicates):
        model = Contrastive()
        model.third, model.communicates = nn.Linear(6, 6), communicates
        return model

    setup, early = Setup(0, bucket=5), []
    engine = train(setup.engine(make_model), 2)
    reducer = engine._training.window.reducer
    before = reducer.buckets_reduced
    engine.module.first.weight.register_post_accumulate_grad_hook(lambda _: early.append(reducer.buckets_reduced))
    setup.twin(lambda: make_model(False)).train(6).assert_weights(train(engine, 4, start=2))
    assert rank() != 0 or (early[0] == before) == communicates


def test_ranks_that_reduce_different_engines_get_an_error():
    engines = [Setup(2).engine(Deep) for _ in range(2)]
    with pytest.raises(DeepSpeedExtError, match="reduce gradients in engine number"):
        (engine := engines[rank() == 1]).backward(engine(batch(0)))
    for engine in engines:
        engine.grads.discard()
    Setup(2).twin(Deep).train(1).assert_weights(train(engines[0], 1))
