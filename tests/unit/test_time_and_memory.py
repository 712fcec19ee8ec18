"""Where time and memory go: the line at start, the records, and the note on an out-of-memory error."""

import json
import re
import traceback
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from harness import DEVICE, Setup, batch, rank
from torch import nn

from deepspeed_ext.config.orders import VARIABLE, Orders
from deepspeed_ext.monitor import resources
from deepspeed_ext.monitor.history import read_history
from deepspeed_ext.monitor.report import write_report

pytestmark = pytest.mark.ranks(2)
NUMEL = 256 * 256


def square():
    return nn.Linear(256, 256, bias=False)


def loss_of(engine, rows=4):
    return engine(batch(0).randn(rows, 256, dtype=engine.module.weight.dtype)).float().square().mean()


def monitored(setup, path, **settings):
    return setup.engine(square, torch.optim.AdamW, ext={"monitor": {"path": str(path), **settings}})


def records_in(path):
    dist.barrier()
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="an accelerator has its own clock")
@pytest.mark.parametrize(("stage", "is_direct"), [(0, True), (2, False), (3, True)])
def test_each_second_goes_to_its_phase(stage, is_direct, shared_path, monkeypatch):
    now = [0]
    monkeypatch.setattr(resources, "time", SimpleNamespace(perf_counter=lambda: now[0]))

    def spending(seconds):
        return lambda *unused: now.__setitem__(0, now[0] + seconds)

    engine = monitored(Setup(stage, gas=2), path := shared_path / "grads.jsonl", every=20)
    engine.module.register_forward_hook(spending(1))
    engine.register_grad_hook(spending(10), kind="local")
    engine.register_step_hook(spending(100))
    for _ in range(80):
        loss = loss_of(engine)
        with torch.no_grad():
            loss_of(engine)
        spending(1000)()
        loss.backward() if is_direct else engine.backward(loss)
        engine.step()
    expected = {"forward": 2, "backward": 20, "update": 100, "other": 2002}
    assert [record["seconds"] for record in records_in(path)] == [expected] * 2
    assert "Seconds per update: 2.12e+03, of which forward 2 (0%), backward 20 (1%)" in write_report(read_history(path))


@pytest.mark.parametrize(("stage", "weights"), [(1, 2), (3, 1)])
def test_memory_by_kind_on_the_fullest_rank(stage, weights, shared_path):
    engine = monitored(Setup(stage, "bf16", persist_below=0), path := shared_path / "grads.jsonl")
    engine.module.register_buffer("ballast", torch.ones(1000 * rank(), device=DEVICE), persistent=False)
    for _ in range(2):
        engine.backward(loss_of(engine))
        engine.step()
    memory = records_in(path)[-1]["memory"]
    held = memory["device"]
    assert list(held) == list(memory["host"]) == ["weights", "gradients", "optimizer", "buffers", "activations", "peak"]
    assert held["weights"] == weights * NUMEL + 4000 and held["gradients"] >= NUMEL
    assert held["optimizer"] == pytest.approx(3 * 4 * NUMEL / 2, abs=16) and held["peak"] > sum(list(held.values())[:3])
    assert "Device memory on the fullest rank: weights 0." in write_report(read_history(path))


@pytest.mark.skipif(DEVICE.type != "sim", reason="needs the simulated device")
def test_on_an_accelerator_only_the_record_itself_waits(shared_path):
    import simulated

    waits = {}
    for name, settings in {
        "off": None,
        "between": {"every": 99},
        "on": {"path": str(shared_path / "grads.jsonl")},
    }.items():
        engine = Setup(2).engine(square, torch.optim.AdamW, ext={"monitor": settings})
        inputs = batch(0).randn(1000, 256)
        for _ in range(20):
            with simulated.recording() as passes:
                engine.backward(engine(inputs).square().mean())
            with simulated.recording() as step:
                engine.step()
        waits[name] = [[event.where for event in log if event.kind == "host wait"] for log in (passes, step)]
    assert waits["off"] == waits["between"] and waits["on"][0] == []
    assert not any("resources.py" in where for where in waits["on"][1])
    record = records_in(shared_path / "grads.jsonl")[-1]
    assert all(seconds > 0 for seconds in record["seconds"].values())
    assert record["memory"]["device"]["activations"] == pytest.approx(inputs.nbytes, rel=0.01)
    assert record["memory"]["host"]["peak"] > 0


def keeping_its_weights(**config):
    zero = {"stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 10**9}
    return Setup(3).engine(lambda: nn.Sequential(*(square() for _ in range(4))), zero=zero, **config)


@pytest.mark.skipif(DEVICE.type != "sim", reason="needs the simulated device")
def test_gathered_weights_are_no_activations(shared_path):
    monitor = {"path": str(path := shared_path / "grads.jsonl")}
    engine = keeping_its_weights(ext={"monitor": monitor})
    inputs = batch(0).randn(64, 256)
    for _ in range(3):
        engine.backward(engine(inputs).sum())
        engine.step()
    assert records_in(path)[-1]["memory"]["device"]["activations"] == pytest.approx(4 * inputs.nbytes, rel=0.02)


def test_the_note_counts_gathered_weights_as_buffers():
    engine = keeping_its_weights()
    for _ in range(2):
        engine.backward(engine(batch(0).randn(4, 256)).sum())
        engine.step()
    engine.module.register_forward_hook(too_much if DEVICE.type == "cpu" else as_cuda_does)
    with pytest.raises(RuntimeError, match="memory") as caught:
        engine(batch(0).randn(4, 256))
    note = "".join(traceback.format_exception_only(caught.value))
    assert float(re.search(r"buffers +([\d.]+) MiB", note)[1]) >= 4 * 4 * NUMEL / 2**20


@pytest.mark.parametrize(
    ("setup", "optimizer", "facts"),
    [
        (Setup(0, clip=0.0), torch.optim.SGD, "stage 0, in fp32; no clipping; SGD steps as in PyTorch;"),
        (Setup(1, clip=0.5), torch.optim.SGD, "stage 1, in fp32; clipping at 0.5; SGD steps on each parameter's shard"),
        (Setup(2, "fp16"), torch.optim.Adafactor, "Adafactor steps on whole parameters"),
        (Setup(3, "bf16", persist_below=0), torch.optim.AdamW, "AdamW steps in our kernel; this rank's device"),
    ],
    ids=["z0", "z1", "z2", "z3"],
)
def test_one_line_at_start_says_what_is_in_force(setup, optimizer, facts, caplog, monkeypatch, tmp_path):
    monkeypatch.setenv(VARIABLE, Orders({"monitor.every": 7}, [], "", str(tmp_path / "receipt")).encoded())
    setup.engine(square, optimizer)
    lines = [record.message for record in caplog.records if record.name == "deepspeed_ext.start"]
    assert [facts in line and line.endswith("`run` has set monitor.every=7.") for line in lines] == [True] * (
        rank() == 0
    )
    assert rank() or ("the state that the optimizer makes" in lines[0]) == (optimizer is not torch.optim.AdamW)
    assert rank() or setup.stage < 3 or ("weights 0.0625 MiB" in lines[0] and "optimizer 0.375 MiB" in lines[0])


@pytest.mark.skipif(DEVICE.type == "sim", reason="the profiler does not know the simulated device")
def test_the_profiler_shows_our_phases(shared_path):
    engine = monitored(Setup(3, persist_below=0), shared_path / "grads.jsonl")
    engine.register_step_hook(lambda engine: None)
    with torch.profiler.profile() as profile:
        engine.backward(loss_of(engine))
        engine.step()
    phases = {"gather", "reduce", "finish reducing", "exchange", "norm", "step hooks", "optimizer", "update", "monitor"}
    assert {f"deepspeed_ext: {phase}" for phase in phases} <= {event.name for event in profile.events()}


def too_much(*unused):
    torch.empty(1 << 60, dtype=torch.uint8, device="cpu")


def as_cuda_does(*unused):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize("phase", ["forward", "backward", "update"])
def test_an_out_of_memory_error_says_what_the_engine_holds(phase):
    engine, fail = Setup(1).engine(square, torch.optim.AdamW), too_much if DEVICE.type == "cpu" else as_cuda_does
    engine.backward(loss_of(engine))
    engine.step()
    register = {"forward": engine.module.register_forward_hook, "backward": engine.module.weight.register_hook}
    register.get(phase, engine.register_step_hook)(fail)
    with pytest.raises(RuntimeError, match="memory") as caught:
        engine.backward(loss_of(engine))
        engine.step()
    note = " ".join("".join(traceback.format_exception_only(caught.value)).split())
    assert note.count(f"out of memory in {phase}.") == 1 and "gradient checkpointing" in note
    assert 'weights 0.25 MiB to lower it: "stage": 3' in note and re.search(
        'optimizer 0.37. MiB to lower it: "offl', note
    )


def test_other_errors_get_no_note():
    with pytest.raises(RuntimeError, match="shapes") as caught:
        Setup(1).engine(square)(torch.ones(3, 3, device=DEVICE))
    assert "deepspeed_ext" not in "".join(traceback.format_exception_only(caught.value))
