"""Embeddings, of each sample's own tokens or of positions that the batch shares."""

import torch

from ..calls import Call
from ..shares import Dense, Lookup, Share, Sliced


def _embedding(call: Call, operand: torch.Tensor, shape: torch.Size, share: Share) -> Share | None:
    if call.func is not torch.nn.functional.embedding or call.argument(5, "scale_grad_by_freq"):
        return None
    ids, (height, width) = call.argument(0, "input").long(), shape
    if isinstance(share, Sliced) and share.rows.dim < ids.ndim:
        ids, grad = share.rows.tokens(ids, 1)[..., 0], share.rows.tokens(share.grad, width)
    elif isinstance(share, Dense):
        size = len(share.values)
        ids, grad = ids.reshape(1, -1).expand(size, -1), share.values.reshape(size, -1, width)
    else:
        return None
    if (padding := call.argument(2, "padding_idx")) is not None:
        grad = grad.masked_fill((ids == padding % height)[..., None], 0)
    return Lookup(ids, grad, height)


RULES = {"embedding": _embedding}
