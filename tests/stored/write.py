"""Writes the files in this folder, on two ranks: they stand for what users have stored with release 0.1.0.

It was run with the package of commit 7b946a3. Running it with a later one would defeat its purpose.
"""

import torch

import deepspeed_ext

STAGES = (0, 2, 3)
UPDATES = 3


def start(stage, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
        "deepspeed_ext": settings,
    }
    return deepspeed_ext.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters(), 0.05), config=config)[
        0
    ]


def backward(engine):
    seed = 10 * engine.global_steps + torch.distributed.get_rank()
    inputs = torch.randn(2, 5, generator=torch.Generator().manual_seed(seed)).to(engine.device)
    engine.backward(engine(inputs).square().mean())


def train(engine, updates):
    for _ in range(updates):
        backward(engine)
        engine.step()
    return engine


if __name__ == "__main__":
    for stage in STAGES:
        monitor = {"path": "grads.jsonl"} if stage == 3 else None
        engine = train(start(stage, kernels="torch", monitor=monitor), UPDATES)
        engine.save_checkpoint(f"stage{stage}")
    backward(engine)
    engine.grads.save("export")
