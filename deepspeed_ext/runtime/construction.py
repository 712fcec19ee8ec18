"""Lets DeepSpeed's constructor take models and optimizers that it would fail on."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam

from .._torch import per_group_lists
from ..compat.releases import EngineOfAnyRelease
from ..errors import ArgumentError
from ..training import idle_groups
from ..training.adapter import live_engines

_taken_apart: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()  # their groups hold master weights now
_ONE_EACH = "Give each engine a new optimizer of its own, over the parameters of its model."


class Construction(EngineOfAnyRelease):
    _idle_groups: idle_groups.IdleGroups = {}  # noqa: RUF012  (replaced, never changed)
    _given_params: list[torch.Tensor] = []  # noqa: RUF012  (what the optimizer held before it was wrapped)

    def _broadcast_model(self) -> None:
        """The broadcast needs contiguous parameters. So does ZeRO; without it they get their strides back."""
        strided = [(param, param.data) for param in self.module.parameters() if not _has_plain_strides(param)]
        for param, data in strided:
            param.data = torch.empty(data.shape, dtype=data.dtype, device=data.device).copy_(data)
        super()._broadcast_model()
        if not self.zero_optimization():
            for param, data in strided:
                param.data = data.copy_(param.data)

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        if isinstance(client_optimizer, torch.optim.Optimizer) and client_optimizer in _taken_apart:
            raise ArgumentError(f"Another engine has replaced this optimizer's parameters with its copies. {_ONE_EACH}")
        groups = list(getattr(client_optimizer, "param_groups", ()))
        super()._configure_optimizer(client_optimizer, model_parameters)
        if self._given_params:
            _taken_apart.add(self.basic_optimizer)
        if dropped := [position for position, group in enumerate(groups) if self._was_dropped(group)]:
            _forget_groups(self.client_lr_scheduler, dropped, len(groups))

    def _was_dropped(self, group: dict[str, Any]) -> bool:
        return all(group is not kept for kept in self.basic_optimizer.param_groups)

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        self._before_wrapping(optimizer)
        configure = super()._configure_zero_optimizer
        is_flat = self.zero_optimization_stage() < 3
        return self._without_idle_groups(configure, optimizer) if is_flat else configure(optimizer)

    def _configure_bf16_optimizer(self, optimizer: Any) -> Any:
        self._before_wrapping(optimizer)
        return self._without_idle_groups(super()._configure_bf16_optimizer, optimizer)

    def _configure_fp16_optimizer(self, optimizer: Any, low_precision_dtype: torch.dtype) -> Any:
        self._before_wrapping(optimizer)
        configure = super()._configure_fp16_optimizer
        if isinstance(optimizer, FusedAdam):
            return self._without_idle_groups(lambda basic: configure(basic, low_precision_dtype), optimizer)
        return configure(optimizer, low_precision_dtype)

    def _before_wrapping(self, optimizer: Any) -> None:
        if optimizer is None:
            return
        if any(other.basic_optimizer is optimizer and other.module is not self.module for other in live_engines()):
            raise ArgumentError(f"Another engine uses this optimizer, whose parameters this one replaces. {_ONE_EACH}")
        self._given_params = [param for group in optimizer.param_groups for param in group["params"]]
        if self.zero_optimization():
            own = set(self.module.parameters())
            if any(p.requires_grad and p not in own and not hasattr(p, "ds_id") for p in self._given_params):
                raise ArgumentError(f"ZeRO cannot train parameters that are outside the model. {_ONE_EACH}")

    def _without_idle_groups(self, configure: Callable[[Any], Any], optimizer: Any) -> Any:
        if not (idle := idle_groups.find_idle_groups(optimizer)):
            return configure(optimizer)
        if len(idle) == len(optimizer.param_groups):
            raise ArgumentError("The optimizer has nothing to train: all its parameters are frozen or empty.")
        self._idle_groups = idle
        with idle_groups.hidden(idle, optimizer):
            wrapper = configure(optimizer)
        for position, group in idle.items():
            group["params"] = []
            if wrapper.optimizer is not optimizer:  # DeepSpeed builds Adagrad anew
                wrapper.optimizer.param_groups.insert(position, group)
        return wrapper


def _has_plain_strides(param: torch.Tensor) -> bool:
    # A dimension of size 1 can have any stride and still count as contiguous.
    return param.layout != torch.strided or (param.is_contiguous() and param.stride()[-1:] in ((), (1,)))


def _forget_groups(scheduler: Any, dropped: list[int], count: int) -> None:
    """DeepSpeed removes groups with no parameters at all; a scheduler built before keeps lists with one item each."""
    for owner, name in per_group_lists(scheduler):
        values = getattr(owner, name, None)
        if isinstance(values, list) and len(values) == count:
            setattr(owner, name, [value for position, value in enumerate(values) if position not in dropped])
