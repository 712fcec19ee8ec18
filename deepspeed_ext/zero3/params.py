"""Partitioned parameters, seen whole. None of this needs an engine."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, ZeroParamStatus

from .._torch import after_this_backward, version_of
from ..comm.agreement import agree_on_call
from ..comm.group import CommGroup
from ..comm.rank_sync import RankSync
from ..errors import ArgumentError

ZERO_PARAM = "zero_param"  # the attribute with the `ZeroParam` of the engine in charge
AVAILABLE, NOT_AVAILABLE = ZeroParamStatus.AVAILABLE, ZeroParamStatus.NOT_AVAILABLE


def full_shape(param: torch.Tensor) -> torch.Size:
    """A parameter's true shape, also while ZeRO-3 has it partitioned. No communication."""
    if not isinstance(param, torch.Tensor):
        raise ArgumentError(f"full_shape() takes a parameter, not a {type(param).__name__}.")
    return torch.Size(getattr(param, "ds_shape", param.shape))


def has_partition(param: Any) -> bool:
    return hasattr(param, "ds_id") and param.ds_numel > 0


def partition_version(param: Any) -> int:
    return version_of(param.ds_tensor)


def is_partitioned(param: Any) -> bool:
    return getattr(param, "ds_status", None) is NOT_AVAILABLE


def is_gathered_by_user(param: Any) -> bool:
    """Inside a `GatheredParameters` block."""
    return bool(param.__dict__.get(DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR))


@contextlib.contextmanager
def gathered(params: Sequence[Any]) -> Iterator[None]:
    """Makes the empty ones whole. Unlike `GatheredParameters`, this nests."""
    missing = [param for param in params if is_partitioned(param) and param.shape != param.ds_shape]
    if missing:
        missing[0].all_gather(param_list=missing)
    try:
        yield
    finally:
        for param in missing:
            param.partition()


def full_param(param: torch.Tensor) -> torch.Tensor:
    """A parameter's whole value, which stays valid after the call. Gradients flow through it to the parameter.

    Any rank may call it alone, once an engine has the model. A tensor outside ZeRO-3 is returned as it is.
    """
    if not isinstance(param, torch.Tensor):
        raise ArgumentError(f"full_param() takes a parameter, not a {type(param).__name__}.")
    zero: Any = param
    if not hasattr(param, "ds_id"):
        return param
    if param.shape == zero.ds_shape:
        return param.clone()
    if is_partitioned(param) and not hasattr(param, ZERO_PARAM):
        group = CommGroup.of(zero.ds_process_group)
        described = f"parameter {zero.ds_id} of shape {tuple(zero.ds_shape)}"
        agree_on_call(RankSync.of(group), None, "full_param", lambda: (None, described, None))
    with gathered([param]):
        whole = param.clone()
    if whole.grad_fn is not None:
        whole.grad_fn.register_prehook(lambda grads: _lend_shape(zero))
    return whole


def _lend_shape(param: Any) -> None:
    """Autograd lays a gradient out like its parameter, and so needs the shape, though not the values."""
    if not is_partitioned(param) or param.shape == param.ds_shape:
        return
    empty = param.data
    param.data = empty.new_zeros(()).expand(param.ds_shape)

    def take_back() -> None:
        if is_partitioned(param):
            param.data = empty

    after_this_backward(take_back)
