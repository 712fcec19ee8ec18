"""`BF16_Optimizer`, which DeepSpeed takes for stage 1 with fp32 accumulation: whole gradients, in its own buffers."""

from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from ...optim.masters import Masters, side_by_side
from ...reduction.layout import Placement, ShardLayout
from .base import WrappedStage
from .partitioned import LinkedOptimizer, PartitionedStage


class Bf16Optimizer(LinkedOptimizer, BF16_Optimizer, torch.optim.Optimizer):
    def update_hp_grads(self, clear_lp_grads: bool = False) -> None:
        """The window accumulates."""

    def clear_lp_grads(self, set_to_none: bool = False) -> None:
        """The window clears."""


class Bf16Stage(PartitionedStage):
    optimizer_class = Bf16Optimizer
    update_scale = WrappedStage.update_scale

    def loss_scale(self) -> float:
        return 1.0

    def allocate(self) -> None:
        """A late parameter gets its store when it needs one."""

    def first_layouts(self) -> list[ShardLayout]:
        optimizer, comm_dtype = self.optimizer, self.adapter.engine.communication_data_type
        for params, buffers in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            for param, buffer in zip(params, buffers, strict=True):
                layout = self._add_layout(param, comm_dtype, buffer.dtype, replicated=True)
                self.stores[layout], param._hp_grad = buffer.view(param.shape), buffer
        return self.layouts

    def find_masters(self) -> Masters:
        flats, optimizer = self.optimizer.fp32_groups_flat_partition, self.optimizer
        return Masters(flats, side_by_side(self.layouts, optimizer.bf16_groups, flats), optimizer.bf16_groups_flat)

    def _late_place(self, placement: Placement | None) -> dict[str, Any]:
        return {"replicated": True}
