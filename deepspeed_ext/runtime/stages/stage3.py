"""Stage 3: each parameter is cut into a chunk per rank."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ...comm.group import CommGroup
from ...errors import ArgumentError
from ...optim.masters import Masters, Part
from ...patching import Patches
from ...reduction.layout import ShardLayout
from ...zero3.disk import partition_of
from .partitioned import PartitionedOptimizer, PartitionedStage


class Stage3Optimizer(PartitionedOptimizer, DeepSpeedZeroOptimizer_Stage3):
    persistent_parameters: list[Any]

    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        patches.set(self, "persistent_parameters", [param for param in self.persistent_parameters if param.ds_numel])
        self._trained_persistent = [param for group in self.fp16_groups for param in group if param.ds_persist]
        self._clipped_in_place: list[tuple[torch.Tensor, Any]] = []

    def forget_clipping(self) -> None:
        """The last window's gradients are about to be overwritten."""
        self._clipped_in_place.clear()
        self._deferred_grad_scale.clear()

    def state_in_memory(self, sub_group_id: int, write: bool = True) -> contextlib.AbstractContextManager[None]:
        """A block in which the sub-group's master weights and state can be read and written."""
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def _showing_masters(self) -> Iterator[None]:
        self._set_fp32_optimizer_param_groups()
        try:
            yield
        finally:
            self._clear_fp32_optimizer_param_groups()
        self._move_state_to_backup_optimizer()
        if self.swap_optimizer:
            self.optimizer_swapper.purge_state()

    def _get_norm_groups(self) -> list[torch.Tensor]:
        norm = self._measured_norm()
        return super()._get_norm_groups() if norm is None else [norm]

    def _partition_all_parameters(self) -> None:
        if self._updater.is_updating:
            self.parameter_offload.fetcher.release_all()  # the persistent ones are updated in place
        else:
            super()._partition_all_parameters()

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        master = self.fp32_partitioned_groups_flat[sub_group_id]
        master.grad = self._flat_grad_of(sub_group_id).to(master.dtype)
        self.averaged_gradients[sub_group_id] = None

    def _flat_grad_of(self, sub_group_id: int) -> torch.Tensor:
        """The partitions of a sub-group already lie side by side."""
        first = self._stage.partitions()[self.fp16_groups[sub_group_id][0].ds_id]
        return first.as_strided((self.fp16_partitioned_groups_flat_numel[sub_group_id],), (1,))

    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: Any) -> None:
        if self._needs_no_scaling():
            return
        super().unscale_and_clip_grads(sub_group_id, total_norm)
        grad, first = self.fp32_partitioned_groups_flat[sub_group_id].grad, self.fp16_groups[sub_group_id][0]
        if not self.offload_optimizer and grad.dtype == self._grad_accumulation_dtype(first):
            self._clipped_in_place.append((grad, self._combined_grad_scale(total_norm)))

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        self._window.reducer.reduced.hand_out()
        while self._clipped_in_place:  # after the step, `safe_get_full_grad` gives the gradient as it was before
            grad, scale = self._clipped_in_place.pop()
            grad.mul_(scale)
        return super()._get_fp32_grad_state_partition(param, release_swap_buffers)

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        if param.requires_grad and param.ds_numel == 0:
            return torch.zeros(param.ds_shape, device=param.device)
        return super().get_full_hp_param(param, optim_state_key)

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        if param.requires_grad and param.ds_numel == 0:
            return torch.zeros(param.ds_shape, device=param.device)
        return super().get_fp32_grad_for_param(param)

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if param.ds_numel:  # DeepSpeed cuts a full chunk out of `value` on every rank
            super().set_fp32_grad_for_param(torch.nn.functional.pad(value.flatten(), (0, param.padding_size())), param)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        """DeepSpeed cuts a full chunk out of `value` on every rank, and insists on a `value` with no padding."""
        if not param.requires_grad:
            return
        if value.numel() != param.ds_numel:
            raise ArgumentError(f"The parameter has {param.ds_numel} elements, and the value has {value.numel()}.")
        if param.ds_numel:
            group = CommGroup.of(param.ds_process_group)
            padded = torch.nn.functional.pad(value.detach().flatten(), (0, -param.ds_numel % group.size))
            self.set_local_hp_param(group.own_row(padded), param, optim_state_key)

    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None:
        if not self._updater.is_updating:  # in a step they are views of the flat tensor already
            super()._unflatten_partitioned_parameters(sub_group_id)

    def _post_step(self, timer_names: Any) -> None:
        self.parameter_offload.fetcher.gatherer.refresh(self._trained_persistent)
        super()._post_step(timer_names)


class Stage3(PartitionedStage):
    optimizer_class = Stage3Optimizer

    def make_layouts(self) -> list[ShardLayout]:
        optimizer = self.optimizer
        return [
            self._add_layout(param, optimizer.get_param_comm_dtype(param), optimizer._grad_accumulation_dtype(param))
            for params in optimizer.fp16_groups
            for param in params
        ]

    def find_masters(self) -> Masters:
        optimizer = self.optimizer
        parts = (Part(each, *optimizer.grad_position[optimizer.get_param_id(each.param)][:2]) for each in self.layouts)
        return Masters(optimizer.fp32_partitioned_groups_flat, parts, lambda flat: optimizer.state_in_memory(flat))

    def allocate(self) -> None:
        """Looked up for each window, because `offload_states` moves the buffers."""
        if self.stores:
            return
        optimizer, partitions = self.optimizer, self.partitions()
        optimizer.forget_clipping()
        for layout in self.layouts:
            param: Any = layout.param
            group, offset, numel = optimizer.grad_position[optimizer.get_param_id(param)]
            if self._has_store_in_master(group):
                self.stores[layout] = optimizer.fp32_partitioned_groups_flat[group].grad[offset : offset + numel]
            else:
                self.stores[layout] = partitions[param.ds_id]

    def is_offloaded(self) -> bool:
        return OffloadStateTypeEnum.lp_grads in self.optimizer.offloaded_states

    def publish(self) -> None:
        if not self.optimizer.offload_optimizer:
            partitions = self.partitions()
            for group, params in enumerate(self.optimizer.fp16_groups):
                self.optimizer.averaged_gradients[group] = [partitions[param.ds_id] for param in params]

    def release(self) -> None:
        self.stores.clear()

    def own_weights(self, layout: ShardLayout) -> torch.Tensor:
        partition, numel = partition_of(layout.param), layout.stop - layout.start
        return partition if numel == layout.chunk else partition[:numel]  # the padding may hold anything

    def partitions(self) -> dict[int, torch.Tensor]:
        return self.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition

    def _has_store_in_master(self, sub_group_id: int) -> bool:
        return bool(self.optimizer.offload_optimizer)
