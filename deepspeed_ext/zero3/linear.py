"""`F.linear` under ZeRO-3.

DeepSpeed replaces it, process-wide, with a Python autograd function that does not keep a released weight alive.
Persistent weights are never released, so they can have torch's own, which takes a fraction of the host time.
"""

import inspect

import torch
from deepspeed.runtime.zero.linear import LinearFunctionForZeroStage3, zero3_linear_wrap

from .._torch import builtin_linear
from ..patching import Patches


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if torch.jit.is_scripting():  # TorchScript compiles nothing after this branch
        return builtin_linear(input, weight, bias)
    if not (getattr(weight, "zero_stays_whole", False) and input.dim() > 1 and input.is_contiguous()):
        return zero3_linear_wrap(input, weight, bias)
    if bias is None or input.dim() == 2:
        return builtin_linear(input, weight, bias)
    output = builtin_linear(input, weight)
    return output + bias.to(output.dtype)  # in two steps, to round as DeepSpeed does


def spare_persistent(params: list[torch.Tensor], patches: Patches) -> None:
    for param in params:
        patches.set(param, "zero_stays_whole", True)
    if torch.nn.functional.linear in (zero3_linear_wrap, _linear):
        patches.set(torch.nn.functional, "linear", _linear)
        forward = LinearFunctionForZeroStage3.forward
        patches.set(forward, "__signature__", inspect.signature(forward))  # or torch works it out at every call
