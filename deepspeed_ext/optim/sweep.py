"""One pass over the master weights, a batch at a time, with the model's weights at hand beside them.

Note [Written weights]
Nothing tells us reliably that the program has written to a weight: `.data` bypasses torch's count of writes. So the
update compares values. An element of a weight that is not its rounded master has been written, and replaces the master.
A write that was taken back leaves no trace, and the master keeps its digits.

With offload, each batch's weights come down to the host while the batch before is stepped, and go up again beside the
next. Where the parameters are views of a buffer, the ranks gather the new weights as they become ready.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import copy_each
from ..comm.context import CommContext
from ..comm.group import Run, Wait
from ..ops import adam
from ..ops.adam import Piece, table_of
from .masters import Masters, Part

# A batch of this size dwarfs its overheads. A CPU's is smaller, because its temporaries cost a page fault a page.
_LARGEST_BATCH, _LARGEST_ON_A_CPU = 1 << 24, 1 << 22
_MOST_BROADCASTS = 32  # an instalment of a gather takes one for each rank, and more outlast the step that hides them


class Row(NamedTuple):
    """`numel` of a part's elements, from its `start`-th on."""

    part: Part
    start: int
    numel: int


class Batch(NamedTuple):
    """Rows with their masters on one device. In `table`, row i has gradient i, and the masters are those of `flats`."""

    group: int  # of the optimizer, if the batches keep to one
    flats: list[int]
    rows: list[Row]
    params: list[torch.Tensor]  # of each row
    indices: torch.Tensor  # of each row's layout
    table: torch.Tensor
    reached: int | None  # the flat tensor is through up to here; None is its end
    is_staged: bool  # the model has its weights on another device


Work = Callable[[Batch, list[torch.Tensor], list[torch.Tensor]], None]  # gets the masters and the weights


class Sweep:
    """Owns the batches, and which parameters of a buffer should lie at which address."""

    def __init__(self, masters: Masters, comm: CommContext) -> None:
        self._masters, self._comm = masters, comm
        self.batch_size = min(comm.bucket_size, _LARGEST_BATCH if comm.streams.exist else _LARGEST_ON_A_CPU)
        self._addresses: dict[int, tuple[int, list[torch.Tensor], list[int]]] = {}

    def plan(self, groups: Mapping[torch.Tensor, int], limits: Callable[[int], int | None] | None) -> list[Batch]:
        """For the kernel, batches keep to one group and cut parts where they must.

        With `limits` they are for an optimizer's own step: they have whole parts, also empty ones, and for each flat
        tensor at most so many elements.
        """
        masters, batches = self._masters, list[Batch]()
        for (_, device), flats in itertools.groupby(range(len(masters.flats)), self._kind_of):
            parts = [part for flat in flats for part in masters.parts_in(flat)]
            if parts:
                batches += self._plan_alike(parts, groups, limits, device)
        return batches

    def run(self, batches: Sequence[Batch], work: Work, writes: bool = True) -> None:
        masters, waits = self._masters, []
        staging = _Staging(self._comm, [batch for batch in batches if batch.is_staged], self._views)
        self.return_to_buffers()
        for flat, of_flat in itertools.groupby(batches, lambda batch: batch.flats[0]):
            gathered = 0
            with masters.in_memory(flat, in_turn=True):
                for batch in of_flat:
                    if batch.rows:
                        with self._weights(batch, staging, writes) as weights:
                            work(batch, [masters.flats[number] for number in batch.flats], weights)
                    for start, stop in self._due(batch, gathered) if writes else ():
                        staging.finish()
                        waits.append(self._gather(flat, start, gathered := stop))
        staging.finish()
        for wait in waits:
            wait()

    def take_written(self, batch: Batch, masters: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        """See Note [Written weights]."""
        is_fp32 = all(master.dtype == torch.float32 for master in masters)
        take = self._comm.kernels_for(masters[0].device).take_written if is_fp32 else adam.take_written
        take(batch.table, [master.data for master in masters], weights)

    @staticmethod
    def write(batch: Batch, masters: list[torch.Tensor], weights: list[torch.Tensor]) -> None:
        pieces = [piece for piece in itertools.starmap(Piece, batch.table.tolist()) if piece.numel]
        targets = [_elements(weights[each.weight], each.weight_offset, each.numel) for each in pieces]
        flats = [master.data.view(-1) for master in masters]
        sources = [flats[each.master].narrow(0, each.master_offset, each.numel) for each in pieces]
        if pieces:
            copy_each(targets, [source.view_as(target) for source, target in zip(sources, targets, strict=True)])

    @torch.no_grad()
    def return_to_buffers(self) -> None:
        """Follows `param.data = ...`. No other tensor can have an address inside a buffer, so that tells for sure."""
        for flat, buffer in self._masters.buffers.items():
            parts, base = self._masters.parts_in(flat), buffer.data_ptr()
            if self._addresses.get(flat, (None,))[0] != base:
                addresses = [base + _place_of(part) * buffer.itemsize for part in parts]
                self._addresses[flat] = base, [part.layout.param for part in parts], addresses
            _, params, addresses = self._addresses[flat]
            if list(map(torch.Tensor.data_ptr, params)) == addresses and all(map(torch.Tensor.is_contiguous, params)):
                continue
            moved = [
                (part, param.data.clone())  # which may overlap its place, or another's
                for part, param, address in zip(parts, params, addresses, strict=True)
                if (param.data_ptr() != address or not param.is_contiguous()) and param.shape == part.layout.shape
            ]
            for part, values in moved:
                place = buffer.data.narrow(0, _place_of(part), part.layout.numel)
                part.layout.param.data = place.view(values.shape).copy_(values)

    def _kind_of(self, flat: int) -> tuple[int | None, torch.device]:
        """Flat tensors of one kind can share a batch."""
        masters = self._masters
        parts, device = masters.parts_in(flat), masters.flats[flat].device
        is_apart = flat in masters.on_disk or flat in masters.buffers or any(self._is_staged(p) for p in parts[:1])
        return flat if is_apart else None, device

    def _is_staged(self, part: Part) -> bool:
        weight, _ = self._masters.weight_of(part)
        return ("cpu" if weight is None else weight.device.type) != self._masters.flats[part.flat].device.type

    def _plan_alike(
        self,
        parts: list[Part],
        groups: Mapping[torch.Tensor, int],
        limits: Callable[[int], int | None] | None,
        device: torch.device,
    ) -> Iterator[Batch]:
        first, masters = parts[0], self._masters
        is_staged = self._is_staged(first)
        limit = limits(first.flat) if limits else self.batch_size if is_staged or self._overlaps(first) else None
        rows: list[Row] = []
        room = kind = None
        for part in sorted(parts, key=lambda part: (part.flat, part.offset)):
            if part.layout.param not in groups or not (part.numel or limits):
                continue
            is_on_disk = masters.weight_of(part)[0] is None  # whose swapper may have one buffer only
            own_kind = 0 if limits else groups[part.layout.param], part if is_on_disk else None
            size = part.numel if limits or limit is None else limit
            for start in range(0, part.numel, size) if part.numel else [0]:
                row = Row(part, start, min(size, part.numel - start))
                if rows and (own_kind != kind or (room is not None and row.numel > room)):
                    yield self._batch(rows, kind, part.offset + start if part.flat == first.flat else None, is_staged)
                    rows = []
                room, kind = limit if not rows else room, own_kind
                room = None if room is None else room - row.numel
                rows.append(row)
        last = self._batch(rows, kind, None, is_staged)
        yield last if rows else last._replace(flats=[first.flat])

    def _batch(self, rows: list[Row], kind: Any, reached: int | None, is_staged: bool) -> Batch:
        masters, pieces, staged = self._masters, [], 0
        flats = {flat: number for number, flat in enumerate(dict.fromkeys(row.part.flat for row in rows))}
        for number, (part, start, numel) in enumerate(rows):
            if is_staged:
                weight, staged = (0, staged), staged + numel
            elif part.flat in masters.buffers:
                weight = 0, _place_of(part) + part.layout.start + start
            else:
                weight = number, masters.weight_of(part)[1] + start
            gradient = number, part.layout.start * part.layout.replicated + start
            pieces.append(Piece(numel, flats[part.flat], part.offset + start, *gradient, *weight))
        indices = torch.tensor([row.part.layout.index for row in rows], dtype=torch.int64, device="cpu")
        params = [row.part.layout.param for row in rows]
        return Batch(kind[0] if rows else 0, list(flats), rows, params, indices, table_of(pieces), reached, is_staged)

    @contextlib.contextmanager
    def _weights(self, batch: Batch, staging: "_Staging", writes: bool) -> Iterator[list[torch.Tensor]]:
        masters, (part, start, numel) = self._masters, batch.rows[0]
        if part.flat in masters.buffers and not batch.is_staged:
            yield [masters.buffers[part.flat].data]
        elif masters.weight_of(part)[0] is None:
            with masters.editing_weight(part) as partition:
                if not batch.is_staged:
                    yield [partition] * len(batch.rows)
                    return
                yield [staged := partition[start : start + numel].to(masters.flats[part.flat].device)]
                partition[start : start + numel].copy_(staged)
        elif batch.is_staged:
            with staging.staged(batch, masters.flats[part.flat].device, writes) as staged:
                yield [staged]
        else:
            yield masters.weights_of(batch.params)

    def _views(self, batch: Batch) -> list[torch.Tensor]:
        places = ((self._masters.weight_of(part), start, numel) for part, start, numel in batch.rows)
        return [_elements(weight, first + start, numel).view(-1) for (weight, first), start, numel in places]

    def _overlaps(self, part: Part) -> bool:
        """Whether a buffer is gathered in instalments. On a device the step is too short to hide a gather behind."""
        buffer, group = self._masters.buffers.get(part.flat), part.layout.group
        if buffer is None or group.size == 1:
            return False
        return group.uses_sends(buffer) or (self._is_staged(part) and group.size <= _MOST_BROADCASTS)

    def _due(self, batch: Batch, gathered: int) -> Iterator[tuple[int, int]]:
        """The stretches of each rank's partition that can be gathered now. They are the same on all ranks."""
        flat = batch.flats[0]
        if flat in self._masters.buffers:
            size = self._masters.flats[flat].numel()
            stride = self.batch_size if self._overlaps(self._masters.parts_in(flat)[0]) else size
            for start in range(gathered, size, stride):
                if batch.reached is None or start + stride <= batch.reached:
                    yield start, min(start + stride, size)

    def _gather(self, flat: int, start: int, stop: int) -> Wait:
        group, size = self._masters.parts_in(flat)[0].layout.group, self._masters.flats[flat].numel()
        runs = [Run(rank, rank * size + start, rank * size + stop) for rank in range(group.size)]
        return group.all_gather(self._masters.buffers[flat].data, None if stop - start == size else runs)


class _Staging:
    """Owns the weights that are on their way to the masters' device and back, in one sweep."""

    def __init__(self, comm: CommContext, batches: list[Batch], views: Callable[[Batch], list[torch.Tensor]]) -> None:
        self._streams, self._views = comm.streams, views
        self._next = {id(batch): later for batch, later in itertools.pairwise(filter(lambda b: b.rows, batches))}
        self._downloads: dict[int, tuple[torch.Tensor, Any]] = {}
        self._uploads: list[Wait] = []

    @contextlib.contextmanager
    def staged(self, batch: Batch, device: torch.device, writes: bool) -> Iterator[torch.Tensor]:
        views = self._views(batch)
        sizes = [view.numel() for view in views]
        if device.type != "cpu":  # only the weights are offloaded
            yield (staged := torch.cat([view.to(device, non_blocking=True) for view in views]))
            for view, values in zip(views, staged.split(sizes), strict=True) if writes else ():
                view.copy_(values)
            return
        staged, arrival = self._downloads.pop(id(batch)) if id(batch) in self._downloads else self._download(views)
        if (later := self._next.get(id(batch))) is not None:
            self._downloads[id(later)] = self._download(self._views(later))
        arrival.synchronize()
        yield staged

        def upload() -> None:
            copy_each(views, staged.to(views[0].device, non_blocking=True).split(sizes))

        if writes:
            self._uploads.append(self._streams.run_beside(self._streams.reduce, upload))

    def finish(self) -> None:
        while self._uploads:
            self._uploads.pop()()

    def _download(self, views: list[torch.Tensor]) -> tuple[torch.Tensor, Any]:
        staged = torch.empty(sum(map(len, views)), dtype=views[0].dtype, device="cpu", pin_memory=True)
        events = []

        def download() -> None:
            staged.copy_(torch.cat(views) if len(views) > 1 else views[0], non_blocking=True)
            events.append(self._streams.record())

        self._streams.run_beside(self._streams.pack, download)
        return staged, events[0]


def _place_of(part: Part) -> int:
    """Where the parameter begins in its buffer."""
    assert part.layout.placement is not None
    return part.layout.placement.offset


def _elements(weight: Any, start: int, numel: int) -> torch.Tensor:
    """A view. A weight that is taken whole may have any strides."""
    return weight if numel == weight.numel() else weight.view(-1).narrow(0, start, numel)
