"""The reverse of a reduction: from each rank's parts to whole tensors."""

from collections.abc import Callable, Sequence

import torch

from ..ops.kernels import Kernels
from .bucket import Bucket, fill_buckets
from .slot import Slot


def gather_buckets(slots: Sequence[Slot], capacity: int, device: torch.device) -> list[Bucket]:
    """A slot with a bucket to itself is received in place. That beats sharing a collective once it is large."""
    large = 1 << 17 if device.type == "cpu" else 1 << 24
    alone = [Bucket([slot]) for slot in slots if slot.numel >= large]
    return fill_buckets([slot for slot in slots if slot.numel < large], capacity) + alone


def start_gather(
    bucket: Bucket,
    parts: list[torch.Tensor],
    flat: torch.Tensor,
    kernels: Kernels,
    scale: float = 1.0,
    only_to: int | None = None,
) -> Callable[..., list[torch.Tensor]]:
    """`parts` are this rank's, all padded or none. The result waits, and returns the wholes or fills the given ones."""
    if any(part.device != flat.device for part in parts):
        parts = [part.to(flat.device, non_blocking=True) for part in parts]
    if bucket.runs is None and sum(part.numel() for part in parts) == bucket.row_length:
        kernels.flatten(parts, bucket.channel.own_row(flat), 1, scale, None)
    else:
        kernels.transfer(parts, bucket.own_parts(flat), scale, False, None)
    wait = bucket.channel.share(flat, bucket.runs, only_to)

    def finish(wholes: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
        wait()
        if wholes is None:
            if len(bucket.slots) == 1:
                return [flat[: bucket.slots[0].numel].view(bucket.slots[0].shape)]
            wholes = [flat.new_empty(slot.shape) for slot in bucket.slots]
        kernels.unflatten(flat, wholes, bucket.rows, 1.0, False)
        return wholes

    return finish
