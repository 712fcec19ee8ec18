"""Each check of the device finds a planted fault, and passes the mended program. On 1 or 2 ranks, with -p simulated."""

import contextlib
import datetime
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.ops.adam import DeepSpeedCPUAdam

import simulated
from deepspeed_ext.ops.adam import AdamOptions, Piece, table_of
from deepspeed_ext.ops.kernels import kernels_for
from deepspeed_ext.runtime.launch import prepare_environment
from simulated import DEVICE

RACE, PINNED_RACE, REUSE = "accesses to device memory", "accesses to pinned memory", "may be reused"
planted = pytest.mark.parametrize("faulty", [True, False], ids=["faulty", "mended"])
current = torch.accelerator.current_stream
pytestmark = pytest.mark.ranks(1, 2)


@pytest.fixture(autouse=True)
def idle_device(request):
    if not request.config.pluginmanager.has_plugin("simulated"):
        pytest.skip("needs -p simulated")
    if not dist.is_initialized():
        prepare_environment(port=0)
        dist.init_process_group(get_accelerator().communication_backend_name(), timeout=datetime.timedelta(seconds=90))
    torch.accelerator.synchronize()
    yield
    dist.barrier()


@pytest.fixture
def two_ranks():
    if dist.get_world_size() != 2:
        pytest.skip("needs two ranks")


@contextlib.contextmanager
def finds(text, faulty=True):
    yield
    faults = simulated.take_faults()
    assert bool(faults) == faulty and all(text in fault for fault in faults), faults


def ones(*shape):
    return torch.ones(*shape, device=DEVICE)


def forked():
    side = torch.Stream()
    side.wait_stream(current())
    return side


def test_values_and_gradients_are_those_of_the_cpu_and_backward_has_its_own_thread():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Conv1d(2, 3, 2), torch.nn.LayerNorm(4), torch.nn.GELU(), torch.nn.Linear(4, 2))
    data, threads = torch.randn(5, 2, 5), []
    expected = torch.autograd.grad(model(data).square().sum(), model.parameters())
    loss = model.to(DEVICE)(data.to(DEVICE)).square().sum()
    loss.register_hook(lambda _: threads.append(threading.get_ident()))
    grads = torch.autograd.grad(loss, model.parameters())
    assert {grad.device.type for grad in grads} == {DEVICE} and threads != [threading.get_ident()]
    torch.testing.assert_close([grad.cpu() for grad in grads], list(expected))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert model(data.to(DEVICE)).dtype == torch.bfloat16


def test_mixed_devices_and_freed_storage_are_refused_and_new_memory_is_nan():
    assert (ones(2) * torch.tensor(3.0)).tolist() == [3, 3] and torch.empty(3, device=DEVICE).isnan().all()
    for mix in (torch.add, torch.Tensor.add_, lambda a, b: torch.cat([b, a]), lambda a, b: b.add_(a)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(ones(2), torch.ones(2))
    (freed := ones(2)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        freed.sum()


@planted
@pytest.mark.parametrize("first, second", [("add_", "add"), ("add", "add_"), ("add_", "add_")])
@pytest.mark.parametrize("order", ["stream", "event", "host"])
def test_accesses_on_two_streams(faulty, first, second, order):
    data, side = ones(4), forked()
    early = side.record_event()
    with finds(RACE, faulty):
        with side:
            getattr(data, first)(1)
        if order == "stream":
            side.wait_stream(current()) if faulty else current().wait_stream(side)
        else:
            event = early if faulty else side.record_event()
            event.wait() if order == "event" else event.synchronize()
        getattr(data, second)(1)
        torch.accelerator.synchronize()


@planted
@pytest.mark.parametrize("part", [lambda t, a, b: t[a:b], lambda t, a, b: t[:, a:b]], ids=["rows", "columns"])
def test_views_race_only_where_their_bytes_meet(faulty, part):
    data, side = ones(6, 6), forked()
    with finds(RACE, faulty):
        with side:
            part(data, 0, 3).zero_()
        part(data, 2 if faulty else 3, 6).zero_()
        current().wait_stream(side)


@planted
def test_backward_runs_on_the_stream_of_its_forward(faulty):
    weight, shared, side, seen = ones(3).requires_grad_(), ones(3), forked(), []
    with finds(RACE, faulty):
        with side:
            hidden = weight * 2
            hidden.register_hook(lambda _: seen.extend([current(), shared.sum()]))
            loss = hidden.sum()
            loss.backward()
        if not faulty:
            current().wait_stream(side)
        shared.zero_()
        torch.accelerator.synchronize()
    assert seen[0] == side


@pytest.mark.parametrize("remedy", [None, "record_stream", "wait", "wait after the free"])
def test_memory_freed_while_another_stream_uses_it(remedy):
    data, side = ones(4), forked()
    with finds(REUSE, remedy is None):
        with side:
            data.sum()
        if remedy == "record_stream":
            data.record_stream(side)
        if remedy == "wait":
            current().wait_stream(side)
        del data
        if remedy == "wait after the free":
            current().wait_stream(side)
        ones(4)


@planted
def test_new_memory_is_used_by_another_stream_before_its_own_is_done_with_it(faulty):
    side = forked()
    ones(4)
    data = torch.empty(4, device=DEVICE)
    if not faulty:
        side.wait_stream(current())
    with finds(REUSE, faulty), side:
        data.zero_()
    current().wait_stream(side)


@planted
@pytest.mark.parametrize("read", [torch.sum, torch.Tensor.tolist, torch.Tensor.numpy, lambda t: t[1].item()])
def test_the_host_reads_a_download(faulty, read):
    host = ones(4).to("cpu", non_blocking=True)
    assert host.is_pinned()
    if not faulty:
        current().synchronize()
    with finds(PINNED_RACE, faulty):
        read(host)


@planted
def test_the_host_overwrites_an_upload(faulty):
    host = get_accelerator().pin_memory(torch.ones(4))
    host[:2].to(DEVICE, non_blocking=True)
    with finds(PINNED_RACE, faulty):
        host.sum()
        host[1 if faulty else 2 :].copy_(torch.tensor(2.0))


@planted
def test_our_kernels_run_on_the_device_and_are_watched_on_both_sides(faulty):
    kernels = kernels_for(torch.device(DEVICE), "native")
    flat, host, side = ones(4), torch.zeros(4).pin_memory(), forked()
    with finds(RACE, faulty):
        with side:
            kernels.flatten([ones(4)], flat, 1, 3.0, None)
        if not faulty:
            current().wait_stream(side)
        host.copy_(flat, non_blocking=faulty)
    with finds(PINNED_RACE, faulty):
        kernels.unflatten(host, [target := torch.zeros(4)], 1, 1.0, False)
    torch.accelerator.synchronize()
    assert target.tolist() == [3] * 4


@planted
@pytest.mark.parametrize("on_host", [False, True])
def test_the_update_uses_only_the_pieces_that_it_steps(faulty, on_host):
    master, exp_avg, exp_avg_sq, grad, weight = (torch.ones(8).pin_memory() if on_host else ones(8) for _ in range(5))
    table = table_of(Piece(4, 0, start, 0, start, 0, start) for start in (0, 4))
    with forked():
        ones(4).copy_(weight[:4], non_blocking=True)
    kernels, before = kernels_for(master.device, "native"), simulated.host_waits()
    with finds(PINNED_RACE if on_host else RACE, faulty), simulated.recording() as entries:
        lists = [master], [exp_avg], [exp_avg_sq], [grad], [weight]
        kernels.adam(
            table,
            torch.tensor([int(faulty), 1]),
            *lists,
            1.0,
            AdamOptions(0.5, 0.5, 0.5, 0.0, 0.0, bias_correction=False),
        )
    assert [entry.bytes for entry in entries if entry.name == "deepspeed_ext::adam"] == [36 * (8 if faulty else 4)]
    assert simulated.host_waits() == before
    torch.accelerator.synchronize()
    assert weight.tolist() == [0.5 if faulty else 1] * 4 + [0.5] * 4


@planted
def test_deepspeeds_optimizers_are_watched(faulty):
    (param := torch.ones(4).pin_memory()).grad = torch.ones(4)
    optimizer = DeepSpeedCPUAdam([param])
    param.to(DEVICE, non_blocking=faulty)
    with finds(PINNED_RACE, faulty):
        optimizer.step()


def test_the_waits_of_the_host_are_counted():
    data, pinned, pageable = ones(4), torch.ones(4).pin_memory(), torch.ones(4)

    def waits(action):
        data.add_(1)
        before = simulated.host_waits()
        action()
        return simulated.host_waits() - before

    def poll():
        event = current().record_event()
        while not event.query():
            pass

    waiting = [data[0].item, data.cpu, data.tolist, data.nonzero, lambda: data[data > 0], lambda: data.copy_(pinned)]
    waiting += [lambda: pageable.copy_(data, non_blocking=True), lambda: torch.tensor([1], device=DEVICE), poll]
    waiting += [get_accelerator().synchronize, current().synchronize, dist.barrier]
    free = [data.sum, lambda: pinned.copy_(data, non_blocking=True), lambda: dist.all_reduce(data), current().query]
    assert list(map(waits, waiting)) == [1] * len(waiting) and list(map(waits, free)) == [0] * len(free)


def test_memory_is_counted():
    accelerator = get_accelerator()
    accelerator.reset_peak_memory_stats()
    before, kept = accelerator.memory_allocated(), ones(100)
    ones(50)
    assert (accelerator.memory_allocated() - before, accelerator.max_memory_allocated() - before) == (kept.nbytes, 600)


def test_collectives_give_the_right_values(two_ranks):
    rank, large = dist.get_rank(), 3 << 20

    def own():
        return torch.tensor([1.0, 2.0], device=DEVICE) + 2 * rank

    dist.all_reduce(total := own())
    dist.all_reduce(mean := own(), dist.ReduceOp.AVG)
    dist.reduce(largest := own(), 0, dist.ReduceOp.MAX)
    dist.broadcast(copied := own(), 1)
    dist.all_gather_into_tensor(gathered := ones(4), own())
    dist.reduce_scatter_tensor(share := ones(1), own())
    dist.all_to_all_single(swapped := ones(2), own())
    sent = own()
    dist.recv(sent, 0) if rank else dist.send(sent, 1)
    dist.all_reduce(long := ones(large))
    results = [tensor.tolist() for tensor in (total, mean, largest, copied, gathered, share, swapped, sent, long.sum())]
    assert results == [
        [4, 6],
        [2, 3],
        [3, 4],
        [3, 4],
        [1, 2, 3, 4],
        [4 + 2 * rank],
        [1 + rank, 3 + rank],
        [1, 2],
        2 * large,
    ]


@planted
@pytest.mark.parametrize("touch", [lambda row, full: row.zero_(), lambda row, full: full.sum()], ids=["in", "out"])
def test_tensors_of_a_collective_in_flight(faulty, touch):
    row, full = ones(2), ones(2 * dist.get_world_size())
    work = dist.all_gather_into_tensor(full, row, async_op=True)
    with torch.Stream() if faulty else current():
        work.wait()
    with finds(RACE, faulty):
        touch(row, full)
    torch.accelerator.synchronize()


@planted
def test_a_collective_follows_the_current_stream_alone(faulty):
    data, side = ones(2), forked()
    with side:
        data.add_(1)
    with finds(RACE, faulty), current() if faulty else side:
        dist.all_reduce(data)
    torch.accelerator.synchronize()


@planted
def test_groups_have_a_stream_each(faulty):
    data, other = ones(2), dist.new_group()
    with finds(RACE, faulty):
        for work in [dist.all_reduce(data, group=group, async_op=True) for group in (None, other if faulty else None)]:
            work.wait()


@planted
def test_a_collective_holds_its_tensors_until_the_wait_but_not_their_storage(faulty):
    before, data = torch.accelerator.memory_allocated(), ones(4)
    with finds(REUSE, faulty):
        work = dist.all_reduce(data, async_op=True)
        if faulty:
            data.untyped_storage().resize_(0)
        del data
        ones(4)
    assert torch.accelerator.memory_allocated() - before == (0 if faulty else 16)
    work.wait()
    assert torch.accelerator.memory_allocated() == before


def test_a_group_tells_its_timeout_and_counts_its_collectives():
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=77), group)
    dist.all_reduce(ones(1), group=group)
    dist.broadcast(ones(1), 0, group)
    assert group._get_backend(torch.device(DEVICE)).options._timeout.seconds == 77
    assert group._get_sequence_number_for_group() == 2


def test_collectives_refuse_what_nccl_refuses():
    for tensor, text in [(torch.ones(2), "device type cpu"), (ones(4)[::2], "contiguous"), (ones(2).short(), "int16")]:
        with pytest.raises(Exception, match=text):
            dist.all_reduce(tensor)


def test_a_rank_goes_on_while_its_peer_has_not_started(two_ranks):
    hosts, data = dist.new_group(backend="gloo"), ones(2)
    if dist.get_rank() == 0:
        dist.all_reduce(data)
        ones(2).sum()
    dist.barrier(hosts)
    if dist.get_rank() == 1:
        dist.all_reduce(data)
    assert data.tolist() == [2, 2]


@pytest.mark.parametrize("difference", ["size", "kind", "absence"])
def test_ranks_whose_collectives_differ(two_ranks, difference):
    group, rank = (
        dist.new_group(timeout=datetime.timedelta(seconds=0.3 if difference == "absence" else 60)),
        dist.get_rank(),
    )
    if difference == "absence" and rank:
        return
    text, data = (
        "never started" if difference == "absence" else "collectives differ",
        ones(2 + rank * (difference == "size")),
    )
    dist.broadcast(data, 0, group) if difference == "kind" and rank else dist.all_reduce(data, group=group)
    with finds(text), pytest.raises(dist.DistBackendError, match=text):
        data.tolist()


RACY_TEST = """
import torch

def test_race():
    data = torch.ones(2, device="sim")
    with torch.Stream():
        data.zero_()

if __name__ == "__main__":
    test_race()
"""


@pytest.mark.parametrize("runner", ["simulated", "pytest -p simulated"])
def test_a_race_fails_a_script_and_a_test(runner, tmp_path):
    if dist.get_world_size() > 1:
        pytest.skip("runs on one rank")
    (script := tmp_path / "test_race.py").write_text(RACY_TEST)
    command = [sys.executable, "-m", *runner.split(), script]
    result = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert result.returncode == 1 and "test_race.py:7" in result.stdout + result.stderr
