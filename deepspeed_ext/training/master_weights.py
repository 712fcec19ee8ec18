"""The optimizer's own copy of the weights: where each parameter lies in it, and how to change or keep that part."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from ..patching import replaced
from ..runtime.stages.base import Stage
from ..runtime.stages.bf16 import Bf16Stage
from ..runtime.stages.stage0 import FusedStage0, UnfusedStage0
from ..runtime.stages.stage1_2 import Stage1And2
from ..runtime.stages.stage3 import Stage3
from ..zero3.disk import is_on_disk, partition_of


class Part(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter, which lie in `master` from `offset` on."""

    master: torch.Tensor
    offset: int
    start: int
    stop: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """In `master`, or in optimizer state of its shape."""
        return tensor.detach().view(-1)[self.offset : self.offset + self.stop - self.start]


def parts_of(stage: Stage) -> dict[torch.Tensor, Part]:
    """This rank's, for every parameter that has a master copy."""
    optimizer, parts = stage.optimizer, {}
    if isinstance(stage, Stage3):
        for each in stage.layouts:
            group, offset, _ = optimizer.grad_position[optimizer.get_param_id(each.param)]
            parts[each.param] = Part(optimizer.fp32_partitioned_groups_flat[group], offset, each.start, each.stop)
    elif isinstance(stage, Stage1And2):
        for each in stage.layouts:
            assert each.placement is not None
            master = optimizer.single_partition_of_fp32_groups[each.placement.group]
            parts[each.param] = _cut(master, each.placement.offset - each.group.rank * master.numel(), each.numel)
    elif isinstance(stage, Bf16Stage):
        for params, master in zip(optimizer.bf16_groups, optimizer.fp32_groups_flat_partition, strict=True):
            parts |= _side_by_side(stage, params, master, stage.group_of(params[0]).rank * master.numel())
    elif isinstance(stage, FusedStage0):
        for params, master in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
            parts |= _side_by_side(stage, params, master, 0)
    elif isinstance(stage, UnfusedStage0):
        for params, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            parts |= {param: _cut(master, 0, master.numel()) for param, master in zip(params, masters, strict=True)}
    return parts


def _side_by_side(stage: Stage, params: list[Any], master: torch.Tensor, first: int) -> dict[torch.Tensor, Part]:
    parts, offset = {}, -first
    numels = {layout.param: layout.numel for layout in stage.layouts}  # the program may have resized one since
    for param in params:
        parts[param] = _cut(master, offset, numels[param])
        offset += numels[param]
    return parts


def _cut(master: torch.Tensor, offset: int, numel: int) -> Part:
    """`offset` is the parameter's first element, counted from this rank's first, so it may lie outside."""
    start, stop = (min(max(bound - offset, 0), numel) for bound in (0, master.numel()))
    return Part(master, max(offset, 0), start, stop)


@torch.no_grad()
def take_over(part: Part, written: torch.Tensor) -> None:
    """Elements that the write left as they were keep their fp32 digits."""
    is_strided = not part.master.is_contiguous()  # then it is a whole parameter's
    master = part.master.detach() if is_strided else part.of(part.master)
    written = written.to(master.device).view(master.shape)
    master.copy_(torch.where(master.to(written.dtype) == written, master, written))


def take_over_partitions(stage: Stage, written: set[torch.Tensor]) -> None:
    """On stage 3. It goes by sub-groups, because one on NVMe is read and written as a whole."""
    parts = parts_of(stage) if written else {}
    for group, members in enumerate(stage.optimizer.fp16_groups if parts else ()):
        if members := [param for param in members if param in written]:
            with stage.optimizer.state_in_memory(group):
                for param in members:
                    part = parts[param]
                    take_over(part, partition_of(param)[: part.stop - part.start])


@torch.no_grad()
def return_to_flat_buffer(stage: Stage, params: Iterable[torch.Tensor]) -> None:
    """After `param.data = ...`. The other optimizers do it at each step."""
    if not isinstance(stage, Bf16Stage):
        return
    moved, optimizer = set(params), stage.optimizer
    for group, flat in zip(optimizer.bf16_groups, optimizer.bf16_groups_flat, strict=True):
        for param, part in _side_by_side(stage, group, flat, 0).items():
            if param in moved:
                param.data = part.of(flat).view(param.shape).copy_(param)


@contextlib.contextmanager
def held_still(stage: Stage, params: list[torch.Tensor]) -> Iterator[None]:
    """In this block the optimizer's step leaves `params` and their state as they are, though it sees flat tensors."""
    wrapper = stage.optimizer
    with contextlib.ExitStack() as undo:
        if hasattr(wrapper, "whole"):  # that layout can leave them out
            undo.enter_context(replaced(wrapper, frozen=set(params)))
        elif params:
            parts = parts_of(stage)
            frozen = {param: parts[param] for param in params}
            for optimizer in filter(None, [wrapper.optimizer, getattr(wrapper, "backup_optimizer", None)]):
                around = _step_without if isinstance(stage, UnfusedStage0) else _step_around
                step = functools.partial(around, optimizer, optimizer.step, frozen)
                undo.enter_context(replaced(optimizer, step=functools.update_wrapper(step, optimizer.step)))
        yield


def _step_without(optimizer: Any, step: Callable[..., Any], frozen: dict[Any, Part], *args: Any, **kwargs: Any) -> Any:
    """Each parameter has a master of its own, which the optimizer skips if it has no gradient."""
    for part in frozen.values():
        part.master.grad = None
    return step(*args, **kwargs)


def _step_around(optimizer: Any, step: Callable[..., Any], frozen: dict[Any, Part], *args: Any, **kwargs: Any) -> Any:
    stepped = {id(master) for group in optimizer.param_groups for master in group["params"]}
    with contextlib.ExitStack() as afterwards:
        for param, part in frozen.items():
            if id(part.master) not in stepped or part.start == part.stop:
                continue
            saved = {key: part.of(tensor).clone() for key, tensor in _elementwise(optimizer, part).items()}
            afterwards.callback(_restore, optimizer, param, part, saved)
        return step(*args, **kwargs)


def _elementwise(optimizer: Any, part: Part) -> dict[str, torch.Tensor]:
    """The master, and the state that has a number for each of its elements."""
    tensors = {"": part.master, **optimizer.state.get(part.master, {})}
    return {
        key: value
        for key, value in tensors.items()
        if isinstance(value, torch.Tensor) and value.is_floating_point() and value.shape == part.master.shape
    }


def _restore(optimizer: Any, param: Any, part: Part, saved: dict[str, torch.Tensor]) -> None:
    for key, tensor in _elementwise(optimizer, part).items():
        if key in saved:
            part.of(tensor).copy_(saved[key])
        elif key in ("momentum_buffer", "exp_avg", "exp_avg_sq"):  # new in this step, and weight decay has entered it
            part.of(tensor).zero_()
    if hasattr(param, "ds_tensor") and not is_on_disk(param):  # DeepSpeed's CPU Adam may have written it already
        param.ds_tensor.data[: part.stop - part.start].copy_(saved[""])
