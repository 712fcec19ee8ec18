"""DeepSpeed's `safe_*_grad` functions take `.grad` if there is one. But they mean the loss-scaled gradient."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from deepspeed import utils

from ..gradients.grad_source import GradSource
from ..lazy import LazyTensor
from ..patching import copy_of, redirected


def _source_of(param: torch.Tensor) -> GradSource | None:
    is_ours = isinstance(grad := param.grad, LazyTensor) and isinstance(grad.source, GradSource)
    return param.grad.source if is_ours else None  # type: ignore[union-attr]


def _get_full(stock: Callable[..., Any], param: Any) -> Any:
    source = _source_of(param)
    return stock(param) if source is None else param.grad * source.values.loss_scale()


def _set_full(stock: Callable[..., Any], param: torch.Tensor, value: torch.Tensor) -> None:
    if (source := _source_of(param)) is None:
        return stock(param, value)
    source.values.replace(source.layout, value.reshape(source.shape) / source.values.loss_scale())


def _set_local(stock: Callable[..., Any], param: torch.Tensor, value: torch.Tensor) -> None:
    stock(param, value)
    if (source := _source_of(param)) is not None:
        source.values.forget([source.layout])


def _update_full(stock: Callable[..., Any], param_list: list[torch.Tensor], update_func: Callable[..., Any]) -> None:
    for param in filter(_source_of, param_list):
        _set_full(stock, param, update_func(_get_full(stock, param), param))
    stock([param for param in param_list if _source_of(param) is None], update_func)


@functools.cache
def keep_their_meaning() -> contextlib.ExitStack:
    """For the rest of the process, and also for programs that have imported them already."""
    lasting = contextlib.ExitStack()
    replacements: dict[Any, Any] = {
        utils.safe_get_full_grad: _get_full,
        utils.safe_set_full_grad: _set_full,
        utils.safe_set_local_grad: _set_local,
        utils.safe_update_full_grad_vectorized: _update_full,
    }
    for function, ours in replacements.items():
        lasting.enter_context(redirected(function, functools.partial(ours, copy_of(function))))
    return lasting
