"""Stages 1 and 2: each optimizer group is one flat tensor, cut into a partition per rank."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ...comm.group import CommGroup
from ...gradients.storage import InGrad
from ...optim.masters import Masters, Part
from ...patching import Patches, replaced, with_globals
from ...reduction.layout import Placement, ShardLayout
from ...training.adapter import EngineAdapter
from .partitioned import PartitionedOptimizer, PartitionedStage


def _gather_updated_weights(groups_flat: list[torch.Tensor], dp_process_group: list[Any], **unused: Any) -> None:
    groups = map(CommGroup.of, dp_process_group)
    for wait in [group.all_gather(flat, None) for flat, group in zip(groups_flat, groups, strict=True)]:
        wait()


class _OffloadedFragments(list[torch.Tensor]):
    """Where `safe_get_full_grad` and `safe_set_full_grad` find a gradient, which may still be on its way there."""

    def __init__(self, fragments: list[torch.Tensor], before_use: Callable[[], None]) -> None:
        super().__init__(fragments)
        self._before_use = before_use

    def __getitem__(self, index: Any) -> Any:
        self._before_use()
        return super().__getitem__(index)


class Stage1And2Optimizer(PartitionedOptimizer, DeepSpeedZeroOptimizer):
    _update = with_globals(DeepSpeedZeroOptimizer.step, all_gather_dp_groups=_gather_updated_weights)

    def _link_all_hp_params(self) -> None:
        """Links in the buffer's order. Under round robin, DeepSpeed links to other parameters' elements."""
        with replaced(self, bit16_groups=self.round_robin_bit16_groups):
            super()._link_all_hp_params()

    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        patches.set(self, "check_grad_overflow", True)  # the answer is known anyway
        patches.set(self, "use_grad_accum_attribute", False)
        if self.round_robin_gradients:
            with self._stock_view():
                self._link_all_hp_params()
                patches.set(self, "_param_slice_mappings", self._create_param_mapping())  # for ds_to_universal

    def destroy(self) -> None:
        with self._stock_view():
            super().destroy()

    def guard_offloaded_gradients(self) -> None:
        for group, fragments in self.offload_gradient_dict.items():  # loading a checkpoint makes them anew
            if not isinstance(fragments, _OffloadedFragments):
                self.offload_gradient_dict[group] = _OffloadedFragments(
                    fragments, self._links.window.reducer.reduced.hand_out
                )

    def scaled_global_norm(self, norm_type: int = 2) -> torch.Tensor:
        norm = self._measured_norm()
        return super().scaled_global_norm(norm_type) if norm is None else norm

    def unscale_and_clip_grads(self, grad_groups_flat: list[torch.Tensor], total_norm: Any) -> None:
        if self._needs_no_scaling():
            return
        if self.layout:  # the factor is read off a gradient of 1
            self.layout.update.grad_factor = factor = torch.ones((), device=self.layout.whole.device)
            grad_groups_flat = [factor]
        super().unscale_and_clip_grads(grad_groups_flat, total_norm)

    def _unclipped_grads(self) -> list[torch.Tensor] | None:
        groups = range(len(self.bit16_groups))
        return None if self.cpu_offload else [self.averaged_gradients[group].flat_partition for group in groups]

    def _get_preflattened_grad_partition(self, group_idx: int) -> torch.Tensor:
        if not self.layout:
            return super()._get_preflattened_grad_partition(group_idx)
        weights = self.single_partition_of_fp32_groups[group_idx]
        return weights.new_zeros(()).expand(weights.shape)  # DeepSpeed would copy the real one to fp32


class Stage1And2(PartitionedStage):
    optimizer_class = Stage1And2Optimizer

    def __init__(self, adapter: EngineAdapter) -> None:
        super().__init__(adapter)
        self.in_grad = InGrad.NOTHING if self.optimizer.partition_gradients else InGrad.LOCAL
        self._fragments: list[Any] = []  # per group, the list of views that DeepSpeed's step and safe_* read

    def make_layouts(self) -> list[ShardLayout]:
        optimizer = self.optimizer
        for group, params in enumerate(optimizer.round_robin_bit16_groups):
            for param, offset in zip(params, optimizer.round_robin_bit16_offsets[group], strict=True):
                placement = Placement(group, offset, int(optimizer.partition_size[group]))
                comm_dtype = optimizer.get_param_comm_dtype(param)
                self._add_layout(param, comm_dtype, optimizer.gradient_accumulation_dtype, placement=placement)
        return self.layouts

    def find_masters(self) -> Masters:
        return Masters(self.optimizer.single_partition_of_fp32_groups, map(Part.placed, self.layouts))

    def allocate(self) -> None:
        if self.stores:
            return
        optimizer = self.optimizer
        if optimizer.cpu_offload:
            flats = [partition.grad for partition in optimizer.single_partition_of_fp32_groups]
        else:
            groups = range(len(optimizer.bit16_groups))
            self._fragments = self._fragments or list(map(optimizer._build_compact_grad_partition_buffer, groups))
            flats = [fragments.flat_partition for fragments in self._fragments]
        self.stores.update(self.masters.shards(flats))

    def publish(self) -> None:
        self.optimizer.averaged_gradients.update(enumerate(self._fragments))
        self.optimizer.guard_offloaded_gradients()

    def before_update(self) -> None:
        self._free()  # so that the step can free each group's as it goes

    def release(self) -> None:
        self.optimizer.averaged_gradients.update(dict.fromkeys(self.optimizer.averaged_gradients))
        self._free()

    def _free(self) -> None:
        if self.adapter.engine.device.type != "cpu":  # fresh CPU memory costs a page fault per page
            self._fragments = []
            self.stores.clear()
