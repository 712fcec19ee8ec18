"""What all stages share."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from deepspeed.moe.utils import is_moe_param

from ...comm.group import CommGroup
from ...gradients.storage import Storage
from ...gradients.window import Window
from ...patching import Patches, replaced
from ...reduction.layout import ShardLayout
from ...training import idle_groups
from ...training.adapter import EngineAdapter
from ...training.update import Updater
from ...zero3.params import full_shape, made_whole

if TYPE_CHECKING:
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as _Stock
else:
    _Stock = object


class Stage(Storage):
    """Owns the layouts, and our views of DeepSpeed's gradient buffers. By itself it is an engine with no optimizer."""

    optimizer_class: ClassVar[type["OptimizerMixin"] | None] = None

    def __init__(self, adapter: EngineAdapter) -> None:
        super().__init__()
        self.adapter, self.optimizer = adapter, adapter.optimizer
        self.layouts: list[ShardLayout] = []

    def make_layouts(self) -> list[ShardLayout]:
        """Those that have not been made yet."""
        return []

    def has_changed(self) -> bool:
        """Whether `make_layouts` has something to catch up with."""
        return False

    def adopt_optimizer(
        self,
        window: Window,
        updater: Updater,
        zero_grad: Callable[[], None],
        idle: idle_groups.IdleGroups,
        patches: Patches,
    ) -> None:
        """The stock classes are chosen in code that we cannot reach, so the finished object changes its class."""
        if self.optimizer_class is not None:
            patches.set(self.optimizer, "__class__", self.optimizer_class)
            links = {"_stage": self, "_window": window, "_updater": updater, "_zero_grad": zero_grad}
            for name, value in {**links, "_idle_groups": idle}.items():
                patches.set(self.optimizer, name, value)
            self.optimizer.adopt(patches)

    def is_final(self, param: torch.Tensor) -> bool:
        return getattr(param, "ds_grad_is_ready", True)  # DeepSpeed's tiled layers clear it until their last tile

    def whole_params(self, params: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        return made_whole(params)

    def group_of(self, param: Any) -> CommGroup:
        if hasattr(param, "ds_process_group"):
            return CommGroup.of(param.ds_process_group)
        if is_moe_param(param):
            return CommGroup.of(self.adapter.engine.expert_data_parallel_group[param.group_name])
        return CommGroup.of(self.adapter.engine.seq_data_parallel_group or torch.distributed.group.WORLD)

    def divisor_of(self, param: Any) -> float:
        """An expert is summed over its few replicas, but each of those has seen the tokens of several ranks."""
        engine = self.adapter.engine
        if not engine.gradient_average:
            return 1.0
        ranks = engine.seq_dp_world_size if is_moe_param(param) else self.group_of(param).size
        return float(ranks / engine.sequence_parallel_size)

    def _add_layout(
        self, param: Any, comm_dtype: torch.dtype, accum_dtype: torch.dtype | None, **place: Any
    ) -> ShardLayout:
        index, divisor = len(self.layouts), self.divisor_of(param)
        name = self.adapter.engine.param_names.get(param, f"<parameter {index} of the optimizer>")
        gradient = {"name": name, "index": index, "divisor": divisor, "fixed_accum_dtype": accum_dtype}
        self.layouts.append(
            ShardLayout(param, full_shape(param), self.group_of(param), comm_dtype, **gradient, **place)
        )
        return self.layouts[-1]


class OptimizerMixin(_Stock):
    """Comes before a stock class in the bases. The gradients are then our window's, and the norm is the updater's."""

    _stage: Any
    _window: Window
    _updater: Updater
    _zero_grad: Callable[[], None]
    _idle_groups: idle_groups.IdleGroups

    def adopt(self, patches: Patches) -> None:
        """Takes DeepSpeed's own gradient hooks off, as its `destroy` would."""
        for hook in [*getattr(self, "_grad_acc_hooks", ()), *getattr(self, "_leaf_module_hooks", ())]:
            hook.remove()
        getattr(self, "ipg_buckets", {}).clear()
        if hasattr(self, "unregister_grad_acc_post_hooks"):
            self.unregister_grad_acc_post_hooks()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._zero_grad()

    def step(self, closure: Any = None) -> Any:
        if not self._updater.is_updating:  # called by the program, not by engine.step()
            with self._updater.updating() as has_gradients:
                return self.step(closure) if has_gradients else None
        # DeepSpeed raises the loss scale before it unscales, which halves that step's gradients.
        good_steps: list[None] = []
        update_scale = getattr(self, "_update_scale", None)

        def postpone_growth(has_overflow: bool = False) -> None:
            update_scale(True) if has_overflow else good_steps.append(None)  # type: ignore[misc]

        with self._without_idle_groups(), replaced(self, _update_scale=postpone_growth):
            result = self._update(closure)
        if good_steps:
            self._update_scale(False)
        return result

    def _update(self, closure: Any) -> Any:
        return super().step(closure)

    def _without_idle_groups(self) -> contextlib.AbstractContextManager[None]:
        return idle_groups.hidden(self._idle_groups, self.optimizer)


class WithoutIdleGroups(OptimizerMixin):
    """For the stock classes that keep a flat tensor for each of the optimizer's groups."""

    def state_dict(self) -> Any:
        with self._without_idle_groups():
            return super().state_dict()

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        with self._without_idle_groups():
            return super().load_state_dict(*args, **kwargs)
