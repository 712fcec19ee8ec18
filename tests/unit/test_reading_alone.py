"""One rank reads weights or reduced gradients, while the others train on or wait."""

import gc
import os
import socket
import time
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, answer_challenge

import pytest
import torch
import torch.distributed as dist
from harness import (
    EACH_STORAGE,
    Setup,
    assert_close,
    batch,
    destroy_engines,
    micro_step,
    native_collectives,
    rank,
    train,
    world_size,
)
from nvme import Nvme
from safetensors.torch import load_file

from deepspeed_ext import full_param
from deepspeed_ext.comm import group, presence
from deepspeed_ext.comm.foreign import foreign_total
from deepspeed_ext.errors import RankMismatchError

pytestmark = [pytest.mark.pairwise, pytest.mark.ranks(2, 3)]
OTHERS = {"train on": lambda: None, "wait at a barrier": lambda: dist.barrier()}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(presence, "PATIENCE", 0.01)


def poll(path, is_maker):
    path.touch() if is_maker else None
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@torch.no_grad()
def validate(engine, twin):
    for number in range(90, 94):
        assert engine(batch(number)).item() == pytest.approx(twin.model(batch(number)).item(), rel=1e-5)


@torch.no_grad()
def read_weights(engine, twin):
    assert_close({name: full_param(param) for name, param in engine.module.named_parameters()}, twin.params)


@pytest.mark.parametrize("read", [validate, read_weights])
@pytest.mark.parametrize("others", OTHERS)
@pytest.mark.parametrize("setup", [Setup(3), Setup(3, offload=True)], ids=str)
def test_weights(read, others, setup):
    engine, twin = setup.engine(), setup.twin()
    for number in range(6):
        micro_step(engine, number)
        twin.train(1, start=number)
        if number in (0, 4):
            if rank() == number % (world_size() + 1):
                read(engine, twin)
            OTHERS[others]()
    twin.assert_weights(engine)


@pytest.mark.slow
def test_weights_on_disk(shared_path, swapping):
    engine, twin = train(Nvme().engine(shared_path), 2), Nvme().twin().train(2)
    if rank() == 0:
        validate(engine, twin)
    dist.barrier()
    twin.train(1, start=2).assert_weights(train(engine, 1, start=2))


def test_a_reader_waits_for_a_rank_that_has_still_to_update(impatient, shared_path):
    setup = Setup(3, persist_below=0)  # so that no gather ends the update
    engine, twin = setup.engine(), setup.twin().train(1)
    step = engine.basic_optimizer.step
    engine.basic_optimizer.step = lambda: (time.sleep(0.5 * (rank() == 1)), step())
    micro_step(engine, 0)
    if rank() == 0:
        read_weights(engine, twin)
    poll(shared_path / "read", is_maker=rank() == 0)


@pytest.mark.parametrize("others", OTHERS)
@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
def test_reduced_gradients(others, setup, shared_path):
    engine, twin = setup.engine(), setup.twin()
    for number in range(2):
        engine.backward(engine(batch(number)))
        twin.backward(number)
        if rank() == number:
            twin.assert_grads(grads := dict(engine.grads.items()), slack=2)
            assert engine.grads.full("gain") == grads["gain"]
            assert engine.grads.norms() == pytest.approx({n: grad.norm().item() for n, grad in grads.items()}, 1e-5)
            assert engine.grads.stats()["embed.weight"].max_abs == grads["embed.weight"].abs().max()
            assert engine.grads.dot(engine.grads) == pytest.approx(engine.grads.global_norm() ** 2, 1e-5)
            engine.grads.save(folder := shared_path / str(number), "embed.weight")
            assert load_file(next(folder.glob("*.safetensors")))["embed.weight"].equal(grads["embed.weight"].cpu())
        OTHERS[others]()
        engine.step()
        twin.step()
    twin.assert_weights(engine)


@pytest.mark.parametrize("where", ["mid-window", "step hook"])
def test_reduced_gradients_inside_a_window_and_a_step(where):
    setup, seen = Setup(2, gas=2), []
    engine, twin = setup.engine(), setup.twin()
    if rank() == 0 and where == "step hook":
        engine.register_step_hook(lambda engine: seen.append(dict(engine.grads.items())))
    for number in range(2):
        engine.backward(engine(batch(number)))
        if rank() == 0 and where == "mid-window" and not seen:
            seen.append(dict(engine.grads.items()))
        engine.step()
    for number in range(1 if where == "mid-window" else 2):
        twin.backward(number)
    if rank() == 0:
        twin.assert_grads(*seen)
    setup.twin().train(1).assert_weights(engine)


def test_a_lone_read_is_not_taken_for_the_others_later_read_of_unreduced_gradients():
    engine, twin = Setup(2, gas=3).engine(), Setup(2, gas=3).twin()
    for number in range(2):
        engine.require_backward_grad_sync = number == 0
        engine.backward(engine(batch(number)))
        twin.backward(number)
        if rank() == 0 or number == 1:
            twin.assert_grads(engine.grads.items())
        engine.step()


def read_gradients(engine, twin):
    twin.assert_grads(engine.grads.items())


def validate_with_a_graph(engine, twin):
    assert engine(batch(90)).item() == pytest.approx(twin.model(batch(90)).item(), rel=1e-5)


@pytest.mark.parametrize("read", [validate, validate_with_a_graph, read_weights, read_gradients])
@pytest.mark.parametrize("others", ["poll a file", "make a group"])
def test_the_others_may_wait_anywhere(read, others, impatient, shared_path):
    engine, twin = train(Setup(3).engine(), 3), Setup(3).twin().train(3)
    engine.backward(engine(batch(3)))
    twin.backward(3)
    if rank() == 0:
        read(engine, twin)
    if others == "poll a file":
        poll(shared_path / "read", is_maker=rank() == 0)
    else:
        dist.barrier(made := dist.new_group())  # or one rank could close it while another is connecting
        dist.destroy_process_group(made)
    engine.step()
    twin.step()
    twin.train(1, start=4).assert_weights(train(engine, 1, start=4))


@pytest.mark.parametrize("then", ["zero_grad", "leave the probe", "read unreduced", "delete the model"])
def test_a_slow_rank_can_make_the_same_read_after_the_others_have_gone_on(then, impatient, shared_path):
    setup = Setup(3 if then == "delete the model" else 2, gas=3)
    engine, twin = setup.engine(), setup.twin()
    twin.backward(0)

    def late(read):
        poll(shared_path / "gone on", is_maker=False) if rank() == 0 else None
        read()

    if then == "leave the probe":
        with engine.probe([param for param in engine.module.parameters() if param.requires_grad]) as probe:
            engine.backward(engine(batch(0)) / 3)
            late(lambda: twin.assert_grads(probe.grads.items()))
        del probe
    elif then == "delete the model":
        late(lambda: read_weights(engine, twin))
        destroy_engines()
        engine = None
    else:
        engine.backward(engine(batch(0)))
        late(lambda: (read_gradients(engine, twin), engine.grads.norms()))
    if then == "zero_grad":
        engine.zero_grad()
    elif then == "read unreduced":
        with engine.no_sync():
            engine.backward(engine(batch(1)))
        twin.backward(1)
    gc.collect() if then in ("leave the probe", "delete the model") else None
    (shared_path / "gone on").touch() if rank() == 1 else None
    read_gradients(engine, twin) if then == "read unreduced" else None


@pytest.mark.parametrize("others", ["come at once", "poll a file"])
def test_one_rank_reads_and_then_all_write(others, impatient, shared_path):
    engine, twin = Setup(3).engine(ext={"gather_on_use": True}), Setup(3).twin()
    weight, expected = engine.module.blocks[0].up.weight, twin.model.blocks[0].up.weight
    with torch.no_grad():
        for number in range(6):
            if is_reader := rank() == number % world_size():
                assert full_param(weight).equal(expected)
            poll(shared_path / str(number), is_reader) if others == "poll a file" else None
            weight.fill_(number)
            expected.fill_(number)
    twin.assert_weights(engine)


def test_a_write_on_one_rank_is_refused_when_the_others_evaluate_and_then_wait():
    engine = Setup(3).engine(ext={"gather_on_use": True})
    with torch.no_grad():
        if rank() == 0:
            with pytest.raises(RankMismatchError, match="Only some ranks"):
                engine.module.blocks[0].up.weight.zero_()
        else:
            engine(batch(0))
    dist.barrier()
    Setup(3).twin().assert_weights(engine)


@pytest.mark.parametrize("read", [validate, read_weights, read_gradients])
def test_a_reader_hears_of_a_failure_only_back_in_training(read):
    setup = Setup(3, gas=2)
    engine, twin = train(setup.engine(), 2), setup.twin().train(2)
    micro_step(engine, 4)
    twin.backward(4)
    hook = engine.module.blocks[1].register_forward_hook(lambda *_: 1 / 0 if rank() == 1 else None)
    if rank() == 0:
        time.sleep(0.2)
        read(engine, twin)
    with pytest.raises(ZeroDivisionError if rank() == 1 else RankMismatchError):
        micro_step(engine, 5)
    hook.remove()
    engine.grads.discard()
    setup.twin().train(3).assert_weights(train(engine, 1, start=4))


def test_a_rank_that_is_starting_our_collective_does_not_look_held_up(monkeypatch):
    engine, start, counts = Setup(3).engine(), group.start_all_gather, []

    def start_and_count(*arguments):
        work = start(*arguments)
        counts.append(foreign_total())
        return work

    monkeypatch.setattr(group, "start_all_gather", start_and_count)
    with native_collectives():
        before = foreign_total()
        engine(batch(0))
    assert set(counts) == {before}


def test_ranks_read_different_gradients():
    engine, twin = Setup(2).engine(), Setup(2).twin()
    engine.backward(engine(batch(0)))
    twin.backward(0)
    name = ["gain", "embed.weight", "blocks.0.up.bias"][rank()]
    assert_close({name: engine.grads.full(name)}, {name: twin.grad(name)})


def test_a_connection_without_the_key_is_closed_unanswered():
    server = train(Setup(3).engine(), 1)._training.comm.rank_sync._server
    address, port, key = server._peers[rank()]
    silent = socket.create_connection((address, port))  # which must not hold up the others
    with silent, Client((address, port)) as stranger, pytest.raises(AuthenticationError):
        answer_challenge(stranger, bytes(32))
    with Client((address, port)) as peer:
        answer_challenge(peer, bytes.fromhex(key))
        os.write(peer.fileno(), b'["status", 0]\n')
        assert os.read(peer.fileno(), 100).startswith(b'{"value"')
