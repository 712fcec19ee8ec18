"""The reverse of a reduction: from each rank's parts to whole tensors."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from .._torch import empty_each, new_empty
from ..comm.rank_sync import RankSync
from ..comm.shard_server import ServedShards
from ..ops.kernels import Kernels
from .bucket import Bucket, fill_buckets
from .layout import ShardLayout

ELEMENTS_PER_HOP = 1 << 19  # what a link between accelerators carries while a ring passes one rank
_HOPS_ON_THE_HOST = 128  # the host spends as long on starting a gather and waiting for it


def worth_a_collective(ranks: int, device: torch.device) -> int:
    """The elements that take as long to move as a collective takes to start. A ring's latency grows with the ranks."""
    return 1 << 17 if device.type == "cpu" else max(ranks, _HOPS_ON_THE_HOST) * ELEMENTS_PER_HOP


def gather_buckets(layouts: Sequence[ShardLayout], capacity: int, device: torch.device) -> list[Bucket]:
    """A tensor with a bucket to itself is received in place. That beats sharing a collective once it is large."""
    large = worth_a_collective(layouts[0].group.size, device) if layouts else 0
    alone = [Bucket([layout]) for layout in layouts if layout.numel >= large]
    return fill_buckets([layout for layout in layouts if layout.numel < large], capacity) + alone


def start_gather(
    bucket: Bucket,
    parts: list[torch.Tensor],
    flat: torch.Tensor,
    kernels: Kernels,
    scale: float = 1.0,
    only_to: int | None = None,
    are_padded: bool = False,
) -> Callable[..., list[torch.Tensor]]:
    """`parts` are this rank's, all padded or none. The result waits, and returns the wholes or fills the given ones."""
    if not flat.is_cpu:
        parts = [part.to(flat.device, non_blocking=True) if part.is_cpu else part for part in parts]
    if bucket.runs is None and (are_padded or sum(map(torch.Tensor.numel, parts)) == bucket.row_length):
        kernels.flatten(parts, row := bucket.group.own_row(flat), 1, scale, None)
        return gather_rest(bucket, flat, kernels, only_to, row)
    kernels.transfer(parts, bucket.own_parts(flat), scale, False, None)
    return gather_rest(bucket, flat, kernels, only_to)


def gather_rest(
    bucket: Bucket, flat: torch.Tensor, kernels: Kernels, only_to: int | None = None, row: torch.Tensor | None = None
) -> Callable[..., list[torch.Tensor]]:
    """As `start_gather`, for a `flat` that holds this rank's parts already."""
    wait = bucket.group.all_gather(flat, bucket.runs, only_to, row)

    def finish(wholes: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        wait()
        if wholes is None:
            if len(bucket.layouts) == 1:
                return [flat[: bucket.layouts[0].numel].view(bucket.layouts[0].shape)]
            wholes = empty_each(bucket.forms, flat.dtype, flat.device)
        if len(wholes) > 1:
            kernels.unflatten(flat, wholes, bucket.rows, 1.0, False)
        else:
            wholes[0].copy_(flat[: wholes[0].numel()].view_as(wholes[0]))
        return wholes

    return finish


def gather_one(layout: ShardLayout, own: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A new whole tensor of any dtype, from this rank's elements."""
    flat = new_empty(own.dtype, device, [(bucket := Bucket([layout])).numel])
    flat[layout.start : layout.stop].copy_(own[: layout.stop - layout.start])
    layout.group.all_gather(flat, bucket.runs)()
    return flat[: layout.numel].view(layout.shape)


def read_alone(
    layouts: Mapping[int, ShardLayout],
    own: list[torch.Tensor],
    served: ServedShards,
    rank_sync: RankSync,
    device: torch.device,
    dtype: Any,
) -> list[torch.Tensor]:
    """Whole tensors without a collective, from this rank's `own` parts and those that the other ranks serve."""
    wholes = {n: torch.empty(x.numel, dtype=dtype or x.comm_dtype, device=device) for n, x in layouts.items()}
    mine = ((torch.distributed.get_rank(), number, part) for number, part in zip(layouts, own, strict=True))
    (server := rank_sync.presence.shard_server).keep(served, layouts)
    for rank, number, part in itertools.chain(mine, server.read(served, holders_of(layouts))):
        start, stop = layouts[number].range_of(layouts[number].group.ranks.index(rank))
        wholes[number][start:stop].copy_(part[: stop - start])
    return [wholes[number].view(layout.shape) for number, layout in layouts.items()]


def holders_of(layouts: Mapping[int, ShardLayout]) -> dict[int, list[int]]:
    """By the other ranks' global numbers, the tensors of which they have some elements."""
    holders: dict[int, list[int]] = {}
    for number, layout in layouts.items():
        for member, rank in enumerate(layout.group.ranks):
            if member != layout.group.rank and len(range(*layout.range_of(member))):
                holders.setdefault(rank, []).append(number)
    return holders
