"""`F.linear` under ZeRO-3.

DeepSpeed replaces it, process-wide, with a Python autograd function that does not keep a released weight alive.
Resident weights are never released, so they can have torch's own, which takes a fraction of the host time.
"""

import torch
from deepspeed.runtime.zero.linear import zero3_linear_wrap


def _linear(input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    if not (getattr(weight, "ds_stays_whole", False) and input.dim() > 1 and input.is_contiguous()):
        return zero3_linear_wrap(input, weight, bias)
    if bias is None or input.dim() == 2:
        return torch._C._nn.linear(input, weight, bias)
    output = torch._C._nn.linear(input, weight)
    return output + bias.to(output.dtype)  # in two steps, to round as DeepSpeed does


def spare_residents(residents: list[torch.Tensor]) -> None:
    for param in residents:
        param.ds_stays_whole = True  # type: ignore[attr-defined]
    if torch.nn.functional.linear is zero3_linear_wrap:
        torch.nn.functional.linear = _linear
