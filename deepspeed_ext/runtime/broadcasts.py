"""Broadcasts of a model's tensors, the small ones together. A call for each would cost more than their bytes do."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from deepspeed import comm

from ..patching import replaced

_BATCH_BYTES = 1 << 22
Item = TypeVar("Item")


def in_batches(items: Iterable[Item], bytes_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """A large item is a batch of its own."""
    batch: list[Item] = []
    size = 0
    for item in items:
        if batch and size + bytes_of(item) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
        batch.append(item)
        size += bytes_of(item)
    if batch:
        yield batch


def broadcast_batch(tensors: list[torch.Tensor], source: int, group: Any) -> None:
    """In one call. They are contiguous, and on one device."""
    views = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
    comm.broadcast(flat := torch.cat(views) if len(views) > 1 else views[0], source, group=group)
    if len(views) > 1 and comm.get_rank() != source:
        with torch.inference_mode():  # in which a reference model may have been made
            torch.split_with_sizes_copy(flat, list(map(len, views)), out=views)


@contextlib.contextmanager
def batched_broadcasts() -> Iterator[None]:
    """DeepSpeed's broadcasts in the block take place at its end."""
    waiting: dict[tuple[int, Any, torch.device], list[torch.Tensor]] = collections.defaultdict(list)
    at_once = comm.broadcast

    def broadcast(tensor: torch.Tensor, src: int, group: Any) -> None:
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and not tensor.is_quantized:
            waiting[src, group, tensor.device] += [tensor] * (tensor.numel() > 0)
        else:
            at_once(tensor, src, group=group)

    with replaced(comm, broadcast=broadcast):
        yield
    for (source, group, _), tensors in waiting.items():
        for batch in in_batches(tensors, lambda tensor: tensor.nbytes):
            broadcast_batch(batch, source, group)
