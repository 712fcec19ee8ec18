import json

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from harness import EACH_STORAGE, Setup, assert_identical, batch, rank, train

from deepspeed_ext import DeepSpeedExtError
from deepspeed_ext.gradients import export


def load(folder):
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = {name: safetensors.torch.load_file(folder / name) for name in set(index["weight_map"].values())}
    assert sorted(path.name for path in folder.iterdir()) == sorted([*files, "model.safetensors.index.json"])
    tensors = {name: files[file][name] for name, file in index["weight_map"].items()}
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    dist.barrier()
    return tensors, len(files)


def on_cpu(grads, select=None):
    return {name: grad.cpu() for name, grad in grads.items(select) if grad is not None}


@pytest.mark.parametrize("setup", EACH_STORAGE, ids=str)
@pytest.mark.pairwise
def test_engine_and_probe_save_what_they_read(setup, shared_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 500)
    engine = setup.but(gas=2).engine()
    engine.backward(engine(batch(0)))
    engine.grads.save(shared_path)
    saved, files = load(shared_path)
    assert_identical(saved, on_cpu(engine.grads))
    assert files > 3
    with engine.probe("frozen.*") as probe:
        engine.backward(engine(batch(1)))
    probe.grads.save(str(shared_path), "frozen.weight")  # over the earlier one
    assert_identical(load(shared_path)[0], on_cpu(probe.grads, "frozen.weight"))


def test_an_interrupted_save_leaves_the_earlier_one_whole(shared_path, monkeypatch):
    monkeypatch.setattr(export, "FILE_BYTES", 500)
    engine = Setup(3).engine()
    engine.backward(engine(batch(0)))
    engine.grads.save(shared_path, "blocks.0.*")
    save_file, calls = safetensors.torch.save_file, []

    def fill_the_disk(*arguments, **keywords):
        calls.append(save_file(*arguments, **keywords))
        if len(calls) == 2:
            raise OSError("No space left on device")

    monkeypatch.setattr(safetensors.torch, "save_file", fill_the_disk)
    with pytest.raises(DeepSpeedExtError, match=r"rank 0 could not write.*No space left"):
        engine.grads.save(shared_path)
    assert_identical(load(shared_path)[0], on_cpu(engine.grads, "blocks.0.*"))
    engine.step()
    Setup(3).twin().train(2).assert_weights(train(engine, 1, start=1))


def test_a_folder_of_weights_is_not_overwritten(shared_path):
    engine = Setup(2).engine()
    engine.backward(engine(batch(0)))
    if rank() == 0:
        safetensors.torch.save_file({"w": torch.ones(1)}, shared_path / "model.safetensors")
    with pytest.raises(DeepSpeedExtError, match="holds a model's weights"):
        engine.grads.save(shared_path)
