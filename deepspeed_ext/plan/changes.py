"""The changes that make a job fit."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import DeepSpeedExtError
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
    lowers: str  # the kinds of memory
    apply: Callable[[Job], Job]


class _Search:
    """Owns the plans so far. Each takes seconds, so it makes as few as it can."""

    def __init__(self, job: Job, plan: Plan) -> None:
        self._job, self._untraced = job, plan.untraced
        self._plans: list[tuple[Job, Sequence[Change], Plan | None]] = [(job, [], plan)]

    def plan_of(self, changes: Sequence[Change]) -> Plan | None:
        """None if the model does not run so."""
        job = functools.reduce(lambda job, change: change.apply(job), changes, self._job)
        for known, _, plan in self._plans:
            if known == job:
                return plan
        try:
            plan = trace(job, self._untraced)
        except DeepSpeedExtError:
            plan = None
        self._plans.append((job, changes, plan))
        return plan

    def fits(self, changes: Sequence[Change], limit: int) -> bool:
        return self.may_fit(changes, limit) and (plan := self.plan_of(changes)) is not None and plan.peak <= limit

    def may_fit(self, changes: Sequence[Change], limit: int) -> bool:
        """By the plans so far. These three kinds are all held at the end of forward."""
        return sum(self._least(changes, kind) for kind in ("weights", "optimizer", "activations")) <= limit

    def _least(self, changes: Sequence[Change], kind: str) -> int:
        """A kind is no smaller than in a plan that has each of these changes that lowers it."""
        bearing = {change for change in changes if kind in change.lowers}
        sizes = (plan.bytes["device"][kind] for _, had, plan in self._plans if plan and bearing <= set(had))
        return max(sizes, default=0)


def changes_to_fit(job: Job, plan: Plan, limit: int) -> tuple[list[str], Plan]:
    """The cheapest in speed first, and the plan with them all. If no set fits, all that there are."""
    search, chosen = _Search(job, plan), list(_candidates(job, is_traced=not plan.untraced))
    for change in chosen[::-1]:  # does without the dearest that it can
        open_ones = chosen[: chosen.index(change) + 1]
        needed = [each for each in chosen if each not in open_ones or not search.may_fit(_but(each, chosen), limit)]
        if search.fits(needed, limit):
            chosen = needed
            break
        if search.fits(_but(change, chosen), limit) or (changed := search.plan_of(chosen)) is None:
            chosen = _but(change, chosen)
        elif changed.peak > limit:
            break
    return [change.text for change in chosen], search.plan_of(chosen) or plan


def _but(change: Change, changes: list[Change]) -> list[Change]:
    return [each for each in changes if each is not change]


def _candidates(job: Job, is_traced: bool) -> Iterator[Change]:
    zero = job.settled()[0].get("zero_optimization", {})
    stage = zero.get("stage", 0)
    limits = [key for key, default in _LIMITS.items() if zero.get(key, default) > _SMALL_BUCKET]
    if stage < 2:
        yield _in_zero("gradients optimizer", stage=2)
    if "reduce_bucket_size" in limits:
        yield _in_zero("buffers", reduce_bucket_size=_SMALL_BUCKET)
    if job.rows > 1 and is_traced:
        yield Change(f"micro-batches of 1 row, with {job.rows} times the accumulation", "activations", _one_row)
    if stage < 3:
        yield _in_zero("weights gradients optimizer", stage=3)
    if gathers := [key for key in limits if key.startswith("stage3")]:
        yield _in_zero("buffers", **dict.fromkeys(gathers, _SMALL_BUCKET))
    if not job.checkpointing and is_traced:
        yield Change("gradient checkpointing", "activations", lambda job: dataclasses.replace(job, checkpointing=True))
    for key, lowers in ("offload_optimizer", "gradients optimizer"), ("offload_param", "weights"):
        if (zero.get(key) or {}).get("device", "none") == "none":
            yield _in_zero(lowers, **{key: _ON_THE_HOST})


def _in_zero(lowers: str, **values: Any) -> Change:
    def apply(job: Job) -> Job:
        zero = job.config.get("zero_optimization")
        zero = (zero if isinstance(zero, dict) else {}) | values
        return dataclasses.replace(job, config=job.config | {"zero_optimization": zero})

    return Change(json.dumps(values)[1:-1], lowers, apply)


def _one_row(job: Job) -> Job:
    steps = job.settled()[0]["gradient_accumulation_steps"] * job.rows
    config = job.config | {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": steps}
    return dataclasses.replace(job, config=config, tokens=job.length)
