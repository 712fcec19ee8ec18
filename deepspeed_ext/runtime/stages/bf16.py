"""`BF16_Optimizer`, which DeepSpeed takes for stage 1 with fp32 accumulation: whole gradients, in its own buffers."""

import math
from typing import Any

from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from ...reduction.layout import ShardLayout
from .base import Stage, WithoutIdleGroups


class Bf16Optimizer(WithoutIdleGroups, BF16_Optimizer):
    def update_hp_grads(self, clear_lp_grads: bool = False) -> None:
        """The window accumulates."""

    def clear_lp_grads(self, set_to_none: bool = False) -> None:
        """The window clears."""

    def destroy(self) -> None:
        with self._without_idle_groups():
            super().destroy()

    def _update(self, closure: Any) -> Any:
        if self._updater.norm().is_finite:
            return super()._update(closure)
        self.overflow, self._global_grad_norm = True, math.inf
        return self.clear_hp_grads()


class Bf16Stage(Stage):
    optimizer_class = Bf16Optimizer

    def make_layouts(self) -> list[ShardLayout]:
        optimizer, comm_dtype = self.optimizer, self.adapter.engine.communication_data_type
        for params, buffers in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            for param, buffer in zip(params, buffers, strict=True):
                layout = self._add_layout(param, comm_dtype, buffer.dtype, replicated=True)
                self.stores[layout], param._hp_grad = buffer.view(param.shape), buffer
        return self.layouts

    def publish(self) -> None:
        self.optimizer.fp32_groups_has_gradients[:] = [[True] * len(group) for group in self.optimizer.bf16_groups]
