import csv
import os

import pytest
import torch
import torch.distributed as dist
import transformers
from harness import Setup, batch, rank, train
from language_models import llama
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from test_export import load
from test_hugging_face import make_trainer, patched  # noqa: F401
from torch import nn
from transformers.integrations import TensorBoardCallback

from deepspeed_ext import DeepSpeedExtError

pytestmark = pytest.mark.ranks(2)


def test_trainers_callbacks_do_not_notice_the_monitor(shared_path):
    def run(folder, **ext):
        seen = []

        class Watcher(transformers.TrainerCallback):
            def on_log(self, args, state, control, logs, optimizer, processing_class, **others):
                dist.barrier()
                seen.append((state.global_step, sorted(logs), sorted(state.log_history[-1])))

            def on_step_end(self, args, state, control, **others):
                seen.append([entry["loss"] for entry in state.log_history[-1:]])

        class Board(TensorBoardCallback):
            def on_log(self, *arguments, **others):
                dist.barrier()
                seen.append("board")
                super().on_log(*arguments, **others)

        folder.mkdir(exist_ok=True)
        config = Setup(2).config(ext=ext)
        trainer = make_trainer(Setup(2), llama, folder, 5, [Watcher(), Board()], config=config, logging_steps=2)
        trainer.train()
        return seen, trainer.state.log_history

    expected, plain_history = run(shared_path / "plain")
    seen, history = run(shared_path / "monitored", monitor={"path": None})
    assert seen == expected
    if rank() == 0:
        assert [entry["step"] for entry in history if "grads/global_norm" in entry] == [1, 2, 3, 4, 5]
        assert [sorted(entry) for entry in history[5:]] == [sorted(entry) for entry in plain_history]
        (events,) = (shared_path / "monitored").rglob("events.out.*")
        assert len(EventAccumulator(str(events)).Reload().Scalars("train/grads/global_norm")) == 5


def test_gradients_are_not_saved_beside_weights_of_any_format(shared_path):
    engine = Setup(2).engine()
    engine.backward(engine(batch(0)))

    def folder_with(*names):
        (folder := shared_path / names[0].replace(".", "-")).mkdir(exist_ok=True)
        for name in names:
            (folder / name).touch()
        dist.barrier()
        return folder

    for names in [
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
        "model.safetensors.index.json",
        "model-00001-of-00002.safetensors",
        "adapter_model.safetensors",
        "tf_model.h5",
        "flax_model.msgpack",
        "q4.gguf",
        "resnet.pth",
        "final.pt config.json",
    ]:
        with pytest.raises(DeepSpeedExtError, match=rf"holds a model's weights \({names.split()[0]}\)"):
            engine.grads.save(folder := folder_with(*names.split()))
        assert {path.name for path in folder.iterdir()} == set(names.split())
    for names in ["batch.pt", "training_args.bin config.json"]:
        engine.grads.save(folder := folder_with(*names.split()))
        assert list(folder.glob("gradients-*"))


class OddNames(nn.Module):
    NAMES = ("__metadata__", "a/b", "a_b", "a b", "two\nlines", "long" * 100)

    def __init__(self):
        super().__init__()
        for name in self.NAMES:
            self.register_parameter(name, nn.Parameter(torch.ones(1)))

    def forward(self, data):
        return sum(number * param.sum() for number, param in enumerate(self.parameters(), 1))


def test_odd_names_are_exported_and_monitored_under_the_umask(shared_path):
    outputs = {"csv_monitor": {"enabled": True, "output_path": str(shared_path), "job_name": "csv"}}
    engine = Setup(2).engine(OddNames, ext={"monitor": {"path": None}}, **outputs)
    engine.register_step_hook(lambda engine: engine.grads.save(shared_path / "grads"))
    before = os.umask(0o027)
    try:
        train(engine, 1)
    finally:
        os.umask(before)
    saved = {name: grad.item() for name, grad in load(shared_path / "grads")[0].items()}
    assert saved == dict(zip([".__metadata__", *OddNames.NAMES[1:]], range(1, 7), strict=True))
    assert {path.stat().st_mode & 0o777 for path in (shared_path / "grads").iterdir()} == {0o640}
    tables = [list(csv.reader(path.read_text().splitlines())) for path in shared_path.glob("csv/grads_norm_*")]
    assert sorted(float(value) for _, (_, value) in tables) == [1, 2, 3, 4, 5, 6]
