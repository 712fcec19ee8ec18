"""Stage 3 with optimizer state or weights on NVMe.

Note [Gradients under NVMe offload]
DeepSpeed accumulates this rank's partition of the gradients in host memory, writes a copy in fp32 to disk at the end of
backward, and reads that back in the step. Our stores are the first of these, and the step fills its swap buffer from
them. So the gradients take no more memory than in DeepSpeed, and never go to disk.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ...comm.context import CommContext
from ...compat.releases import can_release_without_writing
from ...patching import replaced
from ...reduction.layout import ShardLayout
from ...zero3 import disk
from .stage3 import Stage3, Stage3Optimizer


class NvmeOptimizer(Stage3Optimizer):
    @contextlib.contextmanager
    def state_in_memory(self, sub_group_id: int, write: bool = True) -> Iterator[None]:
        """Outside a step nothing may stay in flight, because the next call may be for any sub-group."""
        if not self._swappable_optimizer_subgroup(sub_group_id):
            yield
            return
        swapper, master = self.optimizer_swapper, self.fp32_partitioned_groups_flat[sub_group_id]
        with torch.inference_mode(False):
            swapper.swap_in_optimizer_state(parameter=master, async_parameter=None)
        try:
            with replaced(self, _swappable_optimizer_subgroup=lambda _: False):
                yield
        finally:
            if write or not can_release_without_writing(swapper):
                swapper.swap_out_optimizer_state(parameter=master, async_swap=False)
            else:
                swapper.release_swap_buffers(parameter=master)
            self._swap_info(sub_group_id).release_memory()

    def _swap_info(self, sub_group_id: int) -> Any:
        return self.optimizer_swapper.swap_params_info[self.fp32_partitioned_groups_flat[sub_group_id].ds_id]

    # The step

    def _update(self, closure: Any) -> Any:
        """See Note [Gradients under NVMe offload]."""
        with contextlib.ExitStack() as undo:
            for group in filter(self._swappable_optimizer_subgroup, range(len(self.fp16_groups))):
                self._swap_info(group).unswapped_gradients = {0: self._flat_grad_of(group)}
                undo.callback(self._swap_info(group).release_unswapped_gradients)
            return super()._update(closure)

    def _release_sub_group(self, sub_group_id: int, timer_names: Any) -> None:
        super()._release_sub_group(sub_group_id, timer_names)
        if self._swappable_optimizer_subgroup(sub_group_id):
            # The pipelined swapper would keep all new state in memory until the next step.
            self._swap_info(sub_group_id).release_memory()

    def _partitioned_params_swap_out(self, sub_group_id: int, *args: Any, **kwargs: Any) -> None:
        for param in filter(disk.is_on_disk, self.fp16_groups[sub_group_id]):
            disk.release(param)  # or DeepSpeed would update only the buffer
        super()._partitioned_params_swap_out(sub_group_id, *args, **kwargs)

    # The `safe_*` functions

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        if not self._swappable_optimizer_subgroup(group := self._sub_group_of(param)):
            return super()._get_fp32_grad_state_partition(param, release_swap_buffers)
        self._window.reducer.reduced.hand_out()
        return self._stage.partitions()[param.ds_id], group

    def _writeback_swap_state(self, *args: Any, **kwargs: Any) -> None:
        """It follows a write to a gradient, for which nothing was swapped in."""

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        with disk.in_memory([param]):  # DeepSpeed compares the sizes
            super().set_local_grad_for_param(value, param)

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable[..., Any], param_list: list[Any]) -> None:
        for param in param_list:
            if param.requires_grad:
                self.set_fp32_grad_for_param(update_func(self.get_fp32_grad_for_param(param), param), param)

    def _get_fp32_opt_state_partition(
        self, param: Any, release_swap_buffers: bool, optim_state_key: str | None = None
    ) -> Any:
        is_swapped = self._swappable_optimizer_subgroup(group := self._sub_group_of(param))
        with self.state_in_memory(group, write=False):
            part, _ = super()._get_fp32_opt_state_partition(param, release_swap_buffers, optim_state_key)
            return part.detach().clone() if is_swapped else part, group  # the buffer is about to hold another's

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if param.requires_grad:
            with self.state_in_memory(self._sub_group_of(param)), disk.in_memory([param]):
                super().set_local_hp_param(value, param, optim_state_key)

    def _sub_group_of(self, param: Any) -> int:
        return int(self.grad_position[self.get_param_id(param)][0])


class NvmeStage(Stage3):
    optimizer_class = NvmeOptimizer

    def measure_weights(self, layouts: Sequence[ShardLayout | None], comm: CommContext) -> torch.Tensor:
        """One at a time, because together they may not fit in memory."""
        measure = super().measure_weights
        return torch.cat([measure([each], comm) for each in layouts])

    def _has_store_in_master(self, sub_group_id: int) -> bool:
        is_swapped = self.optimizer._swappable_optimizer_subgroup(sub_group_id)
        return super()._has_store_in_master(sub_group_id) and not is_swapped
