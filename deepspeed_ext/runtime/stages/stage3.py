"""Stage 3: each parameter is cut into a chunk per rank."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ...comm.context import CommContext
from ...comm.group import CommGroup
from ...errors import ArgumentError
from ...optim.masters import Masters, Part
from ...patching import Patches
from ...reduction.layout import ShardLayout
from ...training.adapter import EngineAdapter
from ...zero3 import disk
from .partitioned import PartitionedOptimizer, PartitionedStage
from .swapping import Swapping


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

    # The step

    def _update(self, closure: Any) -> Any:
        with self._stage.swapping.lending_gradients():
            return super()._update(closure)

    def _release_sub_group(self, sub_group_id: int, timer_names: Any) -> None:
        super()._release_sub_group(sub_group_id, timer_names)
        self._stage.swapping.release(sub_group_id)  # the pipelined swapper would keep all new state until the next step

    def _partitioned_params_swap_out(self, sub_group_id: int, *args: Any, **kwargs: Any) -> None:
        for param in filter(disk.is_on_disk, self.fp16_groups[sub_group_id]):
            disk.release(param)  # or DeepSpeed would update only the buffer
        super()._partitioned_params_swap_out(sub_group_id, *args, **kwargs)

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        return None if self.offload_optimizer else list(map(self.flat_grad_of, range(len(self.fp16_groups))))

    def _grad_scale_for_cpu_adam(self, sub_group_id: int, total_norm: Any) -> Any:
        return None if self.layout else super()._grad_scale_for_cpu_adam(sub_group_id, total_norm)

    def _get_norm_groups(self) -> list[torch.Tensor]:
        norm = self._measured_norm()
        return super()._get_norm_groups() if norm is None else [norm]

    def _partition_all_parameters(self) -> None:
        if self._links.updater.is_updating:
            self.parameter_offload.fetcher.release_all()  # the persistent ones are updated in place
        else:
            super()._partition_all_parameters()

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        master = self.fp32_partitioned_groups_flat[sub_group_id]
        if not self.layout:
            master.grad = self.flat_grad_of(sub_group_id).to(master.dtype)
        self.averaged_gradients[sub_group_id] = None

    def flat_grad_of(self, sub_group_id: int) -> torch.Tensor:
        """The partitions of a sub-group already lie side by side."""
        first = self._stage.partitions()[self.fp16_groups[sub_group_id][0].ds_id]
        return first.as_strided((self.fp16_partitioned_groups_flat_numel[sub_group_id],), (1,))

    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: Any) -> None:
        if self._needs_no_scaling():
            return
        if self.layout:
            self.layout.update.grad_factor = torch.as_tensor(1.0 / self._combined_grad_scale(total_norm))
            return
        super().unscale_and_clip_grads(sub_group_id, total_norm)
        grad, first = self.fp32_partitioned_groups_flat[sub_group_id].grad, self.fp16_groups[sub_group_id][0]
        if not self.offload_optimizer and grad.dtype == self._grad_accumulation_dtype(first):
            self._clipped_in_place.append((grad, self._combined_grad_scale(total_norm)))

    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None:
        if not self._links.updater.is_updating:  # in a step they are views of the flat tensor already
            super()._unflatten_partitioned_parameters(sub_group_id)

    def _post_step(self, timer_names: Any) -> None:
        self.parameter_offload.fetcher.gatherer.refresh(self._trained_persistent)
        super()._post_step(timer_names)

    # The `safe_*` functions

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        self._links.window.reducer.reduced.hand_out()
        if self._stage.swapping.has(group := self._stage.masters.parts[param].flat):
            return self._stage.partitions()[param.ds_id], group
        while self._clipped_in_place:  # after the step, `safe_get_full_grad` gives the gradient as it was before
            grad, scale = self._clipped_in_place.pop()
            grad.mul_(scale)
        return super()._get_fp32_grad_state_partition(param, release_swap_buffers)

    def _writeback_swap_state(self, *args: Any, **kwargs: Any) -> None:
        """Does nothing: it follows a write to a gradient, for which nothing was swapped in."""

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        if param.requires_grad and param.ds_numel == 0:
            return torch.zeros(param.ds_shape, device=param.device)
        return super().get_fp32_grad_for_param(param)

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if param.ds_numel:  # DeepSpeed cuts a full chunk out of `value` on every rank
            super().set_fp32_grad_for_param(torch.nn.functional.pad(value.flatten(), (0, param.padding_size())), param)

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        with disk.in_memory([param]):  # DeepSpeed compares the sizes
            super().set_local_grad_for_param(value, param)

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable[..., Any], param_list: list[Any]) -> None:
        if not (self.swap_optimizer or self.params_in_nvme_and_cpu):
            return super().update_fp32_grad_for_param_vectorized(update_func, param_list)
        for param in (param for param in param_list if param.requires_grad):
            self.set_fp32_grad_for_param(update_func(self.get_fp32_grad_for_param(param), param), param)

    def _get_fp32_opt_state_partition(
        self, param: Any, release_swap_buffers: bool, optim_state_key: str | None = None
    ) -> Any:
        is_swapped = self._stage.swapping.has(group := self._stage.masters.parts[param].flat)
        with self._stage.swapping.in_memory(group, write=False):
            part, _ = super()._get_fp32_opt_state_partition(param, release_swap_buffers, optim_state_key)
            return part.detach().clone() if is_swapped else part, group  # the buffer is about to hold another's

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        if optim_state_key and self.layout and (layout := self.layout.layouts.get(param)):
            return self.layout.whole.full_state(layout, optim_state_key).to(param.device)
        if param.requires_grad and param.ds_numel == 0:
            return torch.zeros(param.ds_shape, device=param.device)
        return super().get_full_hp_param(param, optim_state_key)

    def get_local_fp32_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        if optim_state_key and self.layout and param in self.layout.layouts:
            return _own_chunk(self.get_full_hp_param(param, optim_state_key), param).clone()
        return super().get_local_fp32_param(param, optim_state_key)

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if optim_state_key and self.layout and (layout := self.layout.layouts.get(param)):
            return self.layout.whole.set_full_state(layout, optim_state_key, value)
        if param.requires_grad and value.numel() != param.ds_numel:
            raise ArgumentError(f"The parameter has {param.ds_numel} elements, and the value has {value.numel()}.")
        if param.requires_grad and param.ds_numel:  # DeepSpeed's own fails where the last chunk has padding
            self.set_local_hp_param(_own_chunk(value, param), param, optim_state_key)

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if optim_state_key and self.layout and (layout := self.layout.layouts.get(param)):
            numel = self.layout.whole.full_state(layout, optim_state_key).numel()
            chunks = layout.group.stack(value.flatten().to(param.device))
            self.layout.whole.set_full_state(layout, optim_state_key, chunks.flatten()[:numel])
        elif param.requires_grad:
            with self._stage.swapping.in_memory(self._stage.masters.parts[param].flat), disk.in_memory([param]):
                super().set_local_hp_param(value, param, optim_state_key)


def _own_chunk(whole: Any, param: Any) -> torch.Tensor:
    group = CommGroup.of(param.ds_process_group)
    return group.own_row(torch.nn.functional.pad(whole.detach().flatten(), (0, -whole.numel() % group.size)))


class Stage3(PartitionedStage):
    optimizer_class = Stage3Optimizer

    def __init__(self, adapter: EngineAdapter) -> None:
        super().__init__(adapter)
        self.swapping = Swapping(self.optimizer)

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
        flats = optimizer.fp32_partitioned_groups_flat
        return Masters(flats, parts, self.swapping.in_memory, filter(self.swapping.has, range(len(flats))))

    def allocate(self) -> None:
        """Looked up for each window, because `offload_states` moves the buffers."""
        if self.stores:
            return
        optimizer, partitions = self.optimizer, self.partitions()
        optimizer.forget_clipping()
        for layout in self.layouts:
            param: Any = layout.param
            group, offset, numel = optimizer.grad_position[optimizer.get_param_id(param)]
            if optimizer.offload_optimizer and not self.swapping.has(group):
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
        param: Any = layout.param
        partition = disk.partition_of(param) if self.optimizer.params_in_nvme_and_cpu else param.ds_tensor
        numel = layout.stop - layout.start
        return partition if numel == layout.chunk else partition[:numel]  # the padding may hold anything

    def partitions(self) -> dict[int, torch.Tensor]:
        return self.optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition

    def measure_weights(self, layouts: Sequence[ShardLayout | None], comm: CommContext) -> torch.Tensor:
        measure = super().measure_weights
        if self.optimizer.params_in_nvme_and_cpu:  # together they may not fit in memory
            return torch.cat([measure([each], comm) for each in layouts])
        return measure(layouts, comm)
