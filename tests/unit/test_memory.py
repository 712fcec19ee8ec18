import gc
import os

import psutil
import pytest
import torch
from harness import DEVICE, STAGES, Setup, batch, micro_step
from torch import nn
from torch.profiler import ProfilerActivity, profile

SOAK_STEPS = int(os.environ.get("SOAK_STEPS", 200))
pytestmark = pytest.mark.ranks(2)


def census():
    gc.collect()
    tensors = sum(type(thing) in (torch.Tensor, nn.Parameter) for thing in gc.get_objects())
    store = torch.distributed.distributed_c10d._get_default_store()
    torch.distributed.barrier()
    keys = store.num_keys()
    torch.distributed.barrier()
    return {
        "tensors": tensors,
        "objects": len(gc.get_objects()),
        "keys": keys,
        "rss": psutil.Process().memory_info().rss,
    }


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "stage", [*(pytest.param(stage, marks=[pytest.mark.slow, pytest.mark.long]) for stage in (0, 1, 2)), 3]
)
def test_memory_stays_flat_with_hooks_reads_and_probes(stage, shared_path, capsys):
    engine = Setup(stage, bucket=400).engine(ext={"monitor": {"path": str(shared_path / "grads.jsonl")}})
    for kind in ("local", "shard", "full"):
        engine.register_grad_hook(lambda name, grad: grad * 0.5, kind)
    engine.register_step_hook(
        lambda engine: (engine.grads.stats(), engine.grads.set("gain", engine.grads.full("gain")))
    )

    def run(steps):
        for number in range(steps):
            micro_step(engine, number)
            if number % 10 == 0:
                with engine.probe("blocks.0.*") as probe:
                    engine.backward(engine(batch(number)))
                assert len(dict(probe.grads.items())) == 6
        return census()

    before, after = run(50), run(SOAK_STEPS)
    growth = {key: after[key] - before[key] for key in before}
    if "SOAK_STEPS" in os.environ and torch.distributed.get_rank() == 0:
        with capsys.disabled():
            print(f"\nstage {stage}, growth over {SOAK_STEPS} steps: {growth}")
    assert growth["tensors"] <= 0 and growth["keys"] <= 0 and growth["objects"] < 50 and growth["rss"] < 2 << 20


def peak_bytes(run):
    """Of tensors that `run` allocates."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        run()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([0, *(event.nbytes() for event in sorted(events, key=lambda e: e.start_ns()))]).cumsum(0).max()


@pytest.mark.skipif(DEVICE.type != "cpu", reason="reads the CPU allocator")
@pytest.mark.parametrize("stage", STAGES)
def test_items_and_full_hooks_need_at_most_a_bucket(stage):
    bucket = 8 * 64 * 64
    engine = Setup(stage, bucket=bucket).engine(lambda: nn.Sequential(*(nn.Linear(64, 64) for _ in range(40))))

    def backward():
        engine.zero_grad()
        engine.backward(engine(batch(0).randn(1, 64)).sum())

    def read():
        assert sum(grad.numel() for _, grad in engine.grads.items()) > 5 * bucket

    for _ in range(2):
        backward()
    assert 0 < peak_bytes(read) <= 4 * bucket
    engine.zero_grad()
    without = peak_bytes(backward)
    engine.zero_grad()
    engine.register_grad_hook(lambda name, grad: None, "full")
    backward()  # its buckets differ, and the reducer keeps their buffers
    engine.zero_grad()
    assert peak_bytes(backward) - without <= 4 * bucket


@pytest.mark.parametrize("setup", [Setup(2, gas=1000), Setup(1, gas=1000)], ids=str)
def test_a_long_window_does_not_grow(setup):
    engine = setup.engine()

    def run(steps):
        for number in range(steps):
            micro_step(engine, number)
        return census()

    before, after = run(20), run(63)
    assert after["tensors"] <= before["tensors"]


def test_no_buffer_grows_to_the_largest_parameter():
    engine = Setup(2, bucket=100).engine(lambda: nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 1)))
    engine.backward(engine(batch(0).randn(1, 64)).sum())
    assert all(buffer.numel() <= 110 for buffer in engine._training.window.reducer._queue._buffers.values())
