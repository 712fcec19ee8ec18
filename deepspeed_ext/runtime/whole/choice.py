"""Which layout an optimizer gets, and the line that says why."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

from ...compat.releases import is_optimized_parameter
from ...errors import UnsupportedError
from ...log import announce
from ...optim.tree import Group, OptimizerTree
from ...optim.trial import Needs, Verdict, try_out
from ...zero3.params import full_shape

_ELEMENTWISE = (FusedAdam, DeepSpeedCPUAdam, FusedLion, DeepSpeedCPULion, DeepSpeedCPUAdagrad)
_SET_FLAT = 'Set "optimizer_layout": "flat" in the "deepspeed_ext" block'


@dataclass(frozen=True)
class Choice:
    """Made before DeepSpeed puts its partitions into the optimizer's groups."""

    tree: OptimizerTree
    params: list[tuple[Group, list[torch.Tensor]]]
    asked: str | None
    verdict: Verdict

    @staticmethod
    def of(optimizer: Any, asked: str | None, device: torch.device) -> "Choice":
        tree = OptimizerTree(optimizer, foreign_tags=("ds_",))  # an optimizer that knows ZeRO-3 would see a shard
        params = [(group, list(group["params"])) for group in tree.groups().values()]
        shapes = {param: full_shape(param) for _, own in params for param in own if is_optimized_parameter(param)}
        is_known = asked == "flat" or _is_deepspeeds_elementwise(optimizer)
        return Choice(tree, params, asked, Verdict(Needs.ELEMENTS) if is_known else try_out(tree, shapes, device))

    @property
    def wants_whole(self) -> bool:
        return self.asked == "whole" or self.verdict.needs in (Needs.PARAMETERS, Needs.EVERYTHING)

    @property
    def in_one_call(self) -> bool:
        return self.verdict.needs in (Needs.EVERYTHING, Needs.UNKNOWN)

    def settle(self, obstacle: str | None, is_split: bool) -> bool:
        """Whether the layout is whole. `is_split`: no group of ranks has all of the model's parameters."""
        name, (needs, failure) = self.tree.name, self.verdict
        if needs is Needs.OTHER_RANKS:
            obstacle = obstacle or "an optimizer that communicates between ranks itself"
        elif self.in_one_call and is_split and self.wants_whole:
            obstacle = obstacle or "tensor, pipeline or expert parallelism, for an optimizer that may couple parameters"
        if obstacle is not None and self.asked == "whole":
            raise UnsupportedError(f'{name} cannot have "optimizer_layout": "whole" with {obstacle}.')
        if obstacle is not None and needs not in (Needs.ELEMENTS, Needs.UNKNOWN):
            announce(
                f"{name} gets flat slices of the parameters, so its updates may differ from those in one process: the "
                f"whole layout does not support {obstacle}. {_SET_FLAT} to accept that."
            )
        elif needs is Needs.UNKNOWN and not self.wants_whole:
            announce(
                f"{name} gets flat slices of the parameters. Whether that is right is not known, because a copy of it "
                f'failed on small tensors ({failure}). Set "optimizer_layout" to "flat" or "whole" to settle it.'
            )
        elif self.in_one_call:
            cause = f"may couple parameters (its trial ended in {failure})" if failure else "couples its parameters"
            announce(
                f"{name} {cause}, so the first rank steps them all. That rank holds all of the optimizer's state, and "
                "during the step all weights and gradients in fp32."
            )
        elif self.wants_whole and self.asked is None:
            sliced = " Under tensor parallelism those are each rank's slices." * is_split
            announce(f'{name} depends on shapes, so it gets whole parameters ("optimizer_layout": "whole").{sliced}')
        return self.wants_whole and obstacle is None


def _is_deepspeeds_elementwise(optimizer: Any) -> bool:
    """They are not tried: a copy would share their state in C++."""
    step = inspect.unwrap(type(optimizer).step)
    return isinstance(optimizer, _ELEMENTWISE) and step.__module__.startswith("deepspeed.")
