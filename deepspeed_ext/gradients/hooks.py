"""The user's gradient hooks. They get fresh fp32 tensors with no loss scale, and may replace or edit them."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from ..errors import ArgumentError
from ..reduction.bucket import Bucket
from ..reduction.slot import Slot

GradHook = Callable[[str, torch.Tensor], torch.Tensor | None]
KINDS = ("local", "shard", "full")


class _Hook(NamedTuple):
    function: GradHook
    names: dict[Slot, str]
    digest: str


def check_callable(function: object) -> None:
    if not callable(function):
        raise ArgumentError(f"A hook must be callable, not a {type(function).__name__}.")


class GradHooks:
    """The reducer's observer."""

    def __init__(self) -> None:
        self._hooks: dict[str, OrderedDict[int, _Hook]] = {kind: OrderedDict() for kind in KINDS}
        self.local = self._hooks["local"]
        self.loss_scale = 1.0
        self.muted = False
        self.is_running = False
        self.edited: set[Slot] = set()  # after the reduction
        self.error: Exception | None = None  # kept for later, since the other ranks need the bucket seen through

    def add(self, function: GradHook, kind: str, names: dict[Slot, str]) -> RemovableHandle:
        check_callable(function)
        if kind not in KINDS:
            raise ArgumentError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
        handle = RemovableHandle(self._hooks[kind])
        digest = hashlib.sha1(repr([slot.index for slot in names]).encode()).hexdigest()[:6]
        self._hooks[kind][handle.id] = _Hook(function, names, digest)
        return handle

    def any(self) -> bool:
        return bool(self.local) or self.watch_buckets()

    def watch_buckets(self) -> bool:
        return bool(self._hooks["shard"] or self._hooks["full"])

    def covers(self, kind: str, slots: Iterable[Slot]) -> bool:
        return any(slot in hook.names for slot in slots for hook in self._hooks[kind].values())

    def signature(self) -> str:
        digests = sorted({hook.digest for hook in self._hooks["full"].values()})
        return f' for "full" hooks (selection {"+".join(digests)})' if digests else ""

    def wants_wholes(self, bucket: Bucket) -> bool:
        return self.covers("full", bucket.slots)

    @torch.no_grad()
    def see_local(self, slot: Slot) -> None:
        grad = slot.param.grad
        assert grad is not None
        replacement = self._call("local", slot, _unscaled(grad.to_dense(), 1 / self.loss_scale))
        if replacement is not None:
            dense = (replacement * self.loss_scale).to(grad.device, grad.dtype)
            grad.data = dense.to_sparse(1) if grad.is_sparse else dense

    def see_parts(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        if self.covers("shard", bucket.slots):
            for slot, part in zip(bucket.slots, bucket.own_parts(flat), strict=True):
                self._see("shard", slot, part, part.shape, scale)

    def see_wholes(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        for position, slot in enumerate(bucket.slots):
            self._see("full", slot, bucket.block(flat, position), slot.shape, scale)

    def raise_kept_error(self) -> None:
        error, self.error = self.error, None
        if error is not None:
            raise error

    def _see(self, kind: str, slot: Slot, place: torch.Tensor, shape: torch.Size, scale: float) -> None:
        if self.muted or self.error is not None or not self.covers(kind, [slot]):
            return
        scale /= self.loss_scale
        grad = _unscaled(place, scale).view(-1)[: shape.numel()].view(shape)
        self.is_running = True
        try:
            replacement = self._call(kind, slot, grad)
        except Exception as error:
            self.error = error
            return
        finally:
            self.is_running = False
        if replacement is not None:
            scaled = (replacement / scale).reshape(-1)
            place.copy_(torch.nn.functional.pad(scaled, (0, place.numel() - scaled.numel())).view(place.shape))
            self.edited.add(slot)

    def _call(self, kind: str, slot: Slot, grad: torch.Tensor) -> torch.Tensor | None:
        """Returns the new gradient, if a hook changed it."""
        original, version = grad, grad._version
        for hook in list(self._hooks[kind].values()):
            if slot not in hook.names or (result := hook.function(hook.names[slot], grad)) is None:
                continue
            if not isinstance(result, torch.Tensor) or result.shape != grad.shape:
                found = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
                raise ArgumentError(
                    f'A "{kind}" hook on {slot.name} must return None or shape {tuple(grad.shape)}, not {found}.'
                )
            grad = result
        return None if grad is original and grad._version == version else grad


def _unscaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    copy = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return copy if scale == 1.0 else copy.mul_(scale)
