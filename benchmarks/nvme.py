"""A step with offload to NVMe, beside DeepSpeed's: its time, or with MALLOC_MMAP_THRESHOLD_ set its peak memory.

It needs libaio-dev, and swaps to the temporary folder, which TMPDIR chooses.
"""

import ctypes
import os
import tempfile
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_ext
from deepspeed_ext.verify.model import Size, Transformer

from .measuring import DEVICE, interleaved, memory_in_use, peak_memory, report, save

SIZE = Size(width=1024, layers=4, length=8)  # 34 million parameters
PACKAGES = {"stock 3": deepspeed, "ours 3": deepspeed_ext}
CASES = {"optimizer": ["offload_optimizer"], "optimizer and weights": ["offload_optimizer", "offload_param"]}
BUFFERS = {"offload_optimizer": {}, "offload_param": {"max_in_cpu": 0, "buffer_size": 2_000_000, "buffer_count": 8}}


class Trainer:
    def __init__(self, package: Any, offloads: list[str], size: Size = SIZE) -> None:
        self.folder = tempfile.TemporaryDirectory()
        zero = {key: {"device": "nvme", "nvme_path": self.folder.name, **BUFFERS[key]} for key in offloads}
        limits = ["sub_group_size", "reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_max_reuse_distance"]
        config = {
            "train_micro_batch_size_per_gpu": 2,
            "bf16": {"enabled": True},
            "zero_force_ds_cpu_optimizer": False,
            "zero_optimization": {"stage": 3, **zero, **dict.fromkeys(limits, 2_000_000)},
        }
        model = Transformer(size)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        self.engine = package.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step(self) -> None:
        self.engine.backward(self.engine(SIZE.tokens(self.engine.global_steps, dist.get_rank()).to(DEVICE)))
        self.engine.step()

    def destroy(self) -> None:
        self.engine.destroy()
        self.folder.cleanup()
        vars(self).clear()


def times(offloads: list[str]) -> dict[str, dict[str, float]]:
    trainers = {name: Trainer(package, offloads) for name, package in PACKAGES.items()}
    rows = interleaved({name: trainer.step for name, trainer in trainers.items()}, rounds=5, warmup=3)
    for trainer in trainers.values():
        trainer.destroy()
    return rows


def memory(offloads: list[str]) -> dict[str, dict[str, float]]:
    """Over the first steps, and above what was in use before the model was built."""
    rows: dict[str, dict[str, float]] = {name: {} for name in PACKAGES}
    for name, package in PACKAGES.items():
        memory_in_use()
        ctypes.CDLL(None).malloc_trim(0)
        before = memory_in_use()
        trainer = Trainer(package, offloads)
        with peak_memory(rows[name], above=before):
            for _ in range(3):
                trainer.step()
        trainer.destroy()
    return rows


def main() -> None:
    torch.set_num_threads(1)
    deepspeed.init_distributed()
    trainer = Trainer(deepspeed_ext, CASES["optimizer"], Size(256, 1, 8))  # loads code and libraries before any count
    trainer.step()
    trainer.destroy()
    measure = memory if "MALLOC_MMAP_THRESHOLD_" in os.environ else times
    results = {}
    for case, offloads in CASES.items():
        results[case] = measure(offloads)
        report(f"NVMe: {case}", results[case])
    save(results)


if __name__ == "__main__":
    main()
