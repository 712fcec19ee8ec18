"""Writes the folder 0.2.0, on two ranks: it stands for what users have stored with that release.

It was run there with the package of commit f6ac696 and DeepSpeed 0.20.3. A later package would defeat its purpose.
"""

import tempfile

import torch
from deepspeed.runtime.swap_tensor import optimizer_utils, partitioned_param_swapper
from galore_torch import GaLoreAdamW

import deepspeed_ext

UPDATES = 3
SMALLEST_SWAP = 2048  # bytes. DeepSpeed's is 1 MiB, which would make these files large.


def adafactor(model):
    return torch.optim.Adafactor(model.parameters(), 0.05)


def galore(model):
    """Its state holds an object of its own class."""
    matrix, *rest = model.parameters()
    groups = [{"params": rest}, {"params": [matrix], "rank": 2, "update_proj_gap": 9, "scale": 1, "proj_type": "std"}]
    return GaLoreAdamW(groups, lr=0.01, no_deprecation_warning=True)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)


CHECKPOINTS = {"whole_stage2": (2, galore), "whole_stage3": (3, adafactor), "nvme": (3, adamw)}


def start(name, swap_folder=None, **settings):
    torch.manual_seed(0)
    frozen = torch.nn.Linear(33, 33).requires_grad_(False)
    model = torch.nn.Sequential(torch.nn.Linear(35, 33), torch.nn.Tanh(), frozen, torch.nn.Linear(33, 1))
    stage, make_optimizer = CHECKPOINTS[name]
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0}
    if name == "nvme":
        zero["sub_group_size"] = 500
    if swap_folder:
        disk = {"device": "nvme", "nvme_path": str(swap_folder)}
        zero |= {"offload_optimizer": disk, "offload_param": disk | {"buffer_size": 2000, "max_in_cpu": 0}}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        "aio": {"block_size": SMALLEST_SWAP},
        "deepspeed_ext": settings,
    }
    return deepspeed_ext.initialize(model=model, optimizer=make_optimizer(model), config=config)[0]


def train(engine, updates):
    """The batch is the same whole on any number of ranks that divides 6."""
    for _ in range(updates):
        inputs = torch.randn(6, 35, generator=torch.Generator().manual_seed(engine.global_steps))
        own = inputs.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
        engine.backward(engine(own.to(engine.device)).square().mean())
        engine.step()
    return engine


if __name__ == "__main__":
    optimizer_utils.MIN_AIO_BYTES = partitioned_param_swapper.MIN_AIO_BYTES = SMALLEST_SWAP
    for name in CHECKPOINTS:
        with tempfile.TemporaryDirectory() as swap:
            monitor = {"path": "grads.jsonl", "samples": 2} if name == "whole_stage3" else None
            engine = start(name, swap if name == "nvme" else None, kernels="torch", monitor=monitor)
            train(engine, UPDATES).save_checkpoint(name)
            engine.destroy()
