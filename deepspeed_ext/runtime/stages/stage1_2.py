"""Stages 1 and 2: each optimizer group is one flat tensor, cut into a partition per rank."""

from collections.abc import Collection
from typing import Any

import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...gradients.storage import InGrad
from ...optim.masters import Masters, Part
from ...patching import Patches, replaced
from ...reduction.layout import Placement, ShardLayout
from .partitioned import LinkedOptimizer, PartitionedOptimizer, PartitionedStage


class Stage1And2Optimizer(LinkedOptimizer, PartitionedOptimizer, DeepSpeedZeroOptimizer, torch.optim.Optimizer):
    def _link_all_hp_params(self) -> None:
        """Links in the buffer's order. Under round robin, DeepSpeed links to other parameters' elements."""
        with replaced(self, bit16_groups=self.round_robin_bit16_groups):
            super()._link_all_hp_params()

    def _get_offload_gradient_dict(self) -> None:
        """Nothing: the stores are ours."""


class Stage1And2(PartitionedStage):
    optimizer_class = Stage1And2Optimizer

    @property
    def in_grad(self) -> InGrad:  # type: ignore[override]
        return InGrad.NOTHING if self.optimizer.partition_gradients else InGrad.LOCAL

    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        wrapper = self.optimizer
        patches.set(wrapper, "use_grad_accum_attribute", False)
        if wrapper.round_robin_gradients:
            with self.files.shown():
                wrapper._link_all_hp_params()
                patches.set(wrapper, "_param_slice_mappings", wrapper._create_param_mapping())  # for ds_to_universal
        # Fresh CPU memory costs a page fault per page.
        self.keeps_stores = self._master_device().type == "cpu"
        if wrapper.cpu_offload:
            for master in self.masters.flats:
                master.grad = None
            wrapper.offload_gradient_dict.clear()
            wrapper.param_buffer_of_bit16_for_cpu_offload_groups.clear()
            wrapper.temp_grad_buffer_for_cpu_offload = wrapper.temp_grad_buffer_for_gpu_offload = None
            self.allocate()

    def first_layouts(self) -> list[ShardLayout]:
        optimizer = self.optimizer
        for group, params in enumerate(optimizer.round_robin_bit16_groups):
            for param, offset in zip(params, optimizer.round_robin_bit16_offsets[group], strict=True):
                placement = Placement(group, offset, int(optimizer.partition_size[group]))
                comm_dtype = optimizer.get_param_comm_dtype(param)
                self._add_layout(param, comm_dtype, optimizer.gradient_accumulation_dtype, placement=placement)
        return self.layouts

    def find_masters(self) -> Masters:
        flats, buffers = self.optimizer.single_partition_of_fp32_groups, self.optimizer.bit16_groups_flat
        return Masters(flats, map(Part.placed, self.layouts), buffers)

    def check_offloadable(self, states: Collection[Any]) -> None:
        """All are."""

    def publish(self) -> None:
        """Programs look there for the parts of the gradients that this rank has."""
        if not any(self.optimizer.averaged_gradients.values()):
            for flat in range(self.masters.first_late):
                stores = (self.stores[part.layout] for part in self.masters.parts_in(flat) if part.numel)
                self.optimizer.averaged_gradients[flat] = list(stores)

    def release(self) -> None:
        if not self.keeps_stores:
            self.optimizer.averaged_gradients.clear()
            self.stores.clear()
