"""`engine.grads`: the training window's gradients, for reading and writing."""

import math
import numbers
from typing import Protocol

import torch

from ..comm.ops import Kind, Op, Vote
from ..errors import ArgumentError, RankMismatchError
from ..reduction.gather import start_gather
from ..reduction.layout import ShardLayout
from ..reduction.reshard import average_into_parts, reshard
from . import phase
from .grad_norm import NonFinite
from .param_index import Named, Param, ParamIndex, Select
from .reader import GradientReader
from .statistics import measure
from .window import Window


class Rules(Protocol):
    """The part of training's rules that `engine.grads` needs."""

    def check_readable(self, call: str) -> None: ...
    def discard(self) -> None: ...
    def note_addition(self) -> None: ...


class Gradients(GradientReader):
    def __init__(self, window: Window, param_index: ParamIndex, rules: Rules, nonfinite: list[NonFinite]) -> None:
        super().__init__(window, param_index, "grads")
        self._rules, self._nonfinite = rules, nonfinite

    @property
    def nonfinite(self) -> list[NonFinite]:
        """Where NaN or Inf first appeared in the gradients of the last update. The same on every rank."""
        return list(self._nonfinite)

    def discard(self) -> None:
        """Drop the window's gradients, also after a failed backward, as if the window had never begun."""
        self._rules.discard()

    def set(self, param: Param, value: torch.Tensor) -> None:
        """Replace the window's gradient with `value`, which is whole and the same on every rank."""

        def choose() -> Named:
            name, tensor = self._param_index.one(param)
            if not tensor.requires_grad:
                raise ArgumentError(f"{name} is frozen, so it has no gradient to set.")
            if not isinstance(value, torch.Tensor) or value.is_complex() or value.is_meta:
                raise ArgumentError(f"The gradient of {name} must be a tensor of real values, not {value!r:.60}.")
            if value.shape != (shape := self._param_index.full_shape(tensor)):
                raise ArgumentError(f"The gradient of {name} must have shape {tuple(shape)}, not {tuple(value.shape)}.")
            return {name: tensor}

        request = self._request("set", choose, detail=lambda: self._fingerprint(value), needs_all=True)
        self._check_same(request.details, list(request.layouts.values()), f"grads.set({next(iter(request.params))!r})")
        self._window.replace(dict.fromkeys(request.layouts.values(), value))

    @torch.inference_mode(False)
    @torch.no_grad()
    def add(self, other: GradientReader, alpha: float = 1.0, select: Select = None) -> None:
        """Add `alpha` times a probe's gradients to the window, which this opens if need be."""

        def describe() -> str:
            self._rules.check_readable("grads.add()")
            self._window.phases.require("grads.add()", phase.BORROW)
            if other is self:
                raise ArgumentError("grads.add() takes a probe's `grads`, not the engine's own.")
            number = alpha.item() if isinstance(alpha, torch.Tensor) and alpha.numel() == 1 else alpha
            if not isinstance(number, numbers.Real) or not math.isfinite(number):
                raise ArgumentError(f"alpha must be a finite number, not {alpha!r:.60}.")
            return f", alpha={float(number):.6g}"

        window, kernels = self._window, self._comm.kernels
        own, others = self._request_with(other, "add", select, describe, is_write=True)
        window.sync(Op(Kind.ADD), Vote.HAS_GRADIENTS)
        used = window.reducer.reduced.used
        for name, source in others.layouts.items():  # ranks need not agree on what an unaveraged probe has used
            is_used = other._reducer.reduced.is_used(source) or source.group.size != own.layouts[name].group.size
            used |= is_used << own.layouts[name].index
        for bucket, names in self._grad_values.buckets(own):
            sources = [others.layouts[name] for name in names]
            parts = other._grad_values.parts(sources, unsynced=False)
            if sources[0].group.size == bucket.group.size:
                parts = reshard(parts, sources, bucket)
            else:
                parts = average_into_parts(parts, bucket, kernels)
            if bucket.replicated:
                flat = torch.empty(bucket.numel, dtype=torch.float32, device=self._comm.device)
                added = start_gather(bucket, parts, flat, kernels, float(alpha))()
                wholes = self._grad_values.gather(bucket.layouts, False, lambda ranks: None)
                window.replace(
                    {each: wholes[each].add_(more) for each, more in zip(bucket.layouts, added, strict=True)}
                )
                continue
            for layout, part in zip(bucket.layouts, parts, strict=True):
                store = window.reducer.reduced.own_part(layout)
                store.add_(part.to(store.device), alpha=float(alpha) * window.scale())
        with window.borrow_grads():
            window.reducer.reduced.used = used
            window.note_edit(list(own.layouts.values()))
        self._rules.note_addition()

    def _check_same(self, fingerprints: list[list[float]], layouts: list[ShardLayout], call: str) -> None:
        everyone = self._comm.group
        is_shared = all(layout.group.size == everyone.size for layout in layouts)  # experts are not
        if is_shared and not all(_are_close(fingerprints[0], other) for other in fingerprints):
            norms = [f"{math.hypot(*fingerprint[::2]):.6g}" for fingerprint in fingerprints]
            told = everyone.hosts.describe(norms, lambda ranks, norm: f"{norm} on {ranks}")
            raise RankMismatchError(
                f"{call} was given different values on different ranks (norm {told}). Pass the same whole tensor on "
                "every rank."
            )

    def _check_readable(self, call: str, params: Named | None = None) -> None:
        self._rules.check_readable(call)
        super()._check_readable(call, params)

    def _fingerprint(self, value: torch.Tensor) -> list[float]:
        """The norms and sums of a few pieces: cheap, and blind to the last bits, which devices may disagree on."""
        pieces = list(value.detach().to_dense().float().reshape(-1).tensor_split(8))
        rows = measure(pieces, self._comm, detailed=True).tolist()
        sizes = [max(piece.numel(), 1) for piece in pieces]
        return [x for row, size in zip(rows, sizes, strict=True) for x in (math.sqrt(row[0]), row[1] / math.sqrt(size))]


def _are_close(first: list[float], second: list[float]) -> bool:
    tolerance = 1e-4 * max(filter(math.isfinite, first), default=0.0)
    return all(
        abs(a - b) <= tolerance or not (math.isfinite(a) or math.isfinite(b))
        for a, b in zip(first, second, strict=True)
    )
