"""Where the samples lie in a tensor.

The mark is on the storage, in bytes. So every view is right with no rule of its own, and the mark outlives `detach`,
a checkpoint's saved inputs, and writes through a slice. A tensor with no mark is the same for all samples.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import torch

SHARED, MIXED = -1, -2  # in place of a sample's number
_MOST_INPUTS = 16  # of one storage: batches are often slices of a whole data set


class NotAvailable(Exception):
    """What a sample's share needs cannot be had in backward."""


class Owner:
    """Stands for one capture. Those that are open at the same time have different slots, and so different marks."""

    def __init__(self, slot: int) -> None:
        self.key, self.input_key = f"sample_rows_{slot}", f"input_rows_{slot}"
        self.recomputed: Batch | None = None  # the one whose checkpoint backward has reached


@dataclass(eq=False)
class Batch:
    """The samples of one forward pass."""

    size: int
    number: int
    owner: Owner  # marks from an earlier capture count for nothing
    nodes: range = range(0)  # autograd's sequence numbers
    hidden_uses: Counter[str] = field(default_factory=Counter)  # of each weight under no_grad: a reentrant checkpoint
    has_hidden_part: bool = False
    documents: Any = None  # if these are the positions of packed rows. See Note [Documents].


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
        size, shape = self.batch.size, tensor.shape
        if not self.dim and len(shape) == 3 and shape[::2] == (size, width):
            return tensor
        if self.dim or shape[0] != size * self.run:
            tensor = self.split(tensor)
        return tensor.reshape(size, -1, width)

    def only(self, tensor: torch.Tensor, sample: int) -> torch.Tensor:
        """With zeros for the other samples."""
        return tensor.where(self.owners(tensor.shape, tensor.device) == sample, 0)

    def owners(self, shape: torch.Size, device: torch.device) -> torch.Tensor:
        """Each element's sample, in a tensor that broadcasts to `shape`."""
        owners = torch.arange(shape[self.dim], device=device) // self.run % self.batch.size
        return owners.view([len(owners) if dim == self.dim else 1 for dim in range(len(shape))])

    def reshaped(self, shape: torch.Size, new_shape: torch.Size) -> "Rows | None":
        stride = shape[self.dim + 1 :].numel() * self.run
        strides = tuple(new_shape[dim + 1 :].numel() for dim in range(len(new_shape)))
        place = _locate(new_shape, strides, 1, 0, stride, self.batch.size)
        return place and Rows(self.batch, *place)


class Scattered(NamedTuple):
    """Picked from the samples or reordered, as tokens that are routed to an expert are."""

    batch: Batch
    mark: "_Strided | _Table | None" = None  # which tells each element's sample. Outside the model there is none.


class Mixed(NamedTuple):
    """Computed from several samples, as a mean over the batch is."""

    batch: Batch
    is_pairwise: bool = False  # one number for each two samples, as a contrastive loss begins with


Layout: TypeAlias = Rows | Scattered | Mixed


class _Strided(NamedTuple):
    batch: Batch
    origin: int
    stride: int


class _Table(NamedTuple):
    """Byte `b` belongs to `owners[b // stride]`."""

    batch: Batch
    stride: int
    owners: torch.Tensor


def layout_of(tensor: torch.Tensor, owner: Owner, with_inputs: bool) -> Layout | None:
    """Inputs count only inside the model: outside, they may as well be the next pass's."""
    try:
        marks = tensor.untyped_storage().__dict__
    except RuntimeError:  # sparse, or wrapped by torch.func
        return None
    if not marks:
        return None
    unmatched: Scattered | None = None
    inputs = marks.get(owner.input_key, ()) if with_inputs else ()
    if owner.recomputed is not None:  # several forward passes may have had this input
        inputs = sorted(inputs, key=lambda mark: mark.batch is not owner.recomputed)
    for mark in inputs:
        if mark.batch.owner is owner:
            offset = tensor.storage_offset() * tensor.itemsize - mark.origin
            layout = _read(mark, tensor)
            is_inside = 0 <= offset < mark.stride * mark.batch.size
            if is_inside and type(layout) is Rows:
                return layout
            unmatched = (
                unmatched if unmatched and unmatched.mark else Scattered(mark.batch, mark if is_inside else None)
            )
    mark = marks.get(owner.key)
    if mark is None or mark.batch.owner is not owner:
        return unmatched
    if type(mark) is _Table:
        return Scattered(mark.batch, mark)
    return _read(mark, tensor) if type(mark) is _Strided else mark


def signature(values: Iterable[Any], owner: Owner) -> tuple[Any, ...]:
    """Equal for arguments that have the same layouts. Raises `NotAvailable` where it would take more to tell."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            marks = value.untyped_storage().__dict__
            if owner.input_key in marks or ((own := marks.get(owner.key)) and type(own) is not _Strided):
                raise NotAvailable
            found.append((own, value.shape, value.stride(), value.dtype, own and value.storage_offset()))
        else:
            found.append(signature(value, owner) if isinstance(value, (tuple, list)) else value)
    return tuple(found)


def mark(tensor: torch.Tensor, layout: Layout, in_place: bool = False) -> bool:
    """Returns whether the tensor has a storage that can be marked."""
    try:
        marks = tensor.untyped_storage().__dict__
    except RuntimeError:
        return False
    new: Any = layout
    key = layout.batch.owner.key
    if type(layout) is Rows:
        new = _Strided(layout.batch, 0, tensor.stride(layout.dim) * layout.run * tensor.itemsize)
        if in_place and layout.batch.size > 1:
            old = marks.get(key, new)
            is_part = old.batch is layout.batch and old != new and tensor.nbytes < tensor.untyped_storage().nbytes()
            if is_part or _read(new, tensor) != layout:  # a slice that is out of step with the rest
                return mark_elements(tensor, layout.owners(tensor.shape, tensor.device), layout.batch)
    marks[key] = new
    return True


def mark_elements(tensor: torch.Tensor, owners: torch.Tensor, batch: Batch) -> bool:
    """Like `mark`, with each element's sample. The rest of the storage keeps what it had."""
    if tensor.layout != torch.strided:
        return False
    storage, key = tensor.untyped_storage(), batch.owner.key
    if tensor.is_contiguous() and tensor.nbytes == storage.nbytes():
        dims = max((dim + 1 for dim, length in enumerate(owners.shape) if length != 1), default=0)
        table = owners.reshape(owners.shape[:dims]).expand(tensor.shape[:dims]).flatten()
        new = _Table(batch, max(tensor.shape[dims:].numel(), 1) * tensor.itemsize, table)
    else:
        whole = tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
        old = layout_of(whole, batch.owner, with_inputs=False)
        table = (owners_of(whole, old) if old else owners.new_full((), SHARED)).expand(whole.shape).clone()
        table.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).copy_(owners)
        new = _Table(batch, tensor.itemsize, table)
    storage.__dict__[key] = new
    return True


def owners_of(tensor: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Each element's sample, in a tensor that broadcasts to this one's shape."""
    if isinstance(layout, Rows):
        return layout.owners(tensor.shape, tensor.device)
    source = layout.mark if isinstance(layout, Scattered) else None
    if source is None or not tensor.numel():
        return torch.full([1] * tensor.ndim, SHARED if source else MIXED, device=tensor.device)
    steps = {dim: tensor.stride(dim) * tensor.itemsize for dim in range(tensor.ndim) if tensor.shape[dim] > 1}
    offset = int(tensor.storage_offset()) * tensor.itemsize - (source.origin if isinstance(source, _Strided) else 0)
    reach = offset % source.stride + sum((tensor.shape[d] - 1) * s for d, s in steps.items() if s % source.stride)
    places = torch.full([1] * tensor.ndim, offset, device=tensor.device)
    for dim, step in steps.items():
        if step and (reach >= source.stride or step % source.stride == 0):  # else it stays with one sample
            along = torch.arange(tensor.shape[dim], device=tensor.device) * step
            places = places + along.view(-1, *[1] * (tensor.ndim - dim - 1))
    cells = places // source.stride
    return cells % source.batch.size if isinstance(source, _Strided) else source.owners[cells]


def join(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """The owners of what is computed from both, element by element."""
    either = torch.where(first == SHARED, second, first)
    return torch.where((second == SHARED) | (second == either), either, MIXED)


def mark_input(tensor: torch.Tensor, batch: Batch, dim: int) -> bool:
    """Returns whether the tensor's rows can be told apart in memory."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return False
    new = _Strided(batch, int(tensor.storage_offset()) * tensor.itemsize, max(tensor.stride(dim), 1) * tensor.itemsize)
    if _read(new, tensor) != Rows(batch, dim, 1):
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
    return Rows(batch, *place) if place else Scattered(batch, mark)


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
