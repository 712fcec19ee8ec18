"""Inside `engine.join()` the ranks have unequal numbers of batches. One that is through adds zeros."""

import functools

import pytest
import torch
from harness import EACH_STORAGE, STAGES, Net, Setup, initialize, micro_step, rank, seeded, sgd, train

from deepspeed_ext.comm import presence
from deepspeed_ext.errors import RankMismatchError

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(2, 3)]


def follow(twin, counts, after_update=lambda: None):
    for number in range(max(counts)):
        twin.backward(number, loss_of=lambda model, data: model(data) * (data.number < counts[data.rank]))
        if (number + 1) % twin.setup.gas == 0:
            twin.step()
            after_update()
    return twin


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.parametrize("counts", [(8, 5, 6), (0, 4, 1)], ids=str)
@pytest.mark.parametrize("gas", [1, 2])
def test_unequal_numbers_of_batches(setup, counts, gas):
    engine = (setup := setup.but(gas=gas, clip=0.5)).engine()
    with engine.join():
        for number in range(counts[rank()]):
            micro_step(engine, number)
    assert engine.global_steps == max(counts) // gas
    follow(setup.twin(), counts).train(1, start=20).assert_weights(train(engine, 1, start=20))


@pytest.mark.parametrize("stage", [1, 3])
def test_a_window_that_is_open_at_the_end_goes_on_in_the_next_block(stage):
    engine, twin = Setup(stage, gas=2).engine(), follow(Setup(stage, gas=2).twin(), (3, 1, 1))
    with engine.join():
        for number in range(3 if rank() == 0 else 1):
            micro_step(engine, number)
    with engine.join():
        micro_step(engine, 9)
    twin.backward(9)
    twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("stepped_by", ["the engine", "the program"])
def test_a_scheduler(stage, stepped_by):
    setup, counts, halving = (
        Setup(stage),
        (2, 5, 3),
        functools.partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5),
    )
    scheduler = halving(optimizer := sgd((model := seeded(Net)).parameters()))
    given = scheduler if stepped_by == "the engine" else None
    engine = initialize(model=model, optimizer=optimizer, lr_scheduler=given, config=setup.config())
    with engine.join():
        for number in range(counts[rank()]):
            micro_step(engine, number)
            if given is None:
                scheduler.step()
    follow(twin := setup.twin(), counts, halving(twin.optimizer).step).assert_weights(engine)


@pytest.mark.parametrize("stage", [0, 3])
def test_step_hooks_and_the_monitor_run_on_a_rank_that_is_through(stage, shared_path):
    path, norms = shared_path / "grads.jsonl", []
    engine = Setup(stage).engine(ext={"monitor": {"every": 1, "path": str(path)}})
    engine.register_step_hook(lambda engine: norms.append(engine.grads.global_norm()))
    with engine.join():
        for number in range(1 + 2 * (rank() == 1)):
            micro_step(engine, number)
    assert norms[2] == pytest.approx(follow(Setup(stage).twin(), (1, 3, 1)).norm, 1e-5)
    assert rank() != 0 or len(path.read_text().splitlines()) == 3


def test_a_call_that_needs_the_program_of_a_rank_that_is_through(shared_path):
    engine = Setup(3).engine()
    with engine.join():
        if rank() == 0:
            micro_step(engine, 0)
            with pytest.raises(RankMismatchError, match=r"save_checkpoint.*every rank"):
                engine.save_checkpoint(shared_path)
    follow(Setup(3).twin(), (1, 0, 0)).assert_weights(engine)


def test_a_rank_that_is_through_raises_when_the_others_wait_in_the_programs_collective(monkeypatch):
    monkeypatch.setattr(presence, "PATIENCE", 0.1)
    engine = Setup(2).engine()
    if rank() == 0:
        with pytest.raises(RankMismatchError, match="wait for it in a collective"), engine.join():
            pass
    torch.distributed.barrier()
    Setup(2).twin().train(1).assert_weights(train(engine, 1))
