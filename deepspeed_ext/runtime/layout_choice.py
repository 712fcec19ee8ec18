"""Whether an optimizer gets slices or whole parameters, and the line that says why."""

from dataclasses import dataclass
from typing import Any

import torch

from ..compat.releases import is_optimized_parameter
from ..errors import UnsupportedError
from ..log import announce
from ..optim import known
from ..optim.tree import OptimizerTree
from ..optim.trial import Needs, Verdict, try_out
from ..zero3.params import full_shape

_SET_FLAT = 'If it is right on slices of the parameters, set "optimizer_layout": "flat" in the "deepspeed_ext" block.'


@dataclass(frozen=True)
class Choice:
    """Made before DeepSpeed puts its partitions into the optimizer's groups."""

    tree: OptimizerTree
    asked: str | None
    verdict: Verdict
    is_replicated: bool = False  # each rank has whole master weights anyway

    @staticmethod
    def of(optimizer: Any, asked: str | None, device: torch.device, is_replicated: bool = False) -> "Choice":
        tree = OptimizerTree(optimizer, foreign_tags=("ds_",))  # an optimizer that knows ZeRO-3 would see a shard
        params = (param for group in tree.groups().values() for param in group["params"])
        shapes = {param: full_shape(param) for param in params if is_optimized_parameter(param)}
        if known.is_elementwise(optimizer) or not shapes:
            return Choice(tree, asked, Verdict(Needs.ELEMENTS), is_replicated)
        verdict = Verdict(Needs.EVERYTHING) if is_replicated else try_out(tree, shapes, device)
        if asked == "flat" and verdict.needs is not Needs.OTHER_RANKS and not is_replicated:
            verdict = Verdict(Needs.ELEMENTS)
        return Choice(tree, asked, verdict, is_replicated)

    @property
    def wants_whole(self) -> bool:
        needs_more = self.asked is None and self.verdict.needs is not Needs.ELEMENTS
        return not self.is_replicated and (self.asked == "whole" or needs_more)

    @property
    def way(self) -> tuple[bool, bool]:
        """Whether owners step whole parameters, and whether the calls of `step` must not go by size.

        One that communicates must be called equally often on all ranks.
        """
        return self.wants_whole, self.verdict.needs in (Needs.EVERYTHING, Needs.OTHER_RANKS)

    def settle(self, obstacle: str | None, is_split: bool) -> None:
        """Raises if it cannot have its way. `is_split`: no group of ranks has all of the model's parameters."""
        name, (needs, failure) = self.tree.name, self.verdict
        if not self.wants_whole:
            return
        if needs is Needs.OTHER_RANKS:
            raise UnsupportedError(
                f"{name} communicates between ranks itself, so it cannot have whole parameters, which one rank steps "
                f"alone. {_SET_FLAT}"
            )
        cause = f"may couple its parameters (its trial ended in {failure})" if failure else "couples its parameters"
        if needs is Needs.EVERYTHING and is_split:
            raise UnsupportedError(
                f"{name} {cause}, and under tensor, pipeline or expert parallelism no rank has them all. {_SET_FLAT}"
            )
        if obstacle is not None:
            raise UnsupportedError(f"{name} needs whole parameters, which {obstacle} cannot give it. {_SET_FLAT}")
        if needs is Needs.EVERYTHING:
            announce(
                f"{name} {cause}, so the first rank steps them all. That rank holds all of the optimizer's state, and "
                "during the step all weights and gradients in fp32." + f" {_SET_FLAT}" * bool(failure)
            )
        elif self.asked is None:
            sliced = " Under tensor parallelism those are each rank's slices." * is_split
            announce(f'{name} may depend on shapes, so it gets whole parameters ("optimizer_layout": "whole").{sliced}')
