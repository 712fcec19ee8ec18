"""Which layout an optimizer gets, and the line that says why."""

import inspect
from dataclasses import dataclass, replace
from typing import Any

import torch
from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

from ...compat.releases import is_optimized_parameter
from ...errors import UnsupportedError
from ...log import announce
from ...optim.step_hooks import is_hook_table, step_hooks_of
from ...optim.tree import Group, OptimizerTree
from ...optim.trial import Counts, Needs, Verdict, try_out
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
        if asked == "flat":
            return Choice(tree, params, asked, Verdict(Needs.ELEMENTS))
        if _is_deepspeeds_elementwise(optimizer):
            return Choice(tree, params, asked, _try_hooks_alone(optimizer, list(shapes.values())))
        return Choice(tree, params, asked, try_out(tree, shapes, device))

    def given_calls(self, calls: int, groups: int, shows_all_groups: bool) -> "Choice":
        """Takes into account that with flat slices, one update is so many calls of `step()`."""
        harmless = Counts.EVERY_GROUP if not shows_all_groups else Counts.GROUP_IN_USE if calls == groups else 0
        if calls > 1 and self.verdict.needs is Needs.ELEMENTS and self.verdict.counts > harmless:
            return replace(self, verdict=self.verdict._replace(needs=Needs.PARAMETERS))
        return self

    @property
    def wants_whole(self) -> bool:
        return self.asked == "whole" or self.verdict.needs in (Needs.PARAMETERS, Needs.EVERYTHING)

    @property
    def in_one_call(self) -> bool:
        return self.verdict.needs in (Needs.EVERYTHING, Needs.UNKNOWN)

    def settle(self, obstacle: str | None, is_split: bool) -> bool:
        """Whether the layout is whole. `is_split`: no group of ranks has all of the model's parameters."""
        name, (needs, failure, counts) = self.tree.name, self.verdict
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
                f'failed its trial ({failure}). Set "optimizer_layout" to "flat" or "whole" to settle it.'
            )
        elif self.in_one_call:
            cause = f"may couple parameters (its trial ended in {failure})" if failure else "couples its parameters"
            announce(
                f"{name} {cause}, so the first rank steps them all. That rank holds all of the optimizer's state, and "
                "during the step all weights and gradients in fp32."
            )
        elif self.wants_whole and self.asked is None:
            sliced = " Under tensor parallelism those are each rank's slices." * is_split
            cause = "counts its steps" if counts else "depends on shapes"
            announce(f'{name} {cause}, so it gets whole parameters ("optimizer_layout": "whole").{sliced}')
        return self.wants_whole and obstacle is None


class LateHooks:
    """Owns the step hooks that are known to be right on flat slices. A call tries those that have been added since."""

    def __init__(self, optimizer: Any, shapes: list[torch.Size]) -> None:
        self._optimizer, self._shapes, self._known = optimizer, shapes, step_hooks_of(optimizer)

    def __call__(self) -> None:
        if (hooks := step_hooks_of(self._optimizer)) == self._known:
            return
        needs, failure, _ = _try_hooks_alone(self._optimizer, self._shapes)
        if needs in (Needs.PARAMETERS, Needs.EVERYTHING):
            raise UnsupportedError(
                "A step hook that was added to the optimizer after initialize needs whole parameters, and the "
                f"optimizer has flat slices. Add it before initialize. Or: {_SET_FLAT} to accept the slices."
            )
        if needs is Needs.UNKNOWN:
            announce(f"a new step hook sees flat slices, and whether that is right is not known ({failure}).")
        self._known = hooks


def _try_hooks_alone(optimizer: Any, shapes: list[torch.Size]) -> Verdict:
    """Tries the optimizer's hooks on torch's AdamW, where the optimizer itself cannot be copied."""
    if not shapes or not any(step_hooks_of(optimizer)):
        return Verdict(Needs.ELEMENTS)
    params: Any = {torch.nn.Parameter(torch.empty(0, device="cpu")): shape for shape in [*dict.fromkeys(shapes)] * 2}
    substitute = torch.optim.AdamW(params)
    vars(substitute).update({name: value for name, value in vars(optimizer).items() if is_hook_table(name, value)})
    return try_out(OptimizerTree(substitute), params, torch.device("cpu"))


def _is_deepspeeds_elementwise(optimizer: Any) -> bool:
    """They are not tried: a copy would share their state in C++."""
    step = inspect.unwrap(type(optimizer).step)
    return isinstance(optimizer, _ELEMENTWISE) and step.__module__.startswith("deepspeed.")
