"""A user's script: trains under ZeRO-3 and checks the gradient of the weight against its known value."""

import datetime
import os
import signal
import sys
import time

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_ext

mode = sys.argv[-1]
if mode == "stall":
    deepspeed.init_distributed(timeout=datetime.timedelta(seconds=8))
model = torch.nn.Linear(5, 3, bias=False)
zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "deepspeed_ext": {"kernels": "native"}}
package = deepspeed if mode == "unedited" else deepspeed_ext
engine, *_ = package.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)
rank, size = dist.get_rank(), dist.get_world_size()
for step in range(3):
    if step == 2 and rank == 1 and mode == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 2 and rank == 1 and mode == "stall":
        time.sleep(100)
    engine.backward(engine(torch.full((1, 5), rank + 1.0, device=engine.device)).sum())
    assert engine.grads.full("weight").tolist() == [[(size + 1) / 2] * 5] * 3
    engine.step()
if mode == "read at the end" and rank == 0:
    time.sleep(1)
    expected = torch.ones(1, 5) @ deepspeed_ext.full_param(model.weight).T
    torch.testing.assert_close(engine(torch.ones(1, 5)), expected)
assert engine._training.window.reducer.kernels.native and engine._training.window.reducer.buckets_reduced == 3
print(f"trained rank {rank} of {size} at {os.environ['MASTER_ADDR']} from {deepspeed_ext.__file__}\n", end="")
