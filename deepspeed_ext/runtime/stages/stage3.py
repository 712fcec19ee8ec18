"""Stage 3: each parameter is cut into a chunk per rank."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3

from ...comm.context import CommContext
from ...errors import UnsupportedError
from ...optim.masters import Masters, Part
from ...patching import Patches
from ...reduction.layout import ShardLayout
from ...zero3 import disk
from ...zero3.params import has_partition
from .partitioned import PartitionedOptimizer, PartitionedStage
from .swapping import SwappedMasters


class Stage3Optimizer(PartitionedOptimizer, DeepSpeedZeroOptimizer_Stage3, torch.optim.Optimizer):
    """The `safe_*` functions call these methods. As in DeepSpeed, they pass over a frozen parameter."""

    def destroy(self) -> None:
        with self._stock_view():
            super().destroy()

    def get_full_hp_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._stage.safe.get(param, optim_state_key) if self._trains(param) else self._if_empty(param)

    def get_local_fp32_param(self, param: Any, optim_state_key: str | None = None) -> torch.Tensor | None:
        return self._stage.safe.get_local(param, optim_state_key) if self._trains(param) else None

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        return self._stage.safe.get_grad(param) if self._trains(param) else self._if_empty(param)

    def get_local_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        return self._stage.safe.store(param).to(self._stage.adapter.device).float() if self._trains(param) else None

    def set_full_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if self._trains(param):
            self._stage.safe.set(param, value, optim_state_key)

    def set_local_hp_param(self, value: torch.Tensor, param: Any, optim_state_key: str | None = None) -> None:
        if self._trains(param):
            self._stage.safe.set_local(param, value, optim_state_key)

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if self._trains(param):
            self._stage.safe.set_grad(param, value)

    def set_local_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if self._trains(param):
            self._stage.safe.set_local_grad(param, value)

    def update_fp32_grad_for_param_vectorized(self, update_func: Callable[..., Any], param_list: list[Any]) -> None:
        for param in filter(self._trains, param_list):
            self.set_fp32_grad_for_param(update_func(self.get_fp32_grad_for_param(param), param), param)

    def get_fp32_grad_partitions(self) -> dict[int, dict[int, torch.Tensor]]:
        stores = ([self._stage.safe.store(param).float() for param in params] for params in self.fp16_groups)
        return dict(enumerate(dict(enumerate(each)) for each in stores))

    def _trains(self, param: Any) -> bool:
        return bool(param.requires_grad) and param in self._stage.masters.parts

    def _if_empty(self, param: Any) -> torch.Tensor | None:
        is_empty = param.requires_grad and not param.ds_numel
        return torch.zeros(param.ds_shape, device=self._stage.adapter.device) if is_empty else None


class Stage3(PartitionedStage):
    optimizer_class = Stage3Optimizer
    keeps_stores = True

    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        wrapper = self.optimizer
        patches.set(wrapper, "persistent_parameters", [p for p in wrapper.persistent_parameters if p.ds_numel])
        patches.set(wrapper, "backup_optimizer", None)  # we step what an offload "ratio" leaves on the device too
        for master in self.masters.flats:
            master.grad = None
        wrapper._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition.clear()
        getattr(wrapper, "grad_partitions_flat_buffers", {}).clear()
        wrapper.grad_partitions_flat_buffer = None
        if wrapper.swap_optimizer:
            wrapper.optimizer_swapper.optimizer = self.sharded.flat_state
        self._persistent = [param for param in self.masters.parts if param.ds_persist]  # type: ignore[attr-defined]
        self.allocate()

    def first_layouts(self) -> list[ShardLayout]:
        optimizer = self.optimizer
        return [
            self._add_layout(param, optimizer.get_param_comm_dtype(param), optimizer._grad_accumulation_dtype(param))
            for params in optimizer.fp16_groups
            for param in params
        ]

    def find_masters(self) -> Masters:
        optimizer = self.optimizer
        parts = (Part(each, *optimizer.grad_position[optimizer.get_param_id(each.param)][:2]) for each in self.layouts)
        return SwappedMasters(optimizer, parts)

    def add_late(self, params: list[Any]) -> None:
        super().add_late(params)
        self._persistent += [param for param in params if has_partition(param) and param.ds_persist]

    @contextlib.contextmanager
    def changing_weights(self) -> Iterator[None]:
        fetcher = self.optimizer.parameter_offload.fetcher
        with super().changing_weights():
            try:
                yield
            finally:
                fetcher.gatherer.refresh(self._persistent)
                if self.optimizer.zero_hpz_partition_size > 1:
                    for param in self.masters.parts:
                        param.ds_secondary_tensor = None  # type: ignore[attr-defined]

    def check_offloadable(self, states: Collection[Any]) -> None:
        moves_masters = OffloadStateTypeEnum.hp_params in states
        if moves_masters and type(self.sharded.optimizer).__name__ != "FusedAdam":
            raise UnsupportedError("At stage 3, DeepSpeed offloads hp_params only for its FusedAdam. Leave them out.")

    def is_offloaded(self) -> bool:
        return OffloadStateTypeEnum.lp_grads in self.optimizer.offloaded_states

    def publish(self) -> None:
        """Programs look there for the parts of the gradients that this rank has."""
        if not self.optimizer.averaged_gradients:
            for flat in range(self.masters.first_late):
                self.optimizer.averaged_gradients[flat] = [self.stores[p.layout] for p in self.masters.parts_in(flat)]

    def own_weights(self, layout: ShardLayout) -> torch.Tensor:
        param: Any = layout.param
        if not has_partition(param):
            return super().own_weights(layout)
        partition = disk.partition_of(param) if self.optimizer.params_in_nvme_and_cpu else param.ds_tensor
        numel = layout.stop - layout.start
        return partition if numel == layout.chunk else partition[:numel]  # the padding may hold anything

    def measure_weights(self, layouts: Sequence[ShardLayout | None], comm: CommContext) -> torch.Tensor:
        measure = super().measure_weights
        if self.optimizer.params_in_nvme_and_cpu:  # together they may not fit in memory
            return torch.cat([measure([each], comm) for each in layouts])
        return measure(layouts, comm)
