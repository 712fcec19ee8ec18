"""`F.linear` under ZeRO-3.

torch's own saves a view of the weight for backward, which would keep a released weight alive. DeepSpeed therefore
replaces it, process-wide, with a Python autograd function that takes three times as long. We run torch's own, and see
to that view; saved_views.py says how. DeepSpeed's remains for the cases where we cannot.
"""

import inspect
import operator
import types
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3, zero3_linear_wrap

from .._torch import (
    builtin_linear,
    has_function_mode,
    inside_autograd,
    inside_func_transform,
    saved_second_matrix,
    saved_tensors_hooks,
)
from ..lazy import LazyTensor
from ..patching import Patches
from .params import ZERO_PARAM
from .units import Call
from .weight import LazyParameter
from .zero_param import ZeroParam

_FIRST_BLOCK = "deepspeed_ext: first block"


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if torch.jit.is_scripting() or torch.compiler.is_dynamo_compiling():
        return builtin_linear(input, weight, bias)
    return _eager_linear(input, weight, bias)


@torch.jit.unused
def _eager_linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    is_lazy = (kind := type(weight)) is LazyParameter
    zero = weight.__dict__.get(ZERO_PARAM) if kind is torch.nn.Parameter or is_lazy else None
    if zero is None:
        is_released = hasattr(weight, "ds_id") and not issubclass(kind, LazyTensor)
        return (zero3_linear_wrap if is_released else builtin_linear)(input, weight, bias)
    if zero.is_persistent or not torch.is_grad_enabled() or len(zero.layout.shape) != 2:
        return builtin_linear(input, weight, bias)
    call: Call | None
    for call in zero.holds.calls:
        if call.mask & zero.bit:
            break
    else:
        call = None
    if (hooks := saved_tensors_hooks()) is not None:
        # A checkpoint must save the same when it recomputes, though other calls are under way and other weights whole.
        is_builtin = _is_plain_product(input, zero) and _is_first_block_under(hooks[0], zero)
        return _announced((builtin_linear if is_builtin else zero3_linear_wrap)(input, weight, bias), call)
    if is_lazy:
        return builtin_linear(input, weight, bias)
    if call is None or not zero.weight.is_lazy or not _is_plain_product(input, zero) or _is_batched(input, weight):
        return _announced(zero3_linear_wrap(input, weight, bias), call)
    saved = call.saved
    saved.mask |= zero.bit
    if not input.requires_grad:  # so nothing of the weight is saved
        return _announced(builtin_linear(input, weight, bias), call)
    if bias is None and not has_function_mode():
        output = input.matmul(view := weight.t())  # as torch's does, but that takes a walk to its view
    elif (view := saved_second_matrix(output := builtin_linear(input, weight, bias))) is None:
        return _announced(output, call)
    saved.views.append(view)
    saved.weights.append(zero.weight)
    return output


def _is_plain_product(input: torch.Tensor, zero: ZeroParam) -> bool:
    """One that torch makes with a single `mm`, and with no cast of the weight."""
    if type(input) is not torch.Tensor or input.dim() < 2 or input.is_nested or input.layout is not torch.strided:
        return False
    device = zero.device_type
    is_cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != zero.weight.dtype
    return not is_cast and input.is_contiguous() and not inside_func_transform()


def _is_batched(input: torch.Tensor, weight: torch.Tensor) -> bool:
    """A contiguous input may have any stride where its size is 1. torch then expands a frozen weight, for a `bmm`."""
    if weight.requires_grad or 1 not in (shape := input.shape):
        return False
    strides = input.stride()
    return strides[:-2] != tuple(map(operator.mul, strides[1:-1], shape[1:-1]))


def _is_first_block_under(pack: Callable[..., Any], zero: ZeroParam) -> bool:
    """A checkpoint keeps the views that it recomputes until backward uses them, which is right for one block."""
    pack = inspect.unwrap(pack) if hasattr(pack, "__wrapped__") else pack  # as a per-sample block wraps it
    return type(pack) is types.FunctionType and vars(pack).setdefault(_FIRST_BLOCK, zero.block) == zero.block


def _announced(output: torch.Tensor, call: Call | None) -> torch.Tensor:
    """Backward can enter a block by a side door, such as an auxiliary loss that a layer has kept."""
    if call is not None and (node := output.grad_fn) is not None and not inside_autograd():
        node.register_prehook(call.announce)
    return output


def use_torchs_own(patches: Patches) -> None:
    if torch.nn.functional.linear in (zero3_linear_wrap, _linear):
        patches.set(torch.nn.functional, "linear", _linear)
        forward = LinearFunctionForZeroStage3.forward
        patches.set(forward, "__signature__", inspect.signature(forward))  # or torch works it out at every call
