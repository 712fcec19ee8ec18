"""Linear layers: `nn.Linear`, Hugging Face's `Conv1D`, and a plain product with a matrix."""

import torch

from ..calls import Call
from ..shares import Outer, Share, Sliced, reduced


def _linear(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if not isinstance(share, Sliced):
        return None
    if operand is call.argument(2, "bias"):
        return reduced(*share, shape)
    if operand is call.argument(1, "weight") and len(shape) == 2:
        return _factors(share, call.argument(0, "input"))
    return None


def _matmul(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if not isinstance(share, Sliced) or call.kwargs:
        return None
    if call.name == "addmm" and operand is call.args[0]:
        return reduced(*share, shape)
    if operand is call.args[-1] and len(shape) == 2 and (outer := _factors(share, call.args[-2])):
        return Outer(outer.right, outer.left)
    return None


def _factors(share: Sliced, input: torch.Tensor) -> Outer | None:
    grad, rows = share
    if rows.dim == grad.ndim - 1 or input.shape[:-1] != grad.shape[:-1]:
        return None
    return Outer(rows.tokens(grad, grad.shape[-1]), rows.tokens(input, input.shape[-1]))


RULES = {"linear": _linear, "addmm": _matmul, "matmul": _matmul, "mm": _matmul}
