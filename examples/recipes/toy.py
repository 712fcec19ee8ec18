"""What the recipes share: points in four clusters, a small classifier, and a ZeRO-3 engine over it.

Each recipe starts like `deepspeed --num_gpus 2 examples/recipes/mislabelled.py`.
"""

import torch
import torch.distributed as dist
from torch import nn

import deepspeed_ext

CLASSES, FEATURES = 4, 16


def classifier() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(FEATURES, 32), nn.LayerNorm(32), nn.Tanh(), nn.Linear(32, CLASSES))


def zero3_engine(rate: float = 0.2):
    model = classifier()
    config = {
        "train_micro_batch_size_per_gpu": 16,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 10},
    }
    return deepspeed_ext.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), rate), config=config)[0]


def points(count: int, seed: int, device: torch.device, rank: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels. Each rank gets its own."""
    generator = torch.Generator().manual_seed(1000 * seed + (dist.get_rank() if rank is None else rank))
    labels = torch.randint(CLASSES, (count,), generator=generator)
    inputs = torch.randn(count, FEATURES, generator=generator) + 6 * torch.eye(FEATURES)[labels]
    return inputs.to(device), labels.to(device)


def losses(model, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """One for each sample."""
    return nn.functional.cross_entropy(model(inputs), labels, reduction="none")


@torch.no_grad()
def accuracy(engine) -> float:
    inputs, labels = points(256, 99, engine.device, rank=0)
    return (engine(inputs).argmax(1) == labels).float().mean().item()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)
