"""Engines that swap to a folder, over a model with partitions on both sides of the size from which DeepSpeed swaps."""

import dataclasses
import itertools

import torch
from harness import DEVICE, Block, Setup, assert_ours_ran, rank, sgd
from torch import nn

SMALLEST_SWAP = 2048  # bytes. DeepSpeed's is 1 MiB, which would make these tests slow.
_numbers = itertools.count()


class Wide(nn.Module):
    """Sizes that divide by nothing, a tied weight, a frozen layer and an unused one."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(67, 53)
        self.blocks = nn.ModuleList(Block(53, 71) for _ in range(3))
        self.frozen = nn.Linear(53, 53).requires_grad_(False)
        self.unused = nn.Linear(53, 59)
        self.head = nn.Linear(53, 67, bias=False)
        self.head.weight = self.embed.weight
        self.last = nn.Linear(67, 67, bias=False)
        self.gain = nn.Linear(1, 1)  # a sub-group that is too small to swap

    def forward(self, data):
        tokens = data if torch.is_tensor(data) else tokens_of(data)
        x = self.frozen(self.embed(tokens))
        for block in self.blocks:
            x = block(x)
        logits = self.gain(self.last(self.head(x / 7))[..., None])[..., 0].float()
        losses = nn.functional.cross_entropy(logits.mT, tokens.roll(1, 1), reduction="none").mean(1)
        return losses if torch.is_tensor(data) else losses.mean()


def tokens_of(data):
    return torch.randint(67, (2, 5), generator=data.generator()).to(DEVICE)


def adam(params):
    return torch.optim.AdamW(params, lr=0.01, eps=1e-3)


@dataclasses.dataclass(frozen=True)
class Nvme(Setup):
    stage: int = 3
    precision: str = "fp32"
    bucket: int = 8000
    state: str = "nvme"  # where the optimizer's is
    params: str = "nvme"
    pipelined: bool = False
    max_in_cpu: int = 0
    buffers: int = 3

    def swapping(self, folder):
        """The blocks of "zero_optimization"."""
        path = {"nvme_path": str(folder)}
        pipeline = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 12} if self.pipelined else {}
        buffers = {"buffer_count": self.buffers, "buffer_size": 8000, "max_in_cpu": self.max_in_cpu}
        return {
            "offload_optimizer": {"device": self.state, **path, **pipeline},
            "offload_param": {"device": self.params, **path, **buffers},
            "sub_group_size": 1800,
            "stage3_prefetch_bucket_size": 4000,
        }

    def engine(self, folder, make_model=Wide, make_optimizer=sgd, zero=None, **extra):
        """Each gets a folder of its own, because DeepSpeed empties it."""
        folder = folder / f"swap{next(_numbers)}"
        zero, aio = self.swapping(folder) | (zero or {}), {"block_size": SMALLEST_SWAP}
        engine = super().engine(make_model, make_optimizer, zero=zero, aio=aio, **extra)
        engine.swap_folder = folder
        return engine

    def twin(self, make_model=Wide, make_optimizer=sgd):
        return super().twin(make_model, make_optimizer)

    def assert_swapped(self, engine):
        """Our path ran, what the config sends to disk is there and not in memory, and every buffer is free."""
        assert_ours_ran(engine)
        files = [path.relative_to(engine.swap_folder) for path in engine.swap_folder.glob(f"*/*/rank{rank()}/*.swp")]
        assert not [path for path in files if "gradient" in path.name]
        optimizer = engine.optimizer
        masters = [master for master in optimizer.fp32_partitioned_groups_flat if not master.numel()]
        assert bool(masters) == (self.state == "nvme")
        if masters:
            assert len(masters) > 2 and {f"{each.ds_id}.tensor.swp" for each in masters} <= {p.name for p in files}
            states = (value for master in masters for value in optimizer.state[master].values())
            assert all(value.numel() <= 1 for value in states if torch.is_tensor(value))
            assert not optimizer.optimizer_swapper.swap_buffer_manager.used_buffer_index
        on_disk = [param for param in engine.module.parameters() if param.ds_tensor.numel() < param.ds_tensor.ds_numel]
        assert bool(on_disk) == (self.params == "nvme")
        if on_disk:
            assert len(on_disk) > 3 and {f"{p.ds_id}_param.tensor.swp" for p in on_disk} <= {p.name for p in files}
            assert on_disk[0].nvme_swapper.available_swap_in_buffers() == self.buffers
