"""Stage 0: every rank has whole gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from ..._torch import multiply_each
from ...comm.group import CommGroup
from ...config.settings import Settings
from ...errors import UnsupportedError
from ...gradients.storage import InGrad
from ...optim.masters import Masters, side_by_side
from ...optim.shard_step import Gradients
from ...patching import Patches
from ...reduction.layout import ShardLayout
from ...training.adapter import EngineAdapter
from ...training.stage import Stage
from .autocast_scale import AutocastScale
from .base import ExtendedOptimizer, WrappedStage


class _Replicated(Stage):
    """Each of the model's parameters has a layout, and so has any other that the optimizer holds."""

    def __init__(self, adapter: EngineAdapter, settings: Settings) -> None:
        super().__init__(adapter, settings)
        has_scale = adapter.engine.fp16_enabled() or (
            adapter.engine.torch_autocast_z0_gradscaler and not adapter.is_wrapped
        )
        self.keeps_strides = not (has_scale and settings.gather_on_use)  # else `.grad` is lazy, to hide the scale
        self.in_grad = InGrad.ALL if self.keeps_strides else InGrad.NOTHING
        group = adapter.data_parallel_group()
        for param in self._optimized():  # DeepSpeed has sent only the model's
            if param not in adapter.param_names and param.device == adapter.device and group.size > 1:
                torch.distributed.broadcast(values := param.data.contiguous(), group.ranks[0], group.group)
                param.data.copy_(values)

    def release(self) -> None:
        self.stores.clear()

    def _missing_layouts(self, outsiders: list[torch.Tensor]) -> list[ShardLayout]:
        engine = self.adapter.engine
        names = {param: name for name, param in engine.module.named_parameters()}
        for param, name in names.items():
            if param.is_complex() and param.requires_grad:
                raise UnsupportedError(f"{name} is complex. Keep it real, and use torch.view_as_complex in forward.")
        self.adapter.refresh_names()
        has_layout = {layout.param for layout in self.layouts}
        params = [param for param in dict.fromkeys([*names, *outsiders]) if param not in has_layout]
        layouts = [
            self._add_layout(param, engine.communication_data_type, None, replicated=True)
            for param in params
            if param.is_floating_point() and param.numel()
        ]
        for layout in (layout for layout in layouts if layout.accum_dtype != layout.param.dtype and self.keeps_strides):
            layout.param.grad_dtype = None  # so that `.grad` can be the sum
        return layouts

    def _optimized(self) -> list[torch.Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]


class Stage0(_Replicated):
    """In fp32, where the optimizer steps the parameters themselves. They can be cast between updates."""

    def __init__(self, adapter: EngineAdapter, settings: Settings) -> None:
        super().__init__(adapter, settings)
        self._known: list[tuple[int, torch.dtype]] | None = None
        self._of_sharers: set[Any] = set()  # which other engines with the same optimizer reduce
        scaler = adapter.engine.torch_autocast_z0_gradscaler
        self._scale = AutocastScale(scaler) if scaler else None

    def has_changed(self) -> bool:
        return self._known != [(id(param), param.dtype) for param in self._optimized()]

    def make_layouts(self) -> list[ShardLayout]:
        """A parameter outside the model waits for the first pass: it may be that of an engine that is yet to come."""
        if not self.layouts and self._known is None:
            layouts = self._missing_layouts([])
            self._known = [(id(p), p.dtype) for p in self._optimized() if p in self.adapter.param_names]
            return layouts
        self._known = [(id(param), param.dtype) for param in self._optimized()]
        theirs = {param for other in self.adapter.optimizer_sharers() for param in other.module.parameters()}
        self._of_sharers = theirs.intersection(self._optimized()) - self.adapter.param_names.keys()
        return self._missing_layouts([param for param in self._optimized() if param not in theirs])

    def release(self) -> None:
        super().release()
        for param in self._of_sharers:  # or the other engine's step would apply them again
            param.grad = None

    @torch.no_grad()
    def step(self, grads: Gradients) -> None:
        for layout in grads.layouts:
            if self.in_grad is not InGrad.ALL or layout.param.grad is None:
                layout.param.grad = grads.stores[layout] if grads.used >> layout.index & 1 else None
        held = [param for layout in grads.layouts if (param := layout.param).grad is not None]
        if grads.factor != 1 and held:
            multiply_each([param.grad for param in held], grads.factor)  # type: ignore[misc]
        if isinstance(self.optimizer, torch.optim.SparseAdam):
            for param in held:
                param.grad = param.grad.to_sparse(1)  # type: ignore[union-attr]
        with torch.enable_grad():
            self.optimizer.step()

    def loss_scale(self) -> float:
        return self._scale.value if self._scale else 1.0

    def update_scale(self, has_overflow: bool) -> None:
        if self._scale is not None:
            self._scale.update(has_overflow)

    @contextlib.contextmanager
    def in_checkpoint(self) -> Iterator[None]:
        if (scale := self._scale) is None:
            yield
            return
        with (
            self.optimizer.register_state_dict_post_hook(lambda _, state_dict: state_dict | scale.state_dict()),
            self.optimizer.register_load_state_dict_pre_hook(lambda _, state_dict: scale.load_state_dict(state_dict)),
        ):
            yield


class FusedStage0Optimizer(ExtendedOptimizer, FP16_Optimizer, torch.optim.Optimizer):
    """For DeepSpeed's fused Adam."""


class UnfusedStage0Optimizer(ExtendedOptimizer, FP16_UnfusedOptimizer, torch.optim.Optimizer):
    """For any other optimizer. Each parameter has a master of its own."""


class _SixteenBitStage0(_Replicated, WrappedStage):
    def adopt(self, patches: Patches) -> None:
        self.adapter.engine.torch_autocast_z0_gradscaler = None  # the wrapper has a scale of its own

    def first_layouts(self) -> list[ShardLayout]:
        return self._missing_layouts(self._optimized())

    def add_late(self, params: list[torch.Tensor]) -> None:
        self._missing_layouts(params)
        flats = [torch.zeros(param.shape, dtype=torch.float32, device=param.device) for param in params]
        parts = side_by_side(self.layouts, [[p] for p in params], flats, CommGroup.of(None), len(self.masters.flats))
        for flat, part in zip(flats, list(parts), strict=True):
            self.masters.add(flat, [part], None)

    def loss_scale(self) -> float:
        return float(self.optimizer.loss_scale_config.cur_scale) if self.adapter.engine.fp16_enabled() else 1.0

    def update_scale(self, has_overflow: bool) -> None:
        super().update_scale(has_overflow)
        if self.optimizer.loss_scale_config.use_grad_scaling:
            self.optimizer._update_scale(has_overflow)

    def _masters_of(self, groups: list[list[Any]], flats: list[torch.Tensor]) -> Masters:
        return Masters(flats, side_by_side(self.layouts, groups, flats, CommGroup.of(None)))


class FusedStage0(_SixteenBitStage0):
    optimizer_class = FusedStage0Optimizer

    def find_masters(self) -> Masters:
        return self._masters_of(self.optimizer.fp16_groups, self.optimizer.fp32_groups_flat)


class UnfusedStage0(_SixteenBitStage0):
    optimizer_class = UnfusedStage0Optimizer

    def find_masters(self) -> Masters:
        flats = [master for group in self.optimizer.fp32_groups for master in group]
        for master in flats:
            master.data = master.data.contiguous()
        return self._masters_of([[param] for group in self.optimizer.fp16_groups for param in group], flats)
