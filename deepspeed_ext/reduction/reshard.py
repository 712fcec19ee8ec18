"""Moves a tensor's parts between two layouts of it."""

from collections.abc import Sequence

import torch

from ..ops.kernels import Kernels
from .bucket import Bucket
from .layout import ShardLayout


def reshard(parts: list[torch.Tensor], sources: Sequence[ShardLayout], bucket: Bucket) -> list[torch.Tensor]:
    """From this rank's `parts` under `sources`, its parts under the bucket's layouts, on the same group."""
    pairs = list(zip(sources, bucket.layouts, strict=True))
    if all(source.placement == target.placement for source, target in pairs):
        return parts
    group, like = bucket.group, parts[0]
    send: list[list[torch.Tensor]] = [[] for _ in range(group.size)]
    sizes: list[list[int]] = [[] for _ in range(group.size)]
    for part, (source, target) in zip(parts, pairs, strict=True):
        for rank in range(group.size):
            start, stop = target.range_of(rank)
            send[rank].append(part[max(start - source.start, 0) : max(stop - source.start, 0)])
            start, stop = source.range_of(rank)
            sizes[rank].append(max(min(stop, target.stop) - max(start, target.start), 0))
    received = [like.new_empty(sum(each)) for each in sizes]
    group.all_to_all([torch.cat(pieces) for pieces in send], received)()
    by_rank = [flat.split(each) for flat, each in zip(received, sizes, strict=True)]
    return [torch.cat(pieces) for pieces in zip(*by_rank, strict=True)]


def average_into_parts(wholes: list[torch.Tensor], bucket: Bucket, kernels: Kernels) -> list[torch.Tensor]:
    """From each rank's own whole tensors, this rank's parts of their mean."""
    flat = wholes[0].new_empty(bucket.numel, dtype=torch.float32)
    kernels.flatten(wholes, flat, bucket.rows, 1 / bucket.layouts[0].divisor, None)
    bucket.group.reduce(flat, bucket.runs, flat.new_empty)()
    return bucket.own_parts(flat)
