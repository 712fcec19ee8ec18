"""Operations that only copy, convert or rearrange a weight on its way to the samples."""

import torch

from ..calls import Call, tensors_in
from ..shares import Dense, Outer, Share, Sliced, reduced


def _copy(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    device = tensors_in([share])[0].device
    return share if device == operand.device else None


def _reshape(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if isinstance(share, Dense):
        return Dense(share.values.reshape(-1, *shape))
    if isinstance(share, Sliced):
        rows = share.rows.reshaped(share.grad.shape, shape) if share.rows.batch.size > 1 else None
        return rows and Sliced(share.grad.reshape(shape), rows)
    return share


def _transpose(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if not isinstance(share, Outer) or shape != (share.right.shape[2], share.left.shape[2]):
        return None
    if call.name == "transpose" and (call.argument(1, "dim0") - call.argument(2, "dim1")) % 2 == 0:
        return None
    return Outer(share.right, share.left)


def _expand(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    return reduced(*share, shape) if isinstance(share, Sliced) else None


def _cat(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    parts, dim = call.argument(0, "tensors"), call.argument(1, "dim", call.kwargs.get("axis", 0)) % len(shape)
    if not isinstance(share, Sliced) or share.rows.dim == dim:
        return None
    before = parts[: [part is operand for part in parts].index(True)]
    return Sliced(
        share.grad.narrow(dim, sum(part.shape[dim] for part in before if part.numel()), shape[dim]), share.rows
    )


def _getitem(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    return share if call.args[1] is Ellipsis else None


RULES = {
    **dict.fromkeys("to type_as float double half bfloat16 clone contiguous".split(), _copy),
    **dict.fromkeys("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze".split(), _reshape),
    **dict.fromkeys("t T mT transpose".split(), _transpose),
    **dict.fromkeys("expand expand_as broadcast_to".split(), _expand),
    **dict.fromkeys("cat concat concatenate".split(), _cat),
    "getitem": _getitem,
}
