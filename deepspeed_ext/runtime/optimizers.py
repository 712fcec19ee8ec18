"""Subclasses of DeepSpeed's optimizers. Their gradients come from our window, and their norm from our one pass.

The engine builds the stock optimizer and then changes its class: the stock classes are chosen in code that cannot be
reached otherwise, and unlike the engine they capture none of these methods in their constructors.
"""

import contextlib
from typing import TYPE_CHECKING, Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.fp16.fused_optimizer import FP16_Optimizer
from deepspeed.runtime.fp16.unfused_optimizer import FP16_UnfusedOptimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

from ..gradients.health import Examination
from ..ops.reference import SQUARES
from ..reduction.channel import Channel
from . import idle_groups
from .compat import with_globals

if TYPE_CHECKING:
    from .training import Training

    class _Stock(DeepSpeedZeroOptimizer): ...
else:
    _Stock = object


class _Wrapper(_Stock):
    """What all the subclasses share. It comes before the stock class in their bases."""

    _training: "Training"
    _idle_groups: dict[int, dict[str, Any]]
    _growth_is_due = False

    def adopt(self, training: "Training", idle: dict[int, dict[str, Any]]) -> None:
        self._training, self._idle_groups = training, idle
        for hook in [*getattr(self, "_grad_acc_hooks", ()), *getattr(self, "_leaf_module_hooks", ())]:
            hook.remove()
        getattr(self, "ipg_buckets", {}).clear()
        if hasattr(self, "unregister_grad_acc_post_hooks"):
            self.unregister_grad_acc_post_hooks()

    @property
    def _examination(self) -> Examination:
        assert self._training.examination is not None
        return self._training.examination

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._training.zero_grad()

    def step(self, closure: Any = None) -> Any:
        if self._training.examination is None:  # called by the program, not by engine.step()
            with self._training.update() as has_gradients:
                return self.step(closure) if has_gradients else None
        with self._without_idle_groups():
            result = self._update(closure)
        if self._growth_is_due:
            self._growth_is_due = False
            super()._update_scale(False)
        return result

    def _update(self, closure: Any) -> Any:
        return super().step(closure)

    def _update_scale(self, has_overflow: bool = False) -> None:
        # DeepSpeed raises the scale before it unscales, which halves that step's gradients.
        if has_overflow or self._training.examination is None:
            super()._update_scale(has_overflow)
        else:
            self._growth_is_due = True

    def _without_idle_groups(self) -> contextlib.AbstractContextManager[None]:
        return idle_groups.hidden(self._idle_groups, self.optimizer)


def _hide_idle_groups_from(*names: str) -> Any:
    def method(cls: type, name: str) -> Any:
        stock = getattr(cls, name)

        def call(self: _Wrapper, *args: Any, **kwargs: Any) -> Any:
            with self._without_idle_groups():
                return stock(self, *args, **kwargs)

        return call

    def decorate(cls: type) -> type:
        for name in names:
            setattr(cls, name, method(cls, name))
        return cls

    return decorate


class _Stage0Wrapper(_Wrapper):
    def _update(self, closure: Any) -> Any:
        return super()._update(closure) if self._examination.is_finite else self._skip_invalid_grad_norm()


@_hide_idle_groups_from("state_dict", "load_state_dict")
class FusedStage0Optimizer(_Stage0Wrapper, FP16_Optimizer):
    pass


class UnfusedStage0Optimizer(_Stage0Wrapper, FP16_UnfusedOptimizer):
    def _update(self, closure: Any) -> Any:
        result = super()._update(closure)
        self._global_grad_norm: float = self._global_grad_norm / self.loss_scale_config.cur_scale  # left scaled
        return result


@_hide_idle_groups_from("state_dict", "load_state_dict", "destroy")
class Bf16Optimizer(_Wrapper, BF16_Optimizer):
    def update_hp_grads(self, clear_lp_grads: bool = False) -> None:
        """The window accumulates."""

    def clear_lp_grads(self, set_to_none: bool = False) -> None:
        """The window clears."""

    def _update(self, closure: Any) -> Any:
        if self._examination.is_finite:
            return super()._update(closure)
        self.overflow, self._global_grad_norm = True, float("inf")
        return self.clear_hp_grads()


class _PartitionedWrapper(_Wrapper):
    def has_overflow(self, partition_gradients: bool = True) -> bool:
        return not self._training.current_examination().is_finite

    def offload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._training.stage.moving_buffers():
            super().offload_states(*args, **kwargs)

    def reload_states(self, *args: Any, **kwargs: Any) -> None:
        with self._training.stage.moving_buffers():
            super().reload_states(*args, **kwargs)

    def _measured_norm(self) -> torch.Tensor | None:
        """None where parts of the model lie on other ranks: DeepSpeed knows which of them to count."""
        examination = self._training.current_examination()
        if not examination.is_finite or not self._training.is_model_parallel:
            norm = examination.norm if examination.is_finite else float("inf")
            return torch.tensor(norm, dtype=torch.float32, device=self.device)
        norms = examination.table[:, SQUARES].sqrt().cpu()
        self.norm_for_param_grads = {
            self.get_param_id(slot.param): norm for slot, norm in zip(examination.slots, norms, strict=True)
        }
        return None

    def _needs_no_scaling(self) -> bool:
        """Spares a pass that would multiply by one."""
        is_clipped = self.clip_grad > 0 and (self._training.is_model_parallel or self._is_near_the_limit())
        return self.loss_scale == 1 and not is_clipped

    def _is_near_the_limit(self) -> bool:
        return bool(self._examination.norm + 1e-6 > 0.999 * self.clip_grad)


def _share_updated_weights(groups_flat: list[torch.Tensor], dp_process_group: list[Any], **unused: Any) -> None:
    waits = [Channel.of(group).share(flat, None) for flat, group in zip(groups_flat, dp_process_group, strict=True)]
    for wait in waits:
        wait()


@_hide_idle_groups_from("state_dict", "load_state_dict", "destroy", "offload_states", "reload_states")
class Stage1And2Optimizer(_PartitionedWrapper, DeepSpeedZeroOptimizer):
    _update = with_globals(DeepSpeedZeroOptimizer.step, all_gather_dp_groups=_share_updated_weights)

    def adopt(self, training: "Training", idle: dict[int, dict[str, Any]]) -> None:
        super().adopt(training, idle)
        self.check_grad_overflow = True  # the answer is known anyway
        self.use_grad_accum_attribute = False

    def scaled_global_norm(self, norm_type: int = 2) -> torch.Tensor:
        norm = self._measured_norm()
        return super().scaled_global_norm(norm_type) if norm is None else norm

    def unscale_and_clip_grads(self, grad_groups_flat: list[torch.Tensor], total_norm: Any) -> None:
        if not self._needs_no_scaling():
            super().unscale_and_clip_grads(grad_groups_flat, total_norm)


class Stage3Optimizer(_PartitionedWrapper, DeepSpeedZeroOptimizer_Stage3):
    def adopt(self, training: "Training", idle: dict[int, dict[str, Any]]) -> None:
        super().adopt(training, {})
        self._fetcher = self.parameter_offload.fetcher
        self._trained_residents = [param for group in self.fp16_groups for param in group if param.ds_persist]
        self.persistent_parameters: list[Any] = [param for param in self.persistent_parameters if param.ds_numel]
        self._clipped_in_place: list[tuple[torch.Tensor, Any]] = []

    def forget_clipping(self) -> None:
        """The last window's gradients are about to be overwritten."""
        self._clipped_in_place.clear()
        self._deferred_grad_scale.clear()

    def _get_norm_groups(self) -> list[torch.Tensor]:
        norm = self._measured_norm()
        return super()._get_norm_groups() if norm is None else [norm]

    def _partition_all_parameters(self) -> None:
        if self._training.examination is None:
            super()._partition_all_parameters()
        else:
            self._fetcher.release_all()  # the residents are updated in place

    def _prepare_fp32_grad_for_sub_group(self, sub_group_id: int) -> None:
        # The partitions of a sub-group already lie side by side.
        master = self.fp32_partitioned_groups_flat[sub_group_id]
        first = self.averaged_gradients[sub_group_id][0]
        master.grad = first.as_strided((master.numel(),), (1,)).to(master.dtype)
        self.averaged_gradients[sub_group_id] = None

    def unscale_and_clip_grads(self, sub_group_id: int, total_norm: Any) -> None:
        if self._needs_no_scaling():
            return
        super().unscale_and_clip_grads(sub_group_id, total_norm)
        grad = self.fp32_partitioned_groups_flat[sub_group_id].grad
        if not self.offload_optimizer and grad.dtype == self._grad_accumulation_dtype(
            self.fp16_groups[sub_group_id][0]
        ):
            self._clipped_in_place.append((grad, self._combined_grad_scale(total_norm)))

    def _get_fp32_grad_state_partition(self, param: Any, release_swap_buffers: bool) -> Any:
        while self._clipped_in_place:  # after the step, `safe_get_full_grad` gives the gradient as it was before
            grad, scale = self._clipped_in_place.pop()
            grad.mul_(scale)
        return super()._get_fp32_grad_state_partition(param, release_swap_buffers)

    def get_fp32_grad_for_param(self, param: Any) -> torch.Tensor | None:
        if param.requires_grad and param.ds_numel == 0:
            return torch.zeros(param.ds_shape, device=param.device)
        return super().get_fp32_grad_for_param(param)

    def set_fp32_grad_for_param(self, value: torch.Tensor, param: Any) -> None:
        if param.ds_numel:  # DeepSpeed cuts a full chunk out of `value` on every rank
            super().set_fp32_grad_for_param(torch.nn.functional.pad(value.flatten(), (0, param.padding_size())), param)

    def _unflatten_partitioned_parameters(self, sub_group_id: int) -> None:
        if self._training.examination is None:  # in a step they are views of the flat tensor already
            super()._unflatten_partitioned_parameters(sub_group_id)

    def _post_step(self, timer_names: Any) -> None:
        self._fetcher.pool.refresh(self._trained_residents)
        super()._post_step(timer_names)


SUBCLASS_OF: dict[type, type[_Wrapper]] = {
    FP16_Optimizer: FusedStage0Optimizer,
    FP16_UnfusedOptimizer: UnfusedStage0Optimizer,
    BF16_Optimizer: Bf16Optimizer,
    DeepSpeedZeroOptimizer: Stage1And2Optimizer,
    DeepSpeedZeroOptimizer_Stage3: Stage3Optimizer,
}
