"""The changes that make a job fit."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .job import Job
from .trace import Plan, trace

_SMALL_BUCKET = 50_000_000
_ON_THE_HOST = {"device": "cpu", "pin_memory": True}
_LIMITS = {
    "reduce_bucket_size": 5e8,
    "stage3_prefetch_bucket_size": 5e7,
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
}  # with DeepSpeed's defaults


class Change(NamedTuple):
    text: str
    apply: Callable[[Job], Job]


def changes_to_fit(job: Job, limit: int) -> list[tuple[str, Plan]]:
    """Cheapest in speed first, each with the plan after it and those before it. If no set fits, all that help."""
    plans: dict[tuple[Change, ...], Plan] = {}

    def plan_of(changes: Sequence[Change]) -> Plan:
        if (key := tuple(changes)) not in plans:
            changed = job
            for change in changes:
                changed = change.apply(changed)
            plans[key] = trace(changed)
        return plans[key]

    chosen: list[Change] = []
    for change in _candidates(job):
        chosen.append(change)
        if plan_of(chosen).peak <= limit:
            break
    limit = max(limit, plan_of(chosen).peak)
    for change in chosen[-2::-1]:  # a dearer one may do without it
        if plan_of(fewer := [each for each in chosen if each is not change]).peak <= limit:
            chosen = fewer
    return [(change.text, plan_of(chosen[:count])) for count, change in enumerate(chosen, 1)]


def _candidates(job: Job) -> Iterator[Change]:
    zero = job.settled()[0].get("zero_optimization", {})
    stage = zero.get("stage", 0)
    if stage < 2:
        yield _in_zero('"stage": 2', stage=2)
    limits = [key for key, default in _LIMITS.items() if zero.get(key, default) > _SMALL_BUCKET]
    if "reduce_bucket_size" in limits:
        yield _in_zero(f'"reduce_bucket_size": {_SMALL_BUCKET:.0e}', reduce_bucket_size=_SMALL_BUCKET)
    if job.rows > 1:
        yield Change(f"micro-batches of 1 row, with {job.rows} times the accumulation", _one_row)
    if stage < 3:
        yield _in_zero('"stage": 3', stage=3)
    if gathers := [key for key in limits if key.startswith("stage3")]:
        text = " and ".join(f'"{key}"' for key in gathers)
        yield _in_zero(f"{text}: {_SMALL_BUCKET:.0e}", **dict.fromkeys(gathers, _SMALL_BUCKET))
    if not job.checkpointing:
        yield Change("gradient checkpointing", lambda job: dataclasses.replace(job, checkpointing=True))
    for key in ("offload_optimizer", "offload_param"):
        if (zero.get(key) or {}).get("device", "none") == "none":
            yield _in_zero(f'"{key}": {{"device": "cpu", "pin_memory": true}}', **{key: _ON_THE_HOST})


def _in_zero(text: str, **values: Any) -> Change:
    def apply(job: Job) -> Job:
        zero = job.config.get("zero_optimization")
        zero = (zero if isinstance(zero, dict) else {}) | values
        return dataclasses.replace(job, config=job.config | {"zero_optimization": zero})

    return Change(text, apply)


def _one_row(job: Job) -> Job:
    steps = job.settled()[0]["gradient_accumulation_steps"] * job.rows
    config = job.config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": steps}
    return dataclasses.replace(job, config=config, tokens=job.length)
