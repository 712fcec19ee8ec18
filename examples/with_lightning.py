"""Trains under Lightning and ZeRO-3, reads the gradients at each update, and logs the monitor's figures.

deepspeed --num_gpus 2 examples/with_lightning.py
"""

import csv
import os
import tempfile
from pathlib import Path

import deepspeed
import lightning.pytorch as pl
import torch
from common import dataset, tiny_llama
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

import deepspeed_ext

deepspeed_ext.patch()


class LanguageModel(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.llama = tiny_llama()

    def training_step(self, batch):
        loss = self.llama(**batch).loss
        self.log("loss", loss)
        return loss

    def on_before_optimizer_step(self, optimizer):
        norm, name = max((param.grad.norm().item(), name) for name, param in self.named_parameters())
        self.print(f"update {self.global_step + 1}: the largest norm is {norm:.3g}, of {name}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning's strategy accepts only CUDA devices. This is here so that the example runs without one."""

    root_device = property(lambda self: torch.device("cpu", self.local_rank))
    setup_environment = DDPStrategy.setup_environment

    def setup_distributed(self):
        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


config = {"zero_optimization": {"stage": 3}, "deepspeed_ext": {"monitor": {"every": 2, "path": None}}}
with tempfile.TemporaryDirectory() as folder:
    trainer = pl.Trainer(
        strategy=(DeepSpeedStrategy if torch.cuda.is_available() else DeepSpeedOnCpu)(config=config),
        plugins=LightningEnvironment(),  # the launcher has started the ranks
        devices=int(os.environ["WORLD_SIZE"]),
        max_steps=4,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        logger=pl.loggers.CSVLogger(folder),
        log_every_n_steps=2,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(LanguageModel(), torch.utils.data.DataLoader(dataset(), batch_size=2))
    for path in Path(folder).rglob("metrics.csv"):  # only rank 0 has written one
        for row in csv.DictReader(path.read_text().splitlines()):
            if norm := row["grads/global_norm"]:
                print(f"The logger has the global norm {float(norm):.3g} at step {row['step']}.")
