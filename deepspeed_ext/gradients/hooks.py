"""The user's gradient hooks. They get fresh fp32 tensors with no loss scale, and may replace or edit them."""

import contextlib
import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from .._torch import version_of
from ..comm.ops import Kind, Op
from ..errors import ArgumentError, WindowError
from ..reduction.bucket import Bucket
from ..reduction.layout import ShardLayout

GradHook = Callable[[str, torch.Tensor], torch.Tensor | None]
KINDS = ("local", "shard", "full")


class _Hook(NamedTuple):
    function: GradHook
    names: dict[ShardLayout, str]
    digest: str


def check_callable(function: object) -> None:
    if not callable(function):
        raise ArgumentError(f"A hook must be callable, not a {type(function).__name__}.")


class GradHooks:
    """Owns the hooks, and is the reducer's observer."""

    def __init__(self) -> None:
        self._hooks: dict[str, OrderedDict[int, _Hook]] = {kind: OrderedDict() for kind in KINDS}
        self.have_been_added = False  # ever, which is quicker to ask than `any`
        self.loss_scale = 1.0
        self.edited: set[ShardLayout] = set()  # after the reduction
        self.error: Exception | None = None  # kept for later, since the other ranks need the bucket seen through

    def add(self, function: GradHook, kind: str, names: dict[ShardLayout, str]) -> RemovableHandle:
        check_callable(function)
        if kind not in KINDS:
            raise ArgumentError(f"kind must be one of {', '.join(map(repr, KINDS))}, not {kind!r}.")
        handle = RemovableHandle(self._hooks[kind])
        digest = hashlib.sha1(repr([layout.index for layout in names]).encode()).hexdigest()[:6]
        self._hooks[kind][handle.id] = _Hook(function, names, digest)
        self.have_been_added = True
        return handle

    def any(self) -> bool:
        return any(self._hooks.values())

    def watch_buckets(self) -> bool:
        return bool(self._hooks["shard"] or self._hooks["full"])

    def covers(self, kind: str, layouts: Iterable[ShardLayout]) -> bool:
        hooks = self._hooks[kind].values()
        return bool(hooks) and any(layout in hook.names for layout in layouts for hook in hooks)

    def op(self) -> Op | None:
        digests = sorted({hook.digest for hook in self._hooks["full"].values()})
        return Op(Kind.HOOK_WHOLES, "+".join(digests)) if digests else None

    def wants_wholes(self, bucket: Bucket) -> bool:
        return self.covers("full", bucket.layouts)

    @torch.no_grad()
    def see_local(self, layout: ShardLayout) -> None:
        grad = layout.param.grad
        assert grad is not None
        replacement = self._call("local", layout, _unscaled(grad.to_dense(), 1 / self.loss_scale))
        if replacement is not None:
            dense = (replacement * self.loss_scale).to(grad.device, grad.dtype)
            grad.data = dense.to_sparse(1) if grad.is_sparse else dense

    def see_parts(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        if self.covers("shard", bucket.layouts):
            for layout, part in zip(bucket.layouts, bucket.own_parts(flat), strict=True):
                self._see("shard", layout, part, part.shape, scale)

    def see_wholes(self, bucket: Bucket, flat: torch.Tensor, scale: float) -> None:
        for position, layout in enumerate(bucket.layouts):
            self._see("full", layout, bucket.block(flat, position), layout.shape, scale)

    def raise_kept_error(self) -> None:
        if self.error is not None:
            raise self.error

    @contextlib.contextmanager
    def forgetting(self) -> Iterator[None]:
        """The window is being dropped, so no hook sees the bucket that is still under way."""
        self.error = WindowError("The window was dropped.")
        try:
            yield
        finally:
            self.error = None
            self.edited.clear()

    def _see(self, kind: str, layout: ShardLayout, place: torch.Tensor, shape: torch.Size, scale: float) -> None:
        if self.error is not None or not self.covers(kind, [layout]):
            return
        scale /= self.loss_scale
        grad = _unscaled(place, scale).view(-1)[: shape.numel()].view(shape)
        try:
            replacement = self._call(kind, layout, grad)
        except Exception as error:
            self.error = error
            return
        if replacement is not None:
            scaled = (replacement / scale).reshape(-1)
            place.copy_(torch.nn.functional.pad(scaled, (0, place.numel() - scaled.numel())).view(place.shape))
            self.edited.add(layout)

    def _call(self, kind: str, layout: ShardLayout, grad: torch.Tensor) -> torch.Tensor | None:
        """Returns the new gradient, if a hook changed it."""
        original, version = grad, version_of(grad)
        for hook in list(self._hooks[kind].values()):
            if layout not in hook.names or (result := hook.function(hook.names[layout], grad)) is None:
                continue
            if not isinstance(result, torch.Tensor) or result.shape != grad.shape:
                found = f"shape {tuple(result.shape)}" if isinstance(result, torch.Tensor) else type(result).__name__
                raise ArgumentError(
                    f'A "{kind}" hook on {layout.name} must return None or shape {tuple(grad.shape)}, not {found}.'
                )
            grad = result
        return None if grad is original and version_of(grad) == version else grad


def _unscaled(tensor: torch.Tensor, scale: float) -> torch.Tensor:
    copy = tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    return copy if scale == 1.0 else copy.mul_(scale)
