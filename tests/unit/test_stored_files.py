"""What users stored with an earlier release opens, whole."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch.distributed as dist
from harness import DEVICE, assert_close, rank, weights
from stored import write_0_2_0 as second
from stored import write_0_3_0 as third
from stored.write import STAGES, UPDATES, backward, start, train

from deepspeed_ext.cli import main
from deepspeed_ext.monitor.history import read_history

pytestmark = pytest.mark.ranks(2)
STORED = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("stage", STAGES)
def test_a_checkpoint_resumes_the_run(stage):
    resumed, unbroken = start(stage), train(start(stage), UPDATES + 2)
    resumed.load_checkpoint(STORED / f"stage{stage}")
    assert_close(weights(train(resumed, 2)), weights(unbroken))
    for engine in (resumed, unbroken):
        engine.destroy()


def test_an_export_and_a_monitor_file_that_a_run_goes_on_with(shared_path, capsys):
    if rank() == 0:
        shutil.copy(STORED / "grads.jsonl", shared_path)
        shutil.copytree(STORED / "export", shared_path / "export")
    dist.barrier()
    engine = start(3, monitor={"path": str(shared_path / "grads.jsonl")})
    engine.load_checkpoint(STORED / "stage3")
    backward(engine)
    files = json.loads((STORED / "export" / "model.safetensors.index.json").read_text())["weight_map"]
    stored = {
        name: safetensors.torch.load_file(STORED / "export" / file)[name].to(DEVICE) for name, file in files.items()
    }
    assert_close(dict(engine.grads.items()), stored)
    engine.grads.save(shared_path / "export")
    engine.step()
    engine.destroy()
    dist.barrier()
    for folder, records in ((STORED, UPDATES), (shared_path, UPDATES + 1)):
        assert main(["report", str(folder / "grads.jsonl")]) == 0
        assert f"{records} records of 4 parameters, steps 1 to {records}" in capsys.readouterr().out


@pytest.mark.parametrize("name", second.CHECKPOINTS)
def test_a_checkpoint_of_the_second_release_resumes_the_run(name, monkeypatch):
    monkeypatch.setattr(second.optimizer_utils, "MIN_AIO_BYTES", second.SMALLEST_SWAP)
    resumed, unbroken = second.start(name), second.train(second.start(name), second.UPDATES + 2)
    resumed.load_checkpoint(STORED / "0.2.0" / name)
    assert_close(weights(second.train(resumed, 2)), weights(unbroken))
    for engine in (resumed, unbroken):
        engine.destroy()


@pytest.mark.parametrize("name", third.CHECKPOINTS)
@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_a_checkpoint_with_a_manifest_resumes_the_run(release, name):
    resumed, unbroken = third.start(name), third.train(third.start(name), third.UPDATES + 2)
    resumed.load_checkpoint(STORED / release / name)
    assert_close(weights(third.train(resumed, 2)), weights(unbroken))
    for engine in (resumed, unbroken):
        engine.destroy()


@pytest.mark.parametrize("release", ["0.2.0", "0.3.0", "0.4.0"])
def test_a_monitor_file_with_samples(release):
    history = read_history(STORED / release / "grads.jsonl")
    (run,) = history.runs
    assert not history.damaged.count and [len(samples) for samples in run.samples] == [2] * second.UPDATES
