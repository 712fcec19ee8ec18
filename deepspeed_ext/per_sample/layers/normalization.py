"""torch's norm layers. A model's own RMSNorm class ends in a product, which `elementwise` covers."""

import torch
import torch.nn.functional as F

from ..calls import Call
from ..shares import Share, Sliced, reduced, widened


def _normalization(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    input = call.argument(0, "input")
    if not isinstance(share, Sliced) or operand is input or call.func is not getattr(F, call.name):
        return None
    grad, rows = share
    if operand is call.kwargs.get("weight"):
        options = {**call.kwargs, "weight": None}
        if "bias" in options:
            options["bias"] = None
        if call.name == "rms_norm" and options["eps"] is None:
            options["eps"] = torch.finfo(widened(input).dtype).eps
        plain = call._replace(kwargs=options).replace(widened)
        grad = plain.run().mul_(grad)
    elif operand is not call.kwargs.get("bias"):
        return None
    if call.name in ("layer_norm", "rms_norm"):
        return reduced(grad, rows, shape)
    return None if rows.dim else reduced(grad.movedim(1, -1), rows, shape)


def _with_statistics(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    """Running statistics must not be updated a second time."""
    if call.kwargs.get("training") or call.kwargs.get("use_input_stats"):
        if call.name == "batch_norm":
            return _normalization(call._replace(args=(call.args[0], None, None)), operand, shape, share)
        call = call._replace(kwargs={**call.kwargs, "running_mean": None, "running_var": None})
    return _normalization(call, operand, shape, share)


RULES = {
    **dict.fromkeys(["layer_norm", "rms_norm", "group_norm"], _normalization),
    **dict.fromkeys(["batch_norm", "instance_norm"], _with_statistics),
}
