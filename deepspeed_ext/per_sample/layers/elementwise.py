"""Sums and products with a broadcast operand: biases, scales, position embeddings."""

import torch

from ..calls import Call
from ..shares import Dense, Share, Sliced, reduced, widened


def _add(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if call.kwargs or len(call.args) != 2:
        return None
    if isinstance(share, Sliced):
        return reduced(*share, shape)
    return share if isinstance(share, Dense) and share.values.shape[1:] == shape else None


def _mul(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if call.kwargs or not isinstance(share, Sliced):
        return None
    other = call.args[1] if operand is call.args[0] else call.args[0]
    return reduced(widened(share.grad) * other, share.rows, shape)


RULES = {"add": _add, "mul": _mul}
