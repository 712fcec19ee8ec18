"""`BF16_Optimizer`, which DeepSpeed takes for stage 1 with fp32 accumulation: whole gradients, in its own buffers."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer

from ...comm.group import CommGroup
from ...compat.releases import SMALLEST_NORM
from ...optim.masters import Masters, side_by_side
from ...patching import with_globals
from ...reduction.layout import ShardLayout
from .base import ExtendedOptimizer, WrappedStage


class Bf16Optimizer(ExtendedOptimizer, BF16_Optimizer):
    _global_grad_norm: Any

    def update_hp_grads(self, clear_lp_grads: bool = False) -> None:
        """The window accumulates."""

    def clear_lp_grads(self, set_to_none: bool = False) -> None:
        """The window clears."""

    def destroy(self) -> None:
        with self._stock_view():
            super().destroy()

    def _update(self, closure: Any) -> Any:
        result = self._links.updater.norm()
        self.overflow = not result.is_finite
        if self.overflow:
            self._global_grad_norm = math.inf
            return self.clear_hp_grads()
        if self._links.updater.is_model_parallel:
            return super()._update(closure)
        # On the host, where a look at it waits for no device.
        norm = torch.tensor(max(result.norm, SMALLEST_NORM), dtype=torch.float32, device="cpu")
        with torch.no_grad():
            with_globals(inspect.unwrap(BF16_Optimizer.step), get_global_norm_of_tensors=lambda **_: norm)(
                self, closure
            )
        self._global_grad_norm = torch.full((), result.norm, device=self._links.window.comm.device)
        return None


class Bf16Stage(WrappedStage):
    optimizer_class = Bf16Optimizer

    def make_layouts(self) -> list[ShardLayout]:
        optimizer, comm_dtype = self.optimizer, self.adapter.engine.communication_data_type
        for params, buffers in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            for param, buffer in zip(params, buffers, strict=True):
                layout = self._add_layout(param, comm_dtype, buffer.dtype, replicated=True)
                self.stores[layout], param._hp_grad = buffer.view(param.shape), buffer
        return self.layouts

    def find_masters(self) -> Masters:
        flats = self.optimizer.fp32_groups_flat_partition
        return Masters(flats, side_by_side(self.layouts, self.optimizer.bf16_groups, flats))

    @torch.no_grad()
    def return_to_flat_buffer(self, params: Iterable[torch.Tensor]) -> None:
        moved, flats = set(params), self.optimizer.bf16_groups_flat
        for part in side_by_side(self.layouts, self.optimizer.bf16_groups, flats, CommGroup.of(None)) if moved else ():
            if (param := part.layout.param) in moved:
                param.data = part.of(flats[part.flat]).view(param.shape).copy_(param.clone())  # which may overlap it

    def publish(self) -> None:
        self.optimizer.fp32_groups_has_gradients[:] = [[True] * len(group) for group in self.optimizer.bf16_groups]
