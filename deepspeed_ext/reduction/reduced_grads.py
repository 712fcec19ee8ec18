"""The window's reduced gradients, in the buffers where the optimizer will look for them.

Note [The clipping factor]
Clipping by the norm only changes `factor`, which the update applies. A rank may clip while another still reads its
shard alone, so the stores stay as they are, and each reader counts its own factor in with the loss scale. They are
multiplied only at a point that all ranks have come to: ahead of an edit, a further reduction or a new norm.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._torch import is_sole_owner, multiply_each, stretch_of
from ..comm.context import CommContext
from .bucket import Bucket
from .layout import ShardLayout


class Stores:
    """A *store* is a whole gradient if that is replicated; else this rank's part, padded where chunks are equal."""

    is_short_lived = False
    keeps_strides = True  # a whole store has its parameter's, or else is contiguous

    def __init__(self) -> None:
        self.stores: dict[ShardLayout, torch.Tensor] = {}

    def allocate(self) -> None:
        """Fill `stores`, if they are missing. A replicated gradient that is left out gets one when it needs it."""


class ReducedGrads:
    """Owns the contents of the stores, and knows which of them hold something of this window."""

    def __init__(self, comm: CommContext, storage: Stores) -> None:
        self._comm, self._storage, self._stores = comm, storage, storage.stores
        self._filled: set[ShardLayout] = set()
        self.used = 0  # a bit set, alike on all ranks: those that some rank has given a gradient. The others are zero.
        self.factor = 1.0  # see Note [The clipping factor]
        self.clippings = 0  # in this window
        self.is_clipped = False  # since the last pass
        self.clipped_norm: float | None = None  # what that has left, unless someone has been handed a store since
        self.is_exposed = False  # the program has had a way to write to a store on one rank alone
        self._downloads: Any = None  # an event after the last copy to stores on the host
        # Taken on the device on the way there. None once someone else may have written to a store.
        self._squares: dict[ShardLayout, torch.Tensor] | None = {}

    def hand_out(self) -> None:
        """Before the host touches the stores, which may be offloaded."""
        self._squares = self.clipped_norm = None
        self._await_downloads()

    @torch.no_grad()
    def apply_factor(self) -> None:
        if self.factor == 1:
            return
        self._await_downloads()
        if stores := [self._stores[layout] for layout in self._filled if layout in self._stores]:
            multiply_each(stores, self.factor)
        self.factor, self._squares = 1.0, None

    def is_used(self, layout: ShardLayout) -> bool:
        return bool(self.used >> layout.index & 1)

    def set_used(self, layouts: Iterable[ShardLayout], is_used: bool = True) -> None:
        bits = sum({layout.bit for layout in layouts})
        self.used = self.used | bits if is_used else self.used & ~bits

    def for_reading(self) -> dict[ShardLayout, torch.Tensor]:
        """All stores."""
        self._await_downloads()
        return self._stores

    def filled_of(self, layouts: Iterable[ShardLayout]) -> list[ShardLayout]:
        return list(filter(self._filled.__contains__, layouts))

    def known_squares(self, layouts: Iterable[ShardLayout]) -> torch.Tensor | None:
        """Each filled store's sum of squares, if that spares the host a pass over offloaded ones."""
        if not self._squares:
            return None
        zero = torch.zeros(1, dtype=torch.float64, device=self._comm.device)
        return torch.stack([self._squares.get(layout, zero) for layout in layouts if layout in self._filled])

    def get(self, layout: ShardLayout) -> torch.Tensor | None:
        self.hand_out()
        return self._stores[layout] if layout in self._filled else None

    def filled(self, layouts: Iterable[ShardLayout]) -> dict[ShardLayout, torch.Tensor]:
        self.hand_out()
        return {layout: self._stores[layout] for layout in layouts if layout in self._filled}

    def own_part(self, layout: ShardLayout) -> torch.Tensor:
        """This rank's elements, for reading."""
        numel, store = layout.stop - layout.start, self.get(layout)
        if store is None:
            return torch.zeros(numel, dtype=torch.float32, device=self._comm.device)
        if layout.replicated:
            return store.reshape(-1)[layout.start : layout.stop]
        return store if store.numel() == numel else store[:numel]

    def peek(self, layout: ShardLayout) -> torch.Tensor | None:
        """This rank's elements of a sharded gradient, for another thread."""
        store = self._stores.get(layout)
        return None if store is None else store[: layout.stop - layout.start if layout in self._filled else 0]

    def is_empty(self) -> bool:
        return not self._filled

    def is_in(self, layout: ShardLayout, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and self._stores.get(layout) is tensor

    def idle_whole(self, layout: ShardLayout) -> torch.Tensor | None:
        """A whole store that can hold the local sum until the reduction."""
        return self._stores.get(layout) if layout.replicated and layout not in self._filled else None

    def put(self, layout: ShardLayout, whole: torch.Tensor | None) -> None:
        """Exchange the store of a replicated gradient."""
        self.clipped_norm = None
        if whole is None:
            self._stores.pop(layout, None)
            self._filled.discard(layout)
            self.set_used([layout], False)
        else:
            self._stores[layout] = whole
            self._filled.add(layout)

    def provide(self, layouts: Sequence[ShardLayout], spent: Sequence[torch.Tensor | None] = ()) -> None:
        """See that all have stores. A replicated gradient's `spent` local sum can serve."""
        self._storage.allocate()
        keeps_strides = self._storage.keeps_strides
        for layout, local in itertools.zip_longest(layouts, spent) if layouts and layouts[0].replicated else ():
            if layout in self._stores:
                continue
            is_fit = local is not None and (keeps_strides or local.is_contiguous())
            if local is None or not is_fit or local.dtype != layout.accum_dtype or not is_sole_owner(local):
                form = torch.preserve_format if keeps_strides else torch.contiguous_format
                local = torch.empty_like(layout.param, dtype=layout.accum_dtype, memory_format=form)
            self._stores[layout] = local

    def fill_missing(self, layouts: Iterable[ShardLayout]) -> None:
        """The store of a parameter that no rank used reads as zeros."""
        self._storage.allocate()
        stores, filled = self._stores, self._filled
        if len(filled) == len(self._stores) > 0 and not next(iter(stores)).replicated:
            return
        missing = [each for each in layouts if each not in filled and (each in stores or each.param.requires_grad)]
        self.provide(missing)
        for layout in missing:
            stores[layout].zero_()
        filled.update(missing)

    def add(self, bucket: Bucket, flat: torch.Tensor, scale: float, row: torch.Tensor | None = None) -> None:
        """Add the reduced `flat` to the stores; copy it to those that hold nothing of this window yet.

        `row` is this rank's row of it, if the caller has that.
        """
        self.clipped_norm = None
        stretches = [(0, bucket.numel, bucket.layouts)] if bucket.replicated else bucket.own_stretches
        rows = bucket.rows if bucket.replicated else 1
        for start, stop, layouts in stretches:
            if flat.is_cpu or not any(self._stores[layout].is_cpu for layout in layouts):
                self._unflatten(stretch_of(flat, start, stop - start) if row is None else row, layouts, rows, scale)
                continue
            for layout in layouts:
                store = self._stores[layout]
                part, start = flat[start : start + store.numel()], start + store.numel()
                if store.device == flat.device:
                    self._unflatten(part, [layout], 1, scale)
                else:
                    self._download(part, layout, scale)
            self._downloads = self._comm.streams.record()
        self._filled.update(bucket.layouts)

    def forget(self, layouts: Iterable[ShardLayout]) -> None:
        self.hand_out()
        self._filled.difference_update(layouts)
        self._squares = None if self._filled else {}

    def clear(self) -> None:
        self.factor, self.is_clipped, self.clippings, self.used = 1.0, False, 0, 0
        self.hand_out()
        self._filled.clear()
        self._squares = {}

    def _await_downloads(self) -> None:
        if self._downloads is not None and not self._downloads.query():
            self._downloads.synchronize()
        self._downloads = None

    def _unflatten(self, flat: torch.Tensor, layouts: list[ShardLayout], rows: int, scale: float) -> None:
        stores, self._squares = list(map(self._stores.__getitem__, layouts)), None
        if accumulate := not self._filled.isdisjoint(layouts):
            for layout in itertools.filterfalse(self._filled.__contains__, layouts):
                self._stores[layout].zero_()
        self._comm.kernels.unflatten(flat, stores, rows, scale, accumulate)

    def _download(self, part: torch.Tensor, layout: ShardLayout, scale: float) -> None:
        """The device casts and adds, a piece at a time, so that the host neither works nor waits."""
        store, accumulate = self._stores[layout], layout in self._filled
        squares = torch.zeros(1, dtype=torch.float64, device=part.device)
        if self._squares is not None:
            self._squares[layout] = squares
        piece = max(self._comm.bucket_size // 2, 1 << 16)
        for source, target in zip(part.split(piece), store.split(piece), strict=True):
            staged = torch.empty_like(target, device=part.device)
            if accumulate:
                staged.copy_(target, non_blocking=True)
            self._comm.kernels.transfer([source], [staged], scale, accumulate, squares)
            target.copy_(staged, non_blocking=True)
