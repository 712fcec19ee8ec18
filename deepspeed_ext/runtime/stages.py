"""The stage adapters: each says which rank owns which elements of a gradient, and where they are stored."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..errors import UnsupportedError
from ..gradients.storage import Storage, full_shape
from ..reduction.channel import Channel
from ..reduction.slot import Placement, Slot
from .compat import check_attributes
from .zero3.params import made_whole


def stage_of(engine: Any) -> "Stage":
    if engine.basic_optimizer is None:
        return Stage(engine)
    kinds = {DeepSpeedZeroOptimizer_Stage3: Stage3, DeepSpeedZeroOptimizer: Stage1And2, BF16_Optimizer: WholeBuffers}
    return kinds.get(type(engine.optimizer), Stage0)(engine)


class Stage(Storage):
    """By itself, an engine with no optimizer: it trains nothing."""

    def __init__(self, engine: Any) -> None:
        self.engine, self.optimizer = engine, engine.optimizer
        self.slots: list[Slot] = []

    def make_slots(self) -> list[Slot]:
        """Those that have not been made yet."""
        return []

    def has_changed(self) -> bool:
        """Whether `make_slots` has something to catch up with."""
        return False

    def before_update(self) -> None:
        """The gradients are final."""

    def moving_buffers(self) -> contextlib.AbstractContextManager[None]:
        """Around a move of the gradients to another device. Our views would stay behind, and keep the memory there."""
        return contextlib.nullcontext()

    def is_offloaded(self) -> bool:
        """The stores are out of reach until `reload_states`."""
        return False

    def whole_params(self, params: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        return made_whole(params)

    def channel_of(self, param: Any) -> Channel:
        if hasattr(param, "ds_process_group"):
            return Channel.of(param.ds_process_group)
        if is_moe_param(param):
            return Channel.of(self.engine.expert_data_parallel_group[param.group_name])
        return Channel.of(self.engine.seq_data_parallel_group or torch.distributed.group.WORLD)

    def divisor_of(self, param: Any) -> float:
        """An expert is summed over its few replicas, but each of those has seen the tokens of several ranks."""
        if not self.engine.gradient_average:
            return 1.0
        ranks = self.engine.seq_dp_world_size if is_moe_param(param) else self.channel_of(param).size
        return float(ranks / self.engine.sequence_parallel_size)

    def _add_slot(self, param: Any, comm_dtype: torch.dtype, accum_dtype: torch.dtype, **layout: Any) -> Slot:
        name = self.engine.param_names.get(param, f"<parameter {len(self.slots)} of the optimizer>")
        channel, divisor = self.channel_of(param), self.divisor_of(param)
        self.slots.append(Slot(name, param, full_shape(param), channel, divisor, comm_dtype, accum_dtype, **layout))
        return self.slots[-1]


class Stage0(Stage):
    """Every rank has whole gradients, in `.grad`. Parameters can be unfrozen, cast or added between updates."""

    shows_local = shows_store = True

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._known: list[tuple[int, torch.dtype]] = []
        self._outsiders: list[torch.Tensor] = []  # in the optimizer only: as in DeepSpeed and DDP, each rank's own

    def _optimized(self) -> list[torch.Tensor]:
        groups = getattr(self.optimizer, "fp16_groups", None) or [g["params"] for g in self.optimizer.param_groups]
        return [param for group in groups for param in group]

    def has_changed(self) -> bool:
        return self._known != [(id(param), param.dtype) for param in self._optimized()]

    def make_slots(self) -> list[Slot]:
        names = {param: name for name, param in self.engine.module.named_parameters()}
        for param, name in names.items():
            if param.is_complex() and param.requires_grad:
                raise UnsupportedError(f"{name} is complex. Keep it real, and use torch.view_as_complex in forward.")
        self.engine.param_names.update(names)
        self._known = [(id(param), param.dtype) for param in self._optimized()]
        self._outsiders = [param for param in self._optimized() if param not in names]
        for slot in self.slots:
            slot.accum_dtype = slot.param.dtype
        has_slot = {slot.param for slot in self.slots}
        return [
            self._add_slot(param, self.engine.communication_data_type, param.dtype, replicated=True)
            for param in names
            if param.is_floating_point() and param.numel() and param not in has_slot
        ]

    def before_update(self) -> None:
        if isinstance(self.engine.basic_optimizer, torch.optim.SparseAdam):
            for slot in self.slots:
                if slot.param.grad is not None:
                    slot.param.grad = slot.param.grad.to_sparse(1)

    def release(self) -> None:
        for slot in self.slots:
            slot.store = None
        for param in self._outsiders:
            param.grad = None

    def loss_scale(self) -> float:
        if self.engine.torch_autocast_z0_gradscaler is not None:
            return float(self.engine.torch_autocast_z0_gradscaler.get_scale())
        return float(self.optimizer.loss_scale_config.cur_scale) if self.engine.fp16_enabled() else 1.0


class WholeBuffers(Stage):
    """`BF16_Optimizer`: every rank has whole gradients, in buffers of the optimizer's."""

    def make_slots(self) -> list[Slot]:
        optimizer = self.optimizer
        check_attributes(optimizer, "bf16_groups fp32_groups_gradients fp32_groups_has_gradients grad_acc_dtype")
        for params, buffers in zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True):
            for param, buffer in zip(params, buffers, strict=True):
                slot = self._add_slot(param, self.engine.communication_data_type, buffer.dtype, replicated=True)
                slot.store, param._hp_grad = buffer.view(param.shape), buffer
        return self.slots

    def publish(self) -> None:
        self.optimizer.fp32_groups_has_gradients[:] = [[True] * len(group) for group in self.optimizer.bf16_groups]


class _Partitioned(Stage):
    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)


class Stage1And2(_Partitioned):
    """Each optimizer group is one flat tensor, cut into a partition per rank."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        check_attributes(
            self.optimizer, "round_robin_bit16_groups round_robin_bit16_offsets partition_size cpu_offload"
        )
        self.shows_local = not self.optimizer.partition_gradients
        self._fragments: list[Any] = []  # per group, the list of views that DeepSpeed's step and safe_* read
        self._is_allocated = False

    def make_slots(self) -> list[Slot]:
        optimizer = self.optimizer
        for group, params in enumerate(optimizer.round_robin_bit16_groups):
            for param, offset in zip(params, optimizer.round_robin_bit16_offsets[group], strict=True):
                placement = Placement(group, offset, int(optimizer.partition_size[group]))
                comm_dtype = optimizer.get_param_comm_dtype(param)
                self._add_slot(param, comm_dtype, optimizer.gradient_accumulation_dtype, placement=placement)
        return self.slots

    def allocate(self) -> None:
        if self._is_allocated:
            return
        optimizer, self._is_allocated = self.optimizer, True
        if not optimizer.cpu_offload:
            groups = range(len(optimizer.bit16_groups))
            self._fragments = [optimizer._build_compact_grad_partition_buffer(group) for group in groups]
        self._point_at_buffers()

    @contextlib.contextmanager
    def moving_buffers(self) -> Iterator[None]:
        for slot in self.slots:
            slot.store = None
        try:
            yield
        finally:
            if self._is_allocated:
                self._point_at_buffers()

    def _point_at_buffers(self) -> None:
        if self.optimizer.cpu_offload:
            flats = [partition.grad for partition in self.optimizer.single_partition_of_fp32_groups]
        else:
            flats = [fragments.flat_partition for fragments in self._fragments]
        for slot in self.slots:
            assert slot.placement is not None
            group, offset, size = slot.placement
            start = max(offset + slot.start - slot.channel.rank * size, 0)
            slot.store = flats[group][start : start + slot.stop - slot.start]

    def publish(self) -> None:
        self.optimizer.averaged_gradients.update(enumerate(self._fragments))

    def before_update(self) -> None:
        if self.engine.device.type != "cpu":
            self._free()  # so that the step can free each group's as it goes

    def release(self) -> None:
        self.optimizer.averaged_gradients.update(dict.fromkeys(self.optimizer.averaged_gradients))
        if self.engine.device.type != "cpu":  # fresh CPU memory costs a page fault per page
            self._free()

    def _free(self) -> None:
        self._fragments, self._is_allocated = [], False
        for slot in self.slots:
            slot.store = None


class Stage3(_Partitioned):
    """Each parameter is cut into a chunk per rank."""

    _PARTITIONS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        check_attributes(self.optimizer, f"{self._PARTITIONS} grad_position _deferred_grad_scale offload_optimizer")
        self._is_allocated = False

    def make_slots(self) -> list[Slot]:
        optimizer = self.optimizer
        return [
            self._add_slot(param, optimizer.get_param_comm_dtype(param), optimizer._grad_accumulation_dtype(param))
            for params in optimizer.fp16_groups
            for param in params
        ]

    def allocate(self) -> None:
        """Looked up for each window, because `offload_states` moves the buffers."""
        if self._is_allocated:
            return
        optimizer, self._is_allocated = self.optimizer, True
        optimizer.forget_clipping()
        partitions = getattr(optimizer, self._PARTITIONS)
        for slot in self.slots:
            param: Any = slot.param
            if optimizer.offload_optimizer:
                group, offset, numel = optimizer.grad_position[optimizer.get_param_id(param)]
                slot.store = optimizer.fp32_partitioned_groups_flat[group].grad[offset : offset + numel]
            else:
                slot.store = partitions[param.ds_id]

    @contextlib.contextmanager
    def moving_buffers(self) -> Iterator[None]:
        self.release()
        try:
            yield
        finally:
            if not self.is_offloaded() and any(slot.filled for slot in self.slots):
                self.allocate()
                self.publish()

    def is_offloaded(self) -> bool:
        return OffloadStateTypeEnum.lp_grads in self.optimizer.offloaded_states

    def publish(self) -> None:
        if not self.optimizer.offload_optimizer:
            partitions = getattr(self.optimizer, self._PARTITIONS)
            for group, params in enumerate(self.optimizer.fp16_groups):
                self.optimizer.averaged_gradients[group] = [partitions[param.ds_id] for param in params]

    def release(self) -> None:
        self._is_allocated = False
        for slot in self.slots:
            slot.store = None

    def own_weights(self, slot: Slot) -> torch.Tensor:
        partition, numel = slot.param.ds_tensor, slot.stop - slot.start  # type: ignore[attr-defined]
        return partition if numel == slot.chunk else partition[:numel]  # DeepSpeed 0.20.2 does not zero the padding
