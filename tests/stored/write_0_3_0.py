"""Writes the folder 0.3.0, on two ranks: checkpoints with their manifests, and a monitor file.

It was run there with the package of commit d10a476 and DeepSpeed 0.20.4. A later package would defeat its purpose.
The folder 0.4.0 was written in the same way, with that version.
"""

import torch

import deepspeed_ext

UPDATES = 3
CHECKPOINTS = {"stage2_offload": (2, True), "stage3": (3, False)}


def start(name, **settings):
    torch.manual_seed(0)
    frozen = torch.nn.Linear(7, 7).requires_grad_(False)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), frozen, torch.nn.Linear(7, 1))
    groups = [{"params": model[0].parameters()}, {"params": model[3].parameters(), "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, 0.01, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    stage, offload = CHECKPOINTS[name]
    zero = {"stage": stage, "stage3_param_persistence_threshold": 10}
    config = {
        "train_micro_batch_size_per_gpu": 3,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero | ({"offload_optimizer": {"device": "cpu"}} if offload else {}),
        "deepspeed_ext": settings,
    }
    return deepspeed_ext.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def train(engine, updates):
    for _ in range(updates):
        inputs = torch.randn(6, 5, generator=torch.Generator().manual_seed(engine.global_steps))
        own = inputs.chunk(torch.distributed.get_world_size())[torch.distributed.get_rank()]
        engine.backward(engine(own.to(engine.device)).square().mean())
        engine.step()
    return engine


if __name__ == "__main__":
    for name in CHECKPOINTS:
        monitor = {"path": "grads.jsonl", "samples": 2} if name == "stage3" else None
        engine = start(name, monitor=monitor)
        train(engine, UPDATES).save_checkpoint(name)
        engine.destroy()
