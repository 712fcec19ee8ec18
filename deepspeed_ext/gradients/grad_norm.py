"""One pass over the reduced gradients that yields the global norm and finds NaN and Inf."""

import math
from typing import NamedTuple

import torch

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
    norm: float  # of what this rank's data-parallel group holds, loss-scaled
    is_finite: bool  # on all ranks


def measure_norm(window: Window, model_parts: CommGroup | None, detailed: bool) -> GradNormResult:
    """Measured now rather than while unflattening, because `.grad` and `safe_set_*` can change the stores unseen."""
    reduced, group = window.reducer.reduced, window.comm.group
    if detailed or (table := reduced.known_squares(window.layouts)) is None:
        table = measure(list(reduced.filled(window.layouts).values()), window.comm, detailed)
    squares = group.total(table[:, SQUARES].sum().reshape(1))
    everywhere = squares if model_parts is None else model_parts.total(squares)
    own, overall = torch.cat([squares, everywhere]).tolist()
    stores = reduced.filled(window.layouts)
    replicas = group.size if stores and next(iter(stores)).replicated else 1
    return GradNormResult(list(stores), table, math.sqrt(own / replicas), math.sqrt(overall) <= _LARGEST_FLOAT)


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
