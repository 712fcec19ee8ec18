"""One pass over the reduced gradients that yields the global norm and finds NaN and Inf."""

import math
from typing import NamedTuple

import torch

from .._torch import profiled
from ..comm.group import CommGroup
from ..comm.rank_sync import RankSync
from ..ops.reference import SQUARES
from ..reduction.layout import ShardLayout
from ..reduction.local_grads import Arrival
from .statistics import measure
from .window import Window

_LARGEST_FLOAT = torch.finfo(torch.float32).max


class NonFinite(NamedTuple):
    """`micro_step` counts the window's backward passes from 0."""

    name: str
    rank: int
    micro_step: int


class GradNormResult(NamedTuple):
    layouts: list[ShardLayout]
    table: torch.Tensor  # of the stores as this rank has them, loss-scaled
    norm: float  # of the whole model's gradient, loss-scaled
    is_finite: bool  # on all ranks


class Measurement(NamedTuple):
    """A norm that may still be on its way."""

    layouts: list[ShardLayout]
    table: torch.Tensor
    squares: torch.Tensor  # NaN counts with any share

    def result(self) -> GradNormResult:
        norm = math.sqrt(self.squares.item())
        return GradNormResult(self.layouts, self.table, norm, norm <= _LARGEST_FLOAT)


class NormMeter:
    """Owns each layout's share in the norm, which counts every element of the model once."""

    def __init__(self, window: Window, model_parts: CommGroup | None) -> None:
        self._window, self._model_parts = window, model_parts
        self._layouts: list[ShardLayout] | None = None

    def measure(self, detailed: bool) -> GradNormResult:
        """Now rather than while unflattening, because `.grad` and `safe_set_*` can change the stores unseen."""
        return self.start(detailed).result()

    @profiled("norm")
    def start(self, detailed: bool) -> Measurement:
        """On all ranks. It does not wait for the device."""
        self._window.reducer.apply_factor()
        layouts, table = self.own_table(detailed)
        squares = self._window.comm.group.total((table[:, SQUARES] * self._shares).sum().reshape(1))
        return Measurement(layouts, table, squares if self._model_parts is None else self._model_parts.total(squares))

    @profiled("norm")
    def measure_replica(self, detailed: bool) -> GradNormResult:
        """Without the other ranks, where each has all gradients."""
        layouts, table = self.own_table(detailed)
        norm = table[:, SQUARES].sum().sqrt().float()  # devices may differ in the last bits of a double
        return Measurement(layouts, table, norm.double().square()).result()

    def own_table(self, detailed: bool) -> tuple[list[ShardLayout], torch.Tensor]:
        comm, reduced = self._window.comm, self._window.reducer.reduced
        if (layouts := reduced.filled_of(self._window.layouts)) != self._layouts:
            shares = [each.counts_in_norm / (each.group.size if each.replicated else 1) for each in layouts]
            self._layouts, self._shares = (
                layouts,
                torch.tensor(shares, dtype=torch.float64, device="cpu").to(comm.device),
            )
        if detailed or (table := reduced.known_squares(layouts)) is None:
            table = measure(list(map(reduced.for_reading().__getitem__, layouts)), comm, detailed)
        return layouts, table


def trace_nonfinite(window: Window, result: GradNormResult, rank_syncs: list[RankSync]) -> list[NonFinite]:
    """Where NaN or Inf first appeared in each parameter on each rank, in backward's order. Alike on all ranks."""
    rank = torch.distributed.get_rank()
    first_seen: dict[str, Arrival] = {}
    for reading in window.reducer.local.readings.values():
        for layout, arrival in reading.nonfinite():
            first_seen[layout.name] = min(arrival, first_seen.get(layout.name, arrival))
    norms = result.table[:, SQUARES].sqrt().tolist()
    spoiled = [layout.name for layout, norm in zip(result.layouts, norms, strict=True) if not norm <= _LARGEST_FLOAT]
    reports = [(rank, first_seen, spoiled)]
    for rank_sync in rank_syncs:
        reports = [report for batch in rank_sync.collect(reports) for report in batch]

    sightings = sorted((*arrival, rank, name) for rank, seen, _ in reports for name, arrival in seen.items())
    records = [NonFinite(name, rank, micro_step) for micro_step, _, rank, name in sightings]
    # With no local origin, the sum overflowed or the program wrote the value.
    explained, last_step = {record.name for record in records}, max(window.backwards - 1, 0)
    return records + [
        NonFinite(name, rank, last_step) for rank, _, names in reports for name in names if name not in explained
    ]
