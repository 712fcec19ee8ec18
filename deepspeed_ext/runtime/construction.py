"""Lets DeepSpeed's constructor take models and optimizers that it would fail on."""

from collections.abc import Callable
from typing import Any

import torch
from deepspeed.ops.adam import FusedAdam
from deepspeed.runtime.engine import DeepSpeedEngine

from .._torch import per_group_lists
from ..errors import ArgumentError
from . import idle_groups


class Construction(DeepSpeedEngine):
    _idle_groups: idle_groups.IdleGroups = {}  # noqa: RUF012  (replaced, never changed)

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
        groups = list(getattr(client_optimizer, "param_groups", ()))
        super()._configure_optimizer(client_optimizer, model_parameters)
        if dropped := [position for position, group in enumerate(groups) if self._was_dropped(group)]:
            _forget_groups(self.client_lr_scheduler, dropped, len(groups))

    def _was_dropped(self, group: dict[str, Any]) -> bool:
        return all(group is not kept for kept in self.basic_optimizer.param_groups)

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        configure = super()._configure_zero_optimizer
        is_flat = self.zero_optimization_stage() < 3
        return self._without_idle_groups(configure, optimizer) if is_flat else configure(optimizer)

    def _configure_bf16_optimizer(self, optimizer: Any) -> Any:
        return self._without_idle_groups(super()._configure_bf16_optimizer, optimizer)

    def _configure_fp16_optimizer(self, optimizer: Any, low_precision_dtype: torch.dtype) -> Any:
        configure = super()._configure_fp16_optimizer
        if isinstance(optimizer, FusedAdam):
            return self._without_idle_groups(lambda basic: configure(basic, low_precision_dtype), optimizer)
        return configure(optimizer, low_precision_dtype)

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
