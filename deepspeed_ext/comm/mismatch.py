"""Words the error for ranks that are about to do different things, each of which needs all of them."""

import itertools
from collections.abc import Callable
from typing import Any

from ..errors import DeepSpeedExtError, RankMismatchError
from .hosts import Hosts
from .ops import Kind, Op

_UNEQUAL_BATCHES = (
    "Between two updates, every rank must run as many backward passes that reduce. Run the others under "
    "`engine.no_sync()`. If the ranks have unequal numbers of batches, put the loop in `with engine.join():`."
)
# The first of these that some rank is at gives the advice.
_ADVICE = {
    Kind.DISCARD: "If one has raised, call engine.grads.discard() on every rank, and go on with the next batch.",
    Kind.WRITE: "Every rank must enter a GatheredParameters block that has a modifier_rank.",
    Kind.WRITE_TO: "Each rank keeps a part of a weight, so every rank must make the write.",
    Kind.EDIT: "Each rank keeps a part of a gradient, so every rank must make the same edit.",
    Kind.STAY_JOINED: "A rank that is through cannot make this call. Make it after the `with engine.join():` block.",
    Kind.HOOK_WHOLES: 'Every rank must register the same "full" hooks.',
    Kind.DROP: "Every rank must drop the same backward passes.",
    Kind.REDUCE: _UNEQUAL_BATCHES,
}


def describe_absence(op: Op) -> RankMismatchError:
    """For a rank whose peers are held up at a later point."""
    if op.kind is Kind.JOIN:
        return RankMismatchError(
            "This rank is through with its batches in engine.join(), but the others wait for it in a collective of the "
            "program's, such as an all_reduce of the loss or SyncBatchNorm's. Take that out of the block, or give "
            "every rank the same number of batches."
        )
    return RankMismatchError(f"Only some ranks went to {op}. Every rank must: do it outside `if rank == 0:`.")


def describe_mismatch(
    hosts: Hosts, collect: Callable[[Any], list[Any]], started: int, log: list[Op]
) -> DeepSpeedExtError:
    """All ranks must come to it."""
    counts, logs = zip(*collect([str(started), [[str(op), op.kind.name] for op in log]]), strict=True)
    if len(set(counts)) > 1:  # NCCL does not block the host, so a rank can come here while another has not started
        told = hosts.describe(list(counts), lambda ranks, count: f"{count} on {ranks}")
        return DeepSpeedExtError(
            f"The ranks' collectives are out of step ({told}): some rank failed between agreeing on one and "
            "starting it, as when it runs out of memory. Training cannot go on. Restart from a checkpoint."
        )
    steps = itertools.zip_longest(*logs, fillvalue=["do something else", ""])
    differing = next((step for step in steps if any(other != step[0] for other in step)), [own[-1] for own in logs])
    actions, kinds = zip(*differing, strict=True)
    told = hosts.describe(list(actions), lambda ranks, action: f"{ranks} went to {action}")
    advice = next((text for kind, text in _ADVICE.items() if kind.name in kinds), "Every rank must make this call.")
    return RankMismatchError(f"Ranks took different paths: {told}. {advice}")
