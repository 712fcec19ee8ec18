"""Forms of each sample's share of one tensor's gradient. Only `Dense` takes the tensor's size once per sample."""

from typing import NamedTuple, TypeAlias

import torch

from .documents import DocumentRows
from .rows import Rows


class Dense(NamedTuple):
    values: torch.Tensor  # (samples, *shape)


class Sliced(NamedTuple):
    """A sample's share is its own rows of the gradient, and zero elsewhere."""

    grad: torch.Tensor
    rows: Rows | DocumentRows


class Outer(NamedTuple):
    """The sum over a sample's tokens of `left ⊗ right`, reshaped."""

    left: torch.Tensor  # (samples, tokens, height)
    right: torch.Tensor  # (samples, tokens, width)


class Lookup(NamedTuple):
    """An `Outer` whose left factors are one-hot."""

    ids: torch.Tensor  # (samples, tokens)
    right: torch.Tensor
    height: int


Share: TypeAlias = Dense | Sliced | Outer | Lookup


def widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dtype in (torch.float32, torch.float64) else tensor.float()


def sample_count(share: Share) -> int:
    return share.rows.batch.size if isinstance(share, Sliced) else share[0].shape[0]


def outer_products(share: Outer) -> torch.Tensor:
    """Of shape (samples, height, width)."""
    left, right = widened(share.left), widened(share.right)
    is_thin = right.shape[2] < min(left.shape[2], 64)  # as in LoRA: BLAS is several times as fast with it first
    return torch.bmm(right.mT, left).mT if is_thin else torch.bmm(left.mT, right)


def expanded(share: Share, start: int, stop: int) -> torch.Tensor:
    """Those samples' shares, each flattened."""
    if isinstance(share, Dense):
        values = widened(share.values[start:stop])
    elif isinstance(share, Sliced):
        values = widened(torch.stack([share.rows.only(share.grad, sample) for sample in range(start, stop)]))
    elif isinstance(share, Outer):
        values = outer_products(Outer(share.left[start:stop], share.right[start:stop]))
    else:
        right = widened(share.right[start:stop])
        values = right.new_zeros(stop - start, share.height, right.shape[2])
        values.scatter_add_(1, share.ids[start:stop, :, None].expand_as(right), right)
    return values.reshape(stop - start, -1)


def reduced(grad: torch.Tensor, rows: Rows | DocumentRows, shape: torch.Size) -> Share:
    """The share of an operand of that shape, which was broadcast to `grad`'s."""
    size, dim = rows.batch.size, rows.dim + len(shape) - grad.ndim
    if (size > 1 or isinstance(rows, DocumentRows)) and dim >= 0 and shape[dim] > 1:
        return Sliced(grad.sum_to_size(shape), rows._replace(dim=dim))
    padded = [1] * (grad.ndim - len(shape)) + list(shape)
    if isinstance(rows, DocumentRows):
        return Dense(rows.summed(widened(grad), padded).reshape(size, *shape))
    return Dense(widened(rows.split(grad)).sum_to_size(size, *padded).reshape(size, *shape))
