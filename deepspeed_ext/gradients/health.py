"""One pass over the reduced gradients that yields the global norm and finds NaN and Inf."""

import math
from typing import NamedTuple

import torch

from ..ops.reference import SQUARES
from ..reduction.agreement import Agreement
from ..reduction.channel import Channel
from ..reduction.slot import Slot
from .statistics import measure
from .window import Window

_LARGEST_FLOAT = torch.finfo(torch.float32).max


class NonFinite(NamedTuple):
    """`micro_step` counts the window's backward passes from 0."""

    name: str
    rank: int
    micro_step: int


class Examination(NamedTuple):
    slots: list[Slot]
    table: torch.Tensor  # of the stores as this rank has them, loss-scaled
    norm: float  # of what this rank's data-parallel group holds, loss-scaled
    is_finite: bool  # on all ranks


def examine(window: Window, model_parts: Channel | None, detailed: bool) -> Examination:
    """Measured now rather than while unflattening, because `.grad` and `safe_set_*` can change the stores unseen."""
    slots = [slot for slot in window.slots if slot.filled]
    table = measure([slot.store for slot in slots if slot.store is not None], window.wiring, detailed)
    channel = window.wiring.agreement.channel
    squares = channel.total(table[:, SQUARES].sum().reshape(1))
    everywhere = squares if model_parts is None else model_parts.total(squares)
    own, overall = torch.cat([squares, everywhere]).tolist()
    replicas = channel.size if slots and slots[0].replicated else 1
    return Examination(slots, table, math.sqrt(own / replicas), math.sqrt(overall) <= _LARGEST_FLOAT)


def trace_nonfinite(window: Window, examination: Examination, agreements: list[Agreement]) -> list[NonFinite]:
    """Where NaN or Inf first appeared in each parameter on each rank, in backward's order. Alike on all ranks."""
    rank = torch.distributed.get_rank()
    first_seen: dict[str, tuple[int, int]] = {}
    for reading in window.reducer.ledger.readings:
        for position in (~reading.squares.isfinite()).nonzero().flatten().tolist():
            first_seen.setdefault(reading.slots[position].name, reading.moments[position])
    norms = examination.table[:, SQUARES].sqrt().tolist()
    spoiled = [slot.name for slot, norm in zip(examination.slots, norms, strict=True) if not norm <= _LARGEST_FLOAT]
    reports = [(rank, first_seen, spoiled)]
    for agreement in agreements:
        reports = [report for batch in agreement.collect(reports) for report in batch]

    sightings = sorted((*moment, rank, name) for rank, seen, _ in reports for name, moment in seen.items())
    records = [NonFinite(name, rank, micro_step) for micro_step, _, rank, name in sightings]
    # With no local origin, the sum overflowed or the program wrote the value.
    explained, last_step = {record.name for record in records}, max(window.backwards - 1, 0)
    return records + [
        NonFinite(name, rank, last_step) for rank, _, names in reports for name in names if name not in explained
    ]
