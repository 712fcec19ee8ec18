"""Gets the values of a window's gradients, in batches of bounded size, once the ranks have agreed on a request."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from ..reduction.bucket import Bucket, fill_buckets
from ..reduction.gather import gather_buckets, holders_of, read_alone, start_gather
from ..reduction.layout import ShardLayout
from .param_index import Named
from .statistics import combine, join_rows, measure
from .window import Window


class Request(NamedTuple):
    """A call that all ranks have agreed on, or a read of reduced gradients that this rank makes alone."""

    params: Named
    layouts: dict[str, ShardLayout]  # frozen and empty parameters have none
    unsynced: bool  # some rank holds unreduced gradients
    details: list[Any]
    is_alone: bool = False


class WindowValues:
    """It checks nothing, and has no state of its own."""

    def __init__(self, window: Window) -> None:
        self._window, self._comm, self._reducer = window, window.comm, window.reducer
        # A batch is in memory twice while it is unflattened, and the caller may still hold some of the last one.
        self._batch_size = max(min(self._comm.bucket_size // 4, 1 << 26), 1)

    def buckets(self, request: Request) -> Iterator[tuple[Bucket, list[str]]]:
        name_of = {layout: name for name, layout in request.layouts.items()}
        for bucket in fill_buckets(name_of, self._batch_size):
            yield bucket, [name_of[layout] for layout in bucket.layouts]

    def parts(self, layouts: list[ShardLayout], unsynced: bool) -> list[torch.Tensor]:
        """This rank's, in fp32 on the training device, and still loss-scaled."""
        parts: dict[ShardLayout, torch.Tensor] = {}
        for bucket in fill_buckets(layouts, self._batch_size):
            parts.update(zip(bucket.layouts, self._reducer.own_parts(bucket, unsynced), strict=True))
        return [parts[layout].to(self._comm.device, torch.float32) for layout in layouts]

    def unscaled(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = torch.empty(tensor.shape, dtype=torch.float32, device=self._comm.device)
        scale = 1 / self._window.scale()
        self._comm.kernels.transfer([tensor.to(copy.device)], [copy], scale, False, None)
        return copy

    def measure(self, request: Request, detailed: bool) -> dict[str, list[float]]:
        layouts = list(request.layouts.values())
        if not layouts:
            return {}
        if request.is_alone:
            return dict(zip(request.layouts, self._measure_alone(layouts), strict=True))
        if request.unsynced:
            buckets = fill_buckets(layouts, self._batch_size)
            layouts = [layout for bucket in buckets for layout in bucket.layouts]
            table = torch.cat(
                [measure(self._reducer.own_parts(bucket, True), self._comm, detailed) for bucket in buckets]
            )
        else:
            table = measure(list(map(self._reducer.reduced.own_part, layouts)), self._comm, detailed)
        rows = dict(zip(layouts, combine(layouts, table).tolist(), strict=True))
        return {name: rows[layout] for name, layout in request.layouts.items()}

    def _measure_alone(self, layouts: list[ShardLayout]) -> list[list[float]]:
        """Each rank measures its own parts, so only the figures travel."""
        reduced, shard_server = self._reducer.reduced, self._comm.rank_sync.presence.shard_server
        own = [reduced.get(each) if each.replicated else reduced.own_part(each) for each in layouts]
        parts = [reduced.own_part(each) if part is None else part for each, part in zip(layouts, own, strict=True)]
        table = measure(parts, self._comm, detailed=True).tolist()
        rows = {each.index: [row] for each, row in zip(layouts, table, strict=True)}
        sharded = {each.index: each for each in layouts if not each.replicated}
        shard_server.keep(self._reducer.served, sharded)
        for index, theirs in shard_server.summaries(self._reducer.served, holders_of(sharded)):
            rows[index] += theirs
        return [join_rows(torch.tensor(each, dtype=torch.float64, device="cpu")).tolist() for each in rows.values()]

    @torch.no_grad()
    def gather_alone(self, layouts: list[ShardLayout]) -> dict[ShardLayout, torch.Tensor]:
        sharded = {each.index: each for each in layouts if not each.replicated}
        own = list(map(self._reducer.reduced.own_part, sharded.values()))
        wholes = read_alone(sharded, own, self._reducer.served, self._comm.rank_sync, self._comm.device, torch.float32)
        found = self.gather([each for each in layouts if each.replicated], False, lambda ranks: None)
        scale = 1 / self._window.scale()
        return found | {each: whole.mul_(scale) for each, whole in zip(sharded.values(), wholes, strict=True)}

    def batches(self, request: Request) -> Iterator[Named]:
        batch: Named = {}
        numel = 0
        for name, param in request.params.items():
            size = request.layouts[name].numel if name in request.layouts else 0
            if numel and numel + size > self._batch_size:
                yield batch
                batch, numel = {}, 0
            batch[name] = param
            numel += size
        yield batch

    @torch.no_grad()
    def gather(
        self, layouts: list[ShardLayout], unsynced: bool, reader_among: Callable[[list[int]], int | None]
    ) -> dict[ShardLayout, torch.Tensor]:
        device, scale = self._comm.device, 1 / self._window.scale()
        kernels = self._comm.kernels
        if layouts and not unsynced and all(layout.replicated for layout in layouts):
            copies = [torch.empty(layout.shape, dtype=torch.float32, device=device) for layout in layouts]
            filled = self._reducer.reduced.filled(layouts)
            stores = [filled[each] if each in filled else copies[0].new_zeros(each.shape) for each in layouts]
            kernels.transfer(stores, copies, scale, False, None)
            return dict(zip(layouts, copies, strict=True))
        started = []
        for bucket in gather_buckets(layouts, self._batch_size, device):
            ranks, reader = bucket.group.ranks, reader_among(bucket.group.ranks)
            # A group without the reader gathers too, so that all ranks count the same collectives.
            only_to = None if reader is None else ranks.index(reader) if reader in ranks else 0
            flat = torch.empty(bucket.numel, dtype=torch.float32, device=device)
            parts = self._reducer.own_parts(bucket, unsynced)
            started.append((bucket, start_gather(bucket, parts, flat, kernels, scale, only_to)))
        return {
            layout: whole for bucket, finish in started for layout, whole in zip(bucket.layouts, finish(), strict=True)
        }
