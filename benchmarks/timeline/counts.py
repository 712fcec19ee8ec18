"""Figures that are counted in a record, with no model of time."""

import collections
import itertools
import math
import statistics
from collections.abc import Iterator

from simulated import Entry

from .llama import SHRINK
from .record import RECORDED_UPDATES, Case, Record

COMPUTE, HOST = 0, -1  # streams
PRODUCTS = ("aten::mm", "aten::addmm", "aten::bmm")
PASSES = ("forward", "backward")


def with_phases(entries: list[Entry]) -> Iterator[tuple[str, Entry]]:
    phase = ""
    for entry in entries:
        phase = entry.name if entry.kind == "phase" else phase
        yield phase, entry


def count(case: Case, record: Record) -> dict[str, float]:
    """Per micro-step for forward and backward, and per update for the step."""
    passes: collections.Counter[str] = collections.Counter()
    step: collections.Counter[str] = collections.Counter()
    for phase, entry in with_phases(record.entries):
        on_side_stream = entry.kind == "host wait" and entry.stream not in (COMPUTE, HOST)
        (passes if phase in PASSES else step)["side wait" if on_side_stream else entry.kind] += 1
    micro_steps, rounds = RECORDED_UPDATES * case.micro_steps, max(math.ceil(math.log2(case.gpus)), 1)
    both = passes + step
    changes = (entry.bytes * {"allocate": 1, "free": -1}.get(entry.kind, 0) for entry in record.entries)
    return {
        "exchanges": (both["host receive"] / rounds + both["store call"]) / micro_steps,
        "collectives": both["collective"] / micro_steps,
        "gather_lead": statistics.median(list(_gather_leads(record.entries)) or [0]),
        "compute_waits": passes["host wait"] / micro_steps,
        "side_waits": passes["side wait"] / micro_steps,
        "step_waits": (step["host wait"] + step["side wait"]) / RECORDED_UPDATES,
        "peak_gib": max(itertools.accumulate(changes, initial=record.start_bytes)) * SHRINK**2 / 2**30,
        "races": len(record.faults),
    }


def _gather_leads(entries: list[Entry]) -> Iterator[int]:
    """For each gather, the matrix products that are started between it and the first wait that depends on it."""
    clocks: dict[int, dict[int, int]] = collections.defaultdict(dict)  # by stream, the ticks of others that it follows
    clock_at: dict[tuple[int, int], dict[int, int]] = {}
    products, open_gathers = 0, []
    for phase, entry in with_phases(entries):
        products += entry.kind == "kernel" and entry.name in PRODUCTS
        if entry.kind == "collective" and entry.name == "all_gather" and phase in PASSES:
            open_gathers.append((entry.stream, entry.tick, products))
        if entry.kind in ("stream wait", "host wait"):
            waiter = HOST if entry.kind == "host wait" else entry.stream
            stream, tick = (entry.stream, entry.tick) if waiter == HOST else entry.details[0]
            learned = clock_at.get((stream, tick), {}) | {stream: tick}
            own = clocks[waiter]
            clocks[waiter] = own = own | {other: max(at, own.get(other, 0)) for other, at in learned.items()}
            if waiter in (COMPUTE, HOST):
                for gather in [
                    gather for gather in open_gathers if stream == HOST or gather[1] <= own.get(gather[0], 0)
                ]:
                    open_gathers.remove(gather)
                    yield products - gather[2]
        if entry.tick and entry.kind != "host wait":
            clock_at[entry.stream, entry.tick] = clocks[entry.stream]
