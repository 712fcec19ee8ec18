"""Where the samples lie in a tensor.

The mark is on the storage, in bytes. So every view is right with no rule of its own, and the mark outlives `detach`,
a checkpoint's saved inputs, and writes through a slice. A tensor with no mark is the same for all samples.
"""

import functools
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

_MOST_INPUTS = 16  # of one storage: batches are often slices of a whole data set


class Owner:
    """Stands for one capture. Those that are open at the same time have different slots, and so different marks."""

    def __init__(self, slot: int) -> None:
        self.key, self.input_key = f"sample_rows_{slot}", f"input_rows_{slot}"


@dataclass(eq=False)
class Batch:
    """The samples of one forward pass."""

    size: int
    number: int
    owner: Owner  # marks from an earlier capture count for nothing
    nodes: range = range(0)  # autograd's sequence numbers
    hidden_uses: Counter[str] = field(default_factory=Counter)  # of each weight under no_grad: a reentrant checkpoint
    has_hidden_part: bool = False


class Rows(NamedTuple):
    """Index `i` along `dim` belongs to sample `i // run % batch.size`."""

    batch: Batch
    dim: int
    run: int

    def split(self, tensor: torch.Tensor) -> torch.Tensor:
        """With the samples as a new first dimension."""
        size, dim = self.batch.size, self.dim
        if size == 1:
            return tensor.unsqueeze(0)
        return tensor.unflatten(dim, (-1, size, self.run)).movedim(dim + 1, 0).flatten(dim + 1, dim + 2)

    def tokens(self, tensor: torch.Tensor, width: int) -> torch.Tensor:
        """As (samples, tokens, width)."""
        size = self.batch.size
        if self.dim or tensor.shape[0] != size * self.run:
            tensor = self.split(tensor)
        return tensor.reshape(size, -1, width)

    def only(self, tensor: torch.Tensor, sample: int) -> torch.Tensor:
        """With zeros for the other samples."""
        owners = torch.arange(tensor.shape[self.dim], device=tensor.device) // self.run % self.batch.size
        return tensor.where((owners == sample).view(-1, *[1] * (tensor.ndim - self.dim - 1)), 0)

    def reshaped(self, shape: torch.Size, new_shape: torch.Size) -> "Rows | None":
        stride = shape[self.dim + 1 :].numel() * self.run
        strides = tuple(new_shape[dim + 1 :].numel() for dim in range(len(new_shape)))
        place = _locate(new_shape, strides, 1, 0, stride, self.batch.size)
        return place and Rows(self.batch, *place)


class Scattered(NamedTuple):
    """Picked from the samples or reordered, as tokens that are routed to an expert are."""

    batch: Batch
    is_picked: bool = False  # by an index, and nothing can have put it back since


class Mixed(NamedTuple):
    """Computed from several samples, as a mean over the batch is."""

    batch: Batch


Layout: TypeAlias = Rows | Scattered | Mixed


class _Strided(NamedTuple):
    batch: Batch
    origin: int
    stride: int


def layout_of(tensor: torch.Tensor, owner: Owner, with_inputs: bool) -> Layout | None:
    """Inputs count only inside the model: outside, they may as well be the next pass's."""
    try:
        marks = tensor.untyped_storage().__dict__
    except RuntimeError:  # sparse, or wrapped by torch.func
        return None
    if not marks:
        return None
    unmatched = None
    for mark in marks.get(owner.input_key, ()) if with_inputs else ():
        if mark.batch.owner is owner:
            offset = tensor.storage_offset() * tensor.itemsize - mark.origin
            layout = _read(mark, tensor)
            if 0 <= offset < mark.stride * mark.batch.size and type(layout) is Rows:
                return layout
            unmatched = Scattered(mark.batch)
    mark = marks.get(owner.key)
    if mark is None or mark.batch.owner is not owner:
        return unmatched
    return _read(mark, tensor) if type(mark) is _Strided else mark


def mark(tensor: torch.Tensor, layout: Layout, in_place: bool = False) -> None:
    try:
        marks = tensor.untyped_storage().__dict__
    except RuntimeError:
        return
    new: Any = layout
    key = layout.batch.owner.key
    if type(layout) is Rows:
        new = _Strided(layout.batch, 0, tensor.stride(layout.dim) * layout.run * tensor.itemsize)
        if in_place and _read(new, tensor) != layout:  # a slice that is out of step with the rest
            new = Scattered(layout.batch)
    elif in_place and type(layout) is Scattered and key in marks and marks[key].batch is layout.batch:
        return  # as when experts' results are put back where their tokens came from
    marks[key] = new


def mark_input(tensor: torch.Tensor, batch: Batch) -> bool:
    """Returns whether the tensor's rows can be told apart in memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    new = _Strided(batch, int(tensor.storage_offset()) * tensor.itemsize, max(tensor.stride(0), 1) * tensor.itemsize)
    if _read(new, tensor) != Rows(batch, 0, 1):
        return False
    marks, key = tensor.untyped_storage().__dict__, batch.owner.input_key
    marks[key] = (new, *marks.get(key, ())[: _MOST_INPUTS - 1])
    return True


def _read(mark: _Strided, tensor: torch.Tensor) -> Layout:
    batch, itemsize = mark.batch, tensor.itemsize
    if batch.size == 1:
        return Rows(batch, 0, 1) if tensor.ndim else Mixed(batch)
    offset = tensor.storage_offset() * itemsize - mark.origin
    place = _locate(tensor.shape, tensor.stride(), itemsize, offset, mark.stride, batch.size)
    return Rows(batch, *place) if place else Scattered(batch)


@functools.lru_cache(4096)
def _locate(
    shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, offset: int, stride: int, size: int
) -> tuple[int, int] | None:
    """The dimension and run, if byte `b` belongs to sample `b // stride % size` and one dimension alone tells which."""
    if stride <= 0 or 0 in shape:
        return None
    period, place = stride * size, None
    reach = offset % period  # how far into sample 0 the other dimensions go
    for dim, (length, step) in enumerate(zip(shape, strides, strict=True)):
        step *= itemsize
        if length == 1 or step % period == 0:
            continue
        if place is None and stride % step == 0 and length * step % period == 0:
            place, length = (dim, stride // step), stride // step
        reach += (length - 1) * step
    return place if reach < stride else None
