"""The window's reduced gradients, in the buffers where the optimizer will look for them."""

import itertools
from collections.abc import Iterable, Sequence

import torch

from .._torch import is_sole_owner
from ..comm.context import CommContext
from .bucket import Bucket
from .layout import ShardLayout


class Stores:
    """A *store* is a whole gradient if that is replicated; else this rank's part, padded where chunks are equal."""

    is_short_lived = False

    def __init__(self) -> None:
        self.stores: dict[ShardLayout, torch.Tensor] = {}

    def allocate(self) -> None:
        """Fill `stores`, if they are missing. A replicated gradient that is left out gets one when it needs it."""


class ReducedGrads:
    """Owns the contents of the stores, and knows which of them hold something of this window."""

    def __init__(self, comm: CommContext, storage: Stores) -> None:
        self._comm, self._storage, self._stores = comm, storage, storage.stores
        self._filled: set[ShardLayout] = set()

    def get(self, layout: ShardLayout) -> torch.Tensor | None:
        return self._stores[layout] if layout in self._filled else None

    def filled(self, layouts: Iterable[ShardLayout]) -> dict[ShardLayout, torch.Tensor]:
        return {layout: self._stores[layout] for layout in layouts if layout in self._filled}

    def own_part(self, layout: ShardLayout) -> torch.Tensor:
        """This rank's elements, for reading."""
        numel, store = layout.stop - layout.start, self.get(layout)
        if store is None:
            return torch.zeros(numel, dtype=torch.float32, device=self._comm.device)
        if layout.replicated:
            return store.reshape(-1)[layout.start : layout.stop]
        return store if store.numel() == numel else store[:numel]

    def is_empty(self) -> bool:
        return not self._filled

    def is_in(self, layout: ShardLayout, tensor: torch.Tensor | None) -> bool:
        return tensor is not None and self._stores.get(layout) is tensor

    def idle_whole(self, layout: ShardLayout) -> torch.Tensor | None:
        """A whole store that can hold the local sum until the reduction."""
        return self._stores.get(layout) if layout.replicated and layout not in self._filled else None

    def put(self, layout: ShardLayout, whole: torch.Tensor | None) -> None:
        """Exchange the store of a replicated gradient."""
        if whole is None:
            self._stores.pop(layout, None)
            self._filled.discard(layout)
        else:
            self._stores[layout] = whole
            self._filled.add(layout)

    def provide(self, layouts: Sequence[ShardLayout], spent: Sequence[torch.Tensor | None] = ()) -> None:
        """See that all have stores. A replicated gradient's `spent` local sum can serve."""
        self._storage.allocate()
        for layout, local in itertools.zip_longest(layouts, spent):
            if layout in self._stores:
                continue
            if local is None or local.dtype != layout.accum_dtype or not is_sole_owner(local):
                local = torch.empty_like(layout.param, dtype=layout.accum_dtype)
            self._stores[layout] = local

    def fill_missing(self, layouts: Iterable[ShardLayout]) -> None:
        """A parameter that no rank used has a gradient of zeros."""
        self._storage.allocate()
        stores, filled = self._stores, self._filled
        missing = [each for each in layouts if each not in filled and (each in stores or each.param.requires_grad)]
        self.provide(missing)
        for layout in missing:
            stores[layout].zero_()
        filled.update(missing)

    def add(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        """Add the reduced `flat` to the stores; copy it to those that hold nothing of this window yet."""
        stretches = [(0, bucket.numel, bucket.layouts)] if bucket.replicated else bucket.own_stretches
        rows, kernels_for = bucket.rows if bucket.replicated else 1, self._comm.kernels_for
        for start, stop, layouts in stretches:
            stores = [self._stores[layout] for layout in layouts]
            fresh = [store for layout, store in zip(layouts, stores, strict=True) if layout not in self._filled]
            accumulate = len(fresh) < len(stores)
            for store in fresh if accumulate else ():
                store.zero_()
            if all(store.device == flat.device for store in stores):
                kernels_for(flat.device).unflatten(flat[start:stop], stores, rows, scale, accumulate)
                continue
            for device, neighbours in itertools.groupby(stores, key=lambda store: store.device):  # offloaded
                targets = list(neighbours)
                stop = start + sum(store.numel() for store in targets)
                kernels_for(device).unflatten(_copy_to(flat[start:stop], device), targets, 1, scale, accumulate)
                start = stop
        self._filled.update(bucket.layouts)

    def forget(self, layouts: Iterable[ShardLayout]) -> None:
        self._filled.difference_update(layouts)


def _copy_to(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    if tensor.device == device:
        return tensor
    return torch.empty_like(tensor, device=device, pin_memory=device.type == "cpu").copy_(tensor)
