"""Stage 0: every rank has whole gradients, in `.grad`."""

from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer

from ...comm.group import CommGroup
from ...errors import UnsupportedError
from ...gradients.storage import InGrad
from ...optim.masters import Masters, Part, side_by_side
from ...patching import Patches, replaced, with_globals
from ...reduction.layout import ShardLayout
from ...training.adapter import EngineAdapter
from ...training.stage import Stage
from .base import ExtendedOptimizer, WrappedStage


class Stage0(Stage):
    """Parameters can be unfrozen, cast or added between updates."""

    in_grad = InGrad.ALL

    def __init__(self, adapter: EngineAdapter) -> None:
        super().__init__(adapter)
        self._known: list[tuple[int, torch.dtype]] = []
        self._outsiders: list[torch.Tensor] = []  # in the optimizer only: as in DeepSpeed and DDP, each rank's own

    def has_changed(self) -> bool:
        return self._known != [(id(param), param.dtype) for param in self._optimized()]

    def make_layouts(self) -> list[ShardLayout]:
        engine = self.adapter.engine
        names = {param: name for name, param in engine.module.named_parameters()}
        for param, name in names.items():
            if param.is_complex() and param.requires_grad:
                raise UnsupportedError(f"{name} is complex. Keep it real, and use torch.view_as_complex in forward.")
        engine.param_names.update(names)
        self._known = [(id(param), param.dtype) for param in self._optimized()]
        self._outsiders = [param for param in self._optimized() if param not in names]
        has_layout = {layout.param for layout in self.layouts}
        return [
            self._add_layout(param, engine.communication_data_type, None, replicated=True)
            for param in names
            if param.is_floating_point() and param.numel() and param not in has_layout
        ]

    def before_update(self) -> None:
        if isinstance(self.adapter.basic_optimizer, torch.optim.SparseAdam):
            for layout in self.layouts:
                if layout.param.grad is not None:
                    layout.param.grad = layout.param.grad.to_sparse(1)

    def release(self) -> None:
        self.stores.clear()
        for param in self._outsiders:
            param.grad = None

    def loss_scale(self) -> float:
        engine = self.adapter.engine
        if engine.torch_autocast_z0_gradscaler is not None:
            return float(engine.torch_autocast_z0_gradscaler.get_scale())
        return float(self.optimizer.loss_scale_config.cur_scale) if engine.fp16_enabled() else 1.0

    def optimizes_exactly(self, layouts: list[ShardLayout]) -> bool:
        return {id(layout.param) for layout in layouts} == {
            id(param) for param in self._optimized() if param.requires_grad
        }

    def _side_by_side(self, groups: list[list[torch.Tensor]], flats: list[torch.Tensor]) -> Iterator[Part]:
        alone = CommGroup.of(None)
        outsiders = [ShardLayout(param, param.shape, alone, param.dtype) for param in self._outsiders]
        return side_by_side([*self.layouts, *outsiders], groups, flats, alone)

    def _optimized(self) -> list[torch.Tensor]:
        groups = getattr(self.optimizer, "fp16_groups", None) or [g["params"] for g in self.optimizer.param_groups]
        return [param for group in groups for param in group]


class _NoOverflow:
    def check(self, *unused: Any) -> bool:
        return False

    has_overflow = check


class _SixteenBitOptimizer(ExtendedOptimizer):
    def adopt(self, patches: Patches) -> None:
        super().adopt(patches)
        self._stage.adapter.engine.torch_autocast_z0_gradscaler = None  # it fails on a wrapper, which has its own scale

    def _update(self, closure: Any) -> Any:
        result = self._links.updater.norm()
        if not result.is_finite:
            return self._skip_invalid_grad_norm()
        if self._links.updater.is_model_parallel or not self._stage.optimizes_exactly(result.layouts):
            return super()._update(closure)
        # DeepSpeed would find both out again, and wait for the device at each parameter.
        stock_step = super(ExtendedOptimizer, type(self)).step
        norms = {"get_flattened_grad_norm", "get_weight_norm"}.intersection(stock_step.__code__.co_names)
        unmeasured = dict.fromkeys(norms, lambda *args, **kwargs: 0.0)
        with replaced(self, overflow_checker=_NoOverflow(), _shared_grads_norm=lambda group: 0.0):
            return with_globals(stock_step, get_global_norm=lambda norm_list: result.norm, **unmeasured)(self, closure)


class FusedStage0Optimizer(_SixteenBitOptimizer, FP16_Optimizer):
    """For DeepSpeed's fused Adam."""


class UnfusedStage0Optimizer(_SixteenBitOptimizer, FP16_UnfusedOptimizer):
    def _update(self, closure: Any) -> Any:
        result = super()._update(closure)
        self._global_grad_norm: float = self._global_grad_norm / self.loss_scale_config.cur_scale  # left scaled
        return result


class FusedStage0(Stage0, WrappedStage):
    optimizer_class = FusedStage0Optimizer

    def find_masters(self) -> Masters:
        flats = self.optimizer.fp32_groups_flat
        return Masters(flats, self._side_by_side(self.optimizer.fp16_groups, flats))


class UnfusedStage0(Stage0, WrappedStage):
    optimizer_class = UnfusedStage0Optimizer

    def find_masters(self) -> Masters:
        flats = [master for group in self.optimizer.fp32_groups for master in group]
        return Masters(flats, self._side_by_side([[param] for param in self._optimized()], flats))
