"""Trains one config with our engine, with DeepSpeed's and as the twin, and compares them. Every rank must call it."""

import sys
from dataclasses import dataclass, field
from typing import Any

import deepspeed
import torch
import torch.distributed as dist

import deepspeed_ext

from .comparison import Difference, between_numbers, between_tensors, between_updates, tolerance
from .config import Config
from .engines import Cost, Trainer
from .model import Size
from .twin import UPDATES, Tensors, Trace, coarsest_dtype, first_weights, train_twin, weight_dtype


@dataclass(frozen=True)
class Finding:
    subject: str
    difference: Difference
    agrees: bool
    decides: bool


@dataclass
class Result:
    """The same on every rank."""

    tolerance: float
    findings: list[Finding] = field(default_factory=list)
    costs: dict[str, Cost] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @property
    def agrees(self) -> bool:
        return all(finding.agrees for finding in self.findings if finding.decides)

    def add(self, subject: str, differences: list[Difference], decides: bool) -> None:
        if differences:
            worst = max(
                from_all_ranks(max(differences)._replace(place=f"{max(differences).place}, rank {dist.get_rank()}"))
            )
            self.findings.append(Finding(subject, worst, worst.size <= self.tolerance, decides))


class CannotRun(Exception):
    """The config is at fault, or the installation: DeepSpeed's own engine fails too."""


def check(config: Config, size: Size, device: torch.device) -> Result:
    ranks = dist.get_world_size()
    result = Result(tolerance(coarsest_dtype(config, device), ranks * config["gradient_accumulation_steps"]))
    trainers = {
        "deepspeed_ext": Trainer(deepspeed_ext.initialize, config, size),
        "DeepSpeed": Trainer(deepspeed.initialize, config, size),
    }
    stock = None
    try:
        stock, _ = trainers["DeepSpeed"].watch()
    except Exception as error:
        result.notes.append(f"DeepSpeed's own engine failed with {error!r}")
        print(f"Rank {dist.get_rank()}: {result.notes[-1]}", file=sys.stderr, flush=True)
        del trainers["DeepSpeed"]
    try:
        ours, refusal = trainers["deepspeed_ext"].watch()
    except Exception as error:
        is_refused = isinstance(error, deepspeed_ext.DeepSpeedExtError) and isinstance(error, ValueError)
        if stock is None or is_refused:
            raise CannotRun(
                str(error) if isinstance(error, deepspeed_ext.DeepSpeedExtError) else repr(error)
            ) from error
        raise
    unwatched = {}
    for name, trainer in trainers.items():
        unwatched[name], cost = trainer.time()
        result.costs[name] = _of_the_worst_rank(cost)
    twin, first = train_twin(config, size, ranks, device), first_weights(config, size)

    def updates(runs: list[Tensors], expected: Tensors) -> list[Difference]:
        return [between_updates(weights, expected, first, weight_dtype(config)) for weights in runs if expected]

    # DeepSpeed is wrong in a few set-ups, so the twin decides, except where our engine is meant to be DeepSpeed's.
    is_ours, our_weights = refusal is None, [ours.weights, unwatched["deepspeed_ext"]]
    if is_ours:
        result.add("gradients, ours against the twin", _gradients(ours, twin), decides=True)
        result.add("global norm, ours against the twin", _norms(ours, twin), decides=True)
    else:
        result.notes.append(f"Only the weights are checked, against DeepSpeed's. {refusal}")
    result.add("weights, ours against the twin", updates(our_weights, twin.weights), decides=is_ours)
    if stock is not None:
        result.add("weights, ours against DeepSpeed", updates(our_weights, stock.weights), decides=not is_ours)
        result.add("weights, DeepSpeed against the twin", updates([stock.weights], twin.weights), decides=False)
    elif not is_ours:
        raise CannotRun(result.notes[0])
    if is_ours and not twin.weights:
        result.notes.append("The twin does not have this optimizer, so only the first update's gradients decide.")
    return result


def _gradients(ours: Trace, twin: Trace) -> list[Difference]:
    if len(ours.gradients) != UPDATES:
        return [Difference(torch.inf, f"{len(ours.gradients)} calls of the step hook in {UPDATES} updates")]
    pairs = enumerate(zip(ours.gradients, twin.gradients, strict=False), start=1)
    return [between_tensors(*pair, f", update {update}") for update, pair in pairs]


def _norms(ours: Trace, twin: Trace) -> list[Difference]:
    pairs = enumerate(zip(ours.norms, twin.norms, strict=False), start=1)
    return [between_numbers(*pair, f"update {update}") for update, pair in pairs]


def _of_the_worst_rank(cost: Cost) -> Cost:
    costs = from_all_ranks(cost)
    peaks = [cost.peak_bytes for cost in costs if cost.peak_bytes is not None]
    return Cost(max(cost.seconds for cost in costs), max(peaks, default=None))


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
