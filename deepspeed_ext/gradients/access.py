"""`engine.grads`: the training window's gradients, for reading and writing."""

import math
from typing import Protocol

import torch

from ..errors import ArgumentError, RankMismatchError
from ..reduction.agreement import describe_ranks
from .health import NonFinite
from .reader import GradientReader
from .selection import Catalog, Named, Param
from .statistics import measure
from .storage import full_shape
from .window import Window


class Owner(Protocol):
    """The parts of training that lie outside the window."""

    nonfinite: list[NonFinite]

    def check_readable(self, call: str) -> None: ...
    def discard(self) -> None: ...


class Gradients(GradientReader):
    def __init__(self, window: Window, catalog: Catalog, owner: Owner) -> None:
        super().__init__(window, catalog, "grads")
        self._owner = owner

    @property
    def nonfinite(self) -> list[NonFinite]:
        """Where NaN or Inf first appeared in the gradients of the last update. The same on every rank."""
        return list(self._owner.nonfinite)

    def discard(self) -> None:
        """Drop the window's gradients, also after a failed backward, as if the window had never begun."""
        self._owner.discard()

    def set(self, param: Param, value: torch.Tensor) -> None:
        """Replace the window's gradient with `value`, which is whole and the same on every rank."""

        def choose() -> Named:
            name, tensor = self._catalog.one(param)
            if not tensor.requires_grad:
                raise ArgumentError(f"{name} is frozen, so it has no gradient to set.")
            if not isinstance(value, torch.Tensor) or value.is_complex() or value.is_meta:
                raise ArgumentError(f"The gradient of {name} must be a tensor of real values, not {value!r:.60}.")
            if value.shape != full_shape(tensor):
                raise ArgumentError(
                    f"The gradient of {name} must have shape {tuple(full_shape(tensor))}, not {tuple(value.shape)}."
                )
            return {name: tensor}

        request = self._request("set", choose, detail=lambda: self._fingerprint(value))
        everyone = self._wiring.agreement.channel
        is_shared = all(slot.channel.size == everyone.size for slot in request.slots.values())  # experts are not
        if is_shared and not all(_are_close(request.details[0], other) for other in request.details):
            norms = [f"{math.hypot(*fingerprint[::2]):.6g}" for fingerprint in request.details]
            told = describe_ranks(everyone, norms, lambda ranks, norm: f"{norm} on {ranks}")
            raise RankMismatchError(
                f"grads.set({next(iter(request.params))!r}) was given different values on different ranks "
                f"(norm {told}). Pass the same whole gradient on every rank."
            )
        self._window.replace(dict.fromkeys(request.slots.values(), value))

    def _check_readable(self, call: str) -> None:
        self._owner.check_readable(call)
        super()._check_readable(call)

    def _fingerprint(self, value: torch.Tensor) -> list[float]:
        """The norms and sums of a few pieces: cheap, and blind to the last bits, which devices may disagree on."""
        pieces = list(value.detach().to_dense().float().reshape(-1).tensor_split(8))
        rows = measure(pieces, self._wiring, detailed=True).tolist()
        sizes = [max(piece.numel(), 1) for piece in pieces]
        return [x for row, size in zip(rows, sizes, strict=True) for x in (math.sqrt(row[0]), row[1] / math.sqrt(size))]


def _are_close(first: list[float], second: list[float]) -> bool:
    tolerance = 1e-4 * max(filter(math.isfinite, first), default=0.0)
    return all(
        abs(a - b) <= tolerance or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(first, second, strict=True)
    )
