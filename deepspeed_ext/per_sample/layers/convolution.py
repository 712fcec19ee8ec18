"""Convolutions in one to three dimensions, and their transposes."""

import torch
from torch.nn import grad as conv_grads

from ..calls import Call
from ..shares import Dense, Outer, Share, Sliced, reduced, widened


def _convolution(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    input, dims = call.argument(0, "input"), int(call.name[-2])
    if not isinstance(share, Sliced) or share.rows.dim or input.ndim != dims + 2 or operand is input:
        return None
    grad, rows = share
    if operand is call.argument(2, "bias"):
        return reduced(grad.movedim(1, -1), rows, shape)
    is_transposed = "transpose" in call.name
    stride, padding = call.argument(3, "stride", 1), call.argument(4, "padding", 0)
    dilation, groups = call.argument(7 if is_transposed else 5, "dilation", 1), call.argument(6, "groups", 1)
    stride, dilation = _each(stride, dims), _each(dilation, dims)
    spans = [step * (length - 1) for step, length in zip(dilation, shape[2:], strict=True)]
    if is_transposed:
        input, grad = grad, input
    if padding == "same":
        sides = [(span // 2, span - span // 2) for span in spans]
    else:
        sides = [(side, side) for side in _each(0 if padding == "valid" else padding, dims)]
    if any(map(any, sides)):
        input = torch.nn.functional.pad(input, [side for pair in reversed(sides) for side in pair])

    width = shape[1:].numel()
    tokens = grad.numel() // shape[0] // rows.batch.size
    if groups == 1 and tokens * (shape[0] + width) < shape.numel():  # the patches are smaller than the gradients
        for dim in range(dims):
            input = input.unfold(2 + dim, spans[dim] + 1, stride[dim]).narrow(2 + dim, 0, grad.shape[2 + dim])
            input = input[..., :: dilation[dim]]
        return Outer(rows.tokens(grad.movedim(1, -1), shape[0]), rows.tokens(input.movedim(1, 1 + dims), width))
    weight_grad = getattr(conv_grads, f"conv{dims}d_weight")
    pairs = zip(rows.split(input), rows.split(grad), strict=True)
    return Dense(
        torch.stack([weight_grad(widened(x), shape, widened(g), stride, 0, dilation, groups) for x, g in pairs])
    )


def _each(value: int | list[int], dims: int) -> list[int]:
    values = [value] if isinstance(value, int) else list(value)
    return values * (dims // len(values))


RULES = {f"conv{kind}{dims}d": _convolution for kind in ("", "_transpose") for dims in (1, 2, 3)}
