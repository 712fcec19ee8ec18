"""Keeps an operation's operands until backward, without undoing a checkpoint or an offload.

Under saved-tensor hooks an operand is read from what autograd saves anyway. Nothing more is packed, so a recomputation
needs to know nothing of us.
"""

from collections.abc import Callable
from typing import Any

import torch

from .._torch import saved_tensors_hooks, shares_storage, version_of


class Kept:
    def get(self) -> torch.Tensor | None:
        """None if the values are gone."""
        raise NotImplementedError


class Held(Kept):
    def __init__(self, tensor: torch.Tensor) -> None:
        is_weight = isinstance(tensor, torch.nn.Parameter)  # whose data ZeRO-3 takes away and brings back
        self._tensor = tensor if is_weight else tensor.detach()
        self._version = None if is_weight or tensor.is_inference() else version_of(tensor)

    def get(self) -> torch.Tensor | None:
        return self._tensor if self._version is None or self._version == version_of(self._tensor) else None


class ShapeOnly(Kept):
    def __init__(self, tensor: torch.Tensor) -> None:
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device

    def get(self) -> torch.Tensor:
        return torch.zeros((), dtype=self._dtype, device=self._device).expand(self._shape)


class _Packed:
    """A checkpoint lets a tensor be unpacked once. We come first, and leave it here for autograd."""

    def __init__(self, packed: Any, unpack: Callable[[Any], torch.Tensor]) -> None:
        self._packed, self._unpack = packed, unpack
        self._unpacked: torch.Tensor | None = None

    def peek(self) -> torch.Tensor:
        if self._unpacked is None:
            self._unpacked = self._unpack(self._packed)
        return self._unpacked

    def take(self) -> torch.Tensor:
        tensor, self._unpacked = self.peek(), None
        return tensor


class _Borrowed(Kept):
    def __init__(self, packed: _Packed, shape: torch.Size) -> None:
        self._packed, self._shape = packed, shape

    def get(self) -> torch.Tensor:
        return self._packed.peek().detach().reshape(self._shape)


def run_and_borrow(run: Callable[[], Any], wanted: list[torch.Tensor]) -> tuple[Any, dict[int, Kept]]:
    """The result, and by id those of `wanted` that went through saved-tensor hooks."""
    hooks = saved_tensors_hooks()
    borrowed: dict[int, Kept] = {}
    if hooks is None:
        return run(), borrowed
    candidates = [tensor for tensor in wanted if not isinstance(tensor, torch.nn.Parameter)]

    def pack(saved: torch.Tensor) -> _Packed:
        packed = _Packed(hooks[0](saved), hooks[1])
        for tensor in candidates:
            if _has_same_elements(saved, tensor):
                borrowed[id(tensor)] = _Borrowed(packed, tensor.shape)
        return packed

    pack.__wrapped__ = hooks[0]  # type: ignore[attr-defined]
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _Packed.take):
            return run(), dict(borrowed)
    finally:
        candidates.clear()  # autograd keeps `pack`
        borrowed.clear()


def _has_same_elements(saved: torch.Tensor, tensor: torch.Tensor) -> bool:
    if saved is tensor:
        return True
    if not shares_storage(saved, tensor) or saved.storage_offset() != tensor.storage_offset():
        return False
    return saved.numel() == tensor.numel() and saved.is_contiguous() and tensor.is_contiguous()
