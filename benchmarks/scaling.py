"""Host time per step as ranks and parameter tensors grow, on torch's fake process group, whose collectives do nothing.

The layers are tiny, so the time is nearly all bookkeeping.
"""

import os
import sys

import deepspeed
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (registers the backend)

import deepspeed_ext

from .measuring import DEVICE, interleaved, report, save


def make_step(stage: int, tensors: int):
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32, bias=False) for _ in range(tensors)))
    for param in model.parameters():
        torch.nn.init.zeros_(param)  # nothing arrives from the fake peers, and zeros stay finite regardless
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    zero = {"stage": stage, "reduce_bucket_size": 50 * 32 * 32, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed_ext.initialize(model=model, optimizer=optimizer, config=config)[0]
    inputs = torch.zeros(1, 32, device=DEVICE)
    linear = torch.nn.functional.linear  # ZeRO-3 replaces it for the whole process

    def step() -> None:
        torch.nn.functional.linear = linear
        engine.backward(engine(inputs).sum())
        engine.step()
        assert engine.was_step_applied()

    return step


def main() -> None:
    ranks = int(sys.argv[2])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    torch.set_num_threads(1)
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())
    deepspeed.comm.torch.build_shm_op = lambda: None  # it would wait for the other ranks
    runs = {
        f"ours {stage}, {tensors} tensors": make_step(stage, tensors) for stage in (2, 3) for tensors in (100, 1000)
    }
    rows = interleaved(runs, rounds=15)
    report(f"Host time: {ranks} ranks", rows)
    save({f"{ranks} ranks": rows})


if __name__ == "__main__":
    main()
