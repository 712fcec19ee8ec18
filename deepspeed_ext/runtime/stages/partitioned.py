"""What stages 1 to 3 share: each rank has a partition of the master weights, and `safe_*` reaches it."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.offload_config import OffloadStateTypeEnum as Offloadable

from ...optim.masters import Part, side_by_side
from ...patching import Patches, replaced
from ...reduction.layout import Placement, ShardLayout
from ...zero3.params import has_partition
from .autocast_scale import AutocastScale
from .base import ExtendedOptimizer, WrappedStage
from .safe_access import SafeAccess

_LARGEST_PINNED_BLOCK = 1 << 30


class PartitionedStage(WrappedStage):
    """Owns the stores. They lie beside the master weights, and keep the gradients' dtype unless sums are made there."""

    keeps_stores = False  # from one window to the next

    def adopt(self, patches: Patches) -> None:
        wrapper, self.safe = self.optimizer, SafeAccess(self)
        self.safe.link(self.masters.parts)
        if self.adapter.engine.fp16_enabled():  # which brings a scale of its own
            patches.set(wrapper, "torch_autocast_gradscaler", None)
        elif wrapper.torch_autocast_gradscaler:
            self.autocast_scale = AutocastScale(wrapper.torch_autocast_gradscaler)
            patches.set(wrapper, "custom_loss_scaler", True)
            patches.set(wrapper, "external_loss_scale", self.autocast_scale.value)

    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale)

    def update_scale(self, has_overflow: bool) -> None:
        super().update_scale(has_overflow)
        if self.autocast_scale is None:
            return self.optimizer._update_scale(has_overflow)
        self.autocast_scale.update(has_overflow)
        self.optimizer.external_loss_scale = self.autocast_scale.value

    def load_scale(self, state_dict: dict[str, Any]) -> None:
        if self.autocast_scale is not None:
            self.autocast_scale.load_state_dict(state_dict)
            self.optimizer.external_loss_scale = self.autocast_scale.value

    def set_norm(self, norm: Any) -> None:
        """In the form that DeepSpeed leaves it in."""
        if not getattr(self.optimizer, "compute_grad_norm", True):
            norm = None
        elif math.isfinite(norm):
            norm = torch.full((), norm, dtype=torch.float32, device=self._master_device())
        super().set_norm(norm)

    def allocate(self) -> None:
        if len(self.stores) == len(self.layouts):
            return
        alike: dict[tuple[torch.device, torch.dtype], list[ShardLayout]] = {}
        for part in self.masters.parts.values():
            if (layout := self.layouts[part.layout.index]) not in self.stores and not layout.replicated:
                device = self.masters.flats[part.flat].device
                alike.setdefault((device, self._store_dtype(layout, device)), []).append(layout)
        for (device, dtype), layouts in alike.items():
            sizes = [each.chunk if each.placement is None else each.stop - each.start for each in layouts]
            make = functools.partial(torch.zeros if self.keeps_stores else torch.empty, dtype=dtype, device=device)
            if device.type != self.adapter.device.type and self.adapter.pins_offloaded_state():
                stores = _in_powers_of_two(sizes, dtype.itemsize, functools.partial(make, pin_memory=True))
            else:
                stores = make(sum(sizes)).split(sizes)
            self.stores.update(zip(layouts, stores, strict=True))

    def add_late(self, params: list[torch.Tensor]) -> None:
        alike: dict[Any, list[torch.Tensor]] = {}
        for param in params:
            alike.setdefault((has_partition(param), param.dtype, self.group_of(param)), []).append(param)
        for (is_partitioned, _, _), own in alike.items():
            (self._add_partitioned if is_partitioned else self._add_in_buffer)(own)
        self.safe.link(params)

    def _add_partitioned(self, params: list[torch.Tensor]) -> None:
        parts, size = [], 0
        for param in params:
            parts.append(Part(self._add_late_layout(param, None), len(self.masters.flats), size))
            size += parts[-1].layout.chunk
        self.masters.add(self._new_masters(size), parts, None)

    @torch.no_grad()
    def _add_in_buffer(self, params: list[torch.Tensor]) -> None:
        """As stages 1 and 2 keep a group."""
        number, ranks, offset, layouts = len(self.masters.flats), self.group_of(params[0]).size, 0, []
        flat = self._new_masters(-(-sum(param.numel() for param in params) // ranks))
        buffer = params[0].data.new_zeros(ranks * flat.numel())
        for param in params:
            layouts.append(self._add_late_layout(param, Placement(number, offset, flat.numel())))
            param.data = buffer[offset : offset + param.numel()].view(param.shape).copy_(param)
            offset += param.numel()
        self.masters.add(flat, side_by_side(layouts, [params], [flat], first=number), buffer)

    def _add_late_layout(self, param: torch.Tensor, placement: Placement | None) -> ShardLayout:
        is_fp32 = param.dtype == torch.float32
        comm_dtype = param.dtype if is_fp32 else self.adapter.engine.communication_data_type
        accum_dtype = param.dtype if is_fp32 else self.adapter.engine.get_data_types()[1]
        return self._add_layout(param, comm_dtype, accum_dtype, **self._late_place(placement))

    def _late_place(self, placement: Placement | None) -> dict[str, Any]:
        return {"placement": placement}

    def _new_masters(self, size: int) -> torch.Tensor:
        return torch.zeros(size, dtype=self.masters.flats[0].dtype, device=self._master_device())

    def _master_device(self) -> torch.device:
        return torch.device("cpu") if self.adapter.engine.zero_use_cpu_optimizer() else self.adapter.device

    def _store_dtype(self, layout: ShardLayout, device: torch.device) -> torch.dtype:
        adapter = self.adapter
        reduces_each_pass = (self.settings.sync or ("backward" if adapter.zero_stage >= 2 else "step")) == "backward"
        sums_on_host = adapter.engine.zero_use_cpu_optimizer() and reduces_each_pass and adapter.accumulates()
        return self.masters.flats[0].dtype if sums_on_host else layout.accum_dtype


def _in_powers_of_two(sizes: Sequence[int], itemsize: int, make: Any) -> list[torch.Tensor]:
    """Tensors of these sizes, packed into blocks that torch's allocator of pinned memory does not round up."""
    blocks: list[torch.Tensor] = []  # what is left of each
    tensors, left = {}, sum(sizes)
    for number in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
        size = sizes[number]
        if (at := next((n for n, rest in enumerate(blocks) if len(rest) >= size), None)) is None:
            usual = min(1 << max(left, 1).bit_length() - 1, _LARGEST_PINNED_BLOCK // itemsize)
            at = len(blocks)
            blocks.append(make(max(usual, 1 << max(size - 1, 0).bit_length())))
        tensors[number], blocks[at], left = blocks[at][:size], blocks[at][size:], left - size
    return [tensors[number] for number in range(len(sizes))]


class LinkedOptimizer(ExtendedOptimizer):
    """Below stage 3, where DeepSpeed's `safe_*` functions call methods that it has put on each parameter."""

    def _link_all_hp_params(self) -> None:
        super()._link_all_hp_params()
        self._stage.safe.link(self._stage.masters.parts)

    def _lazy_init_hp_params_optimizer_state(self) -> None:
        """Nothing: its views would keep a checkpoint's state alive."""

    def load_state_dict(self, *args: Any, **kwargs: Any) -> None:
        with replaced(self, _link_all_hp_params=lambda: None):  # the masters stay where they are
            super().load_state_dict(*args, **kwargs)
        if self._stage.adapter.engine.load_universal_checkpoint():  # which leaves its state in the links
            with self._stock_view():
                self._link_all_hp_params()

    def destroy(self) -> None:
        with self._stock_view():
            super().destroy()


class PartitionedOptimizer(ExtendedOptimizer):
    """Owns the list of the state's tensors that `offload_states` has moved."""

    _moved: Sequence[tuple[torch.Tensor, torch.device]] = ()

    def has_overflow(self, partition_gradients: bool = True) -> bool:
        return not self._stage.links.updater.norm().is_finite

    def offload_states(self, include: Any = None, device: Any = None, pin_memory: bool = True, **how: Any) -> None:
        """DeepSpeed moves the weights and their masters, and we the rest."""
        wanted = set(Offloadable if include is None else include) - self.offloaded_states
        ours = wanted & {Offloadable.lp_grads, Offloadable.optim_states}
        self._stage.check_offloadable(wanted)
        reduced, stores = self._stage.links.window.reducer.reduced, self._stage.stores
        if Offloadable.optim_states in ours:
            self._moved = [*self._moved, *_move_to_host(self._stage.state_tensors(), pin_memory)]
        if Offloadable.lp_grads in ours and not self._stage.adapter.engine.zero_use_cpu_optimizer():
            filled = reduced.filled(self._stage.layouts)
            stores.clear()
            self.averaged_gradients.clear()
            stores.update({layout: store.to("cpu", copy=True) for layout, store in filled.items()})
        with self._stock_view():
            super().offload_states(wanted - ours, *[device] * (device is not None), pin_memory=pin_memory, **how)
        self.offloaded_states |= ours

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        ours = self.offloaded_states & {Offloadable.lp_grads, Offloadable.optim_states}
        self.offloaded_states -= ours
        with self._stock_view():
            super().reload_states(*args, **kwargs)
        for tensor, device in self._moved:
            tensor.data = tensor.to(device)
        self._moved, stores = (), self._stage.stores
        if Offloadable.lp_grads in ours and stores and not self._stage.adapter.engine.zero_use_cpu_optimizer():
            on_host = dict(stores)
            stores.clear()
            self._stage.allocate()
            for layout, values in on_host.items():
                stores[layout].copy_(values)
            self._stage.publish()


def _move_to_host(tensors: Iterable[torch.Tensor], pins: bool) -> Iterator[tuple[torch.Tensor, torch.device]]:
    for tensor in (tensor for tensor in tensors if not tensor.is_cpu):
        yield tensor, tensor.device
        tensor.data = torch.empty_like(tensor, device="cpu", pin_memory=pins).copy_(tensor)
