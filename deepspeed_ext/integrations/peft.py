"""Makes it loud when a PEFT merge under ZeRO-3 would be lost.

PEFT adds the adapter to `weight.data` and marks the layer as merged, after which its forward leaves the adapter out.
Under ZeRO-3 that sum is thrown away unless the weight was gathered for writing.
"""

import functools
from typing import Any

import torch

from ..errors import DeepSpeedExtError
from ..patching import Patches
from ..zero3.disk import write_back
from ..zero3.params import has_partition, is_always_whole, is_gathered_by_user, partition_version
from ..zero3.weight_on_use import weight_of

_REMEDY = (
    "Merge inside `with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):` on every rank, "
    'or set "gather_on_use": true.'
)


class _MergedAdapters(list[str]):
    """A layer's list of merged adapters, to which PEFT appends right after each merge."""

    def __init__(self, name: str, layer: Any) -> None:
        super().__init__(layer.merged_adapters)
        self._name = name
        self._params = list(filter(has_partition, layer.parameters()))
        self._versions: list[int] | None = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return list, (list(self),)  # a copy of the model has no partitions

    def append(self, adapter: str) -> None:
        kept = [param for param in self._params if not weight_of(param) or is_gathered_by_user(param)]  # else written
        outside = [param for param in kept if not is_gathered_by_user(param)]
        if not all(map(is_always_whole, outside)):
            for param in outside:
                param.partition()  # drops what was just added to a weight that happened to be whole
            raise DeepSpeedExtError(f"Cannot merge the adapter of {self._name}: ZeRO-3 has it partitioned. {_REMEDY}")
        super().append(adapter)
        for param in outside:
            write_back(param, param)
        self._note_write()
        self._versions = self._partition_versions() if len(outside) < len(kept) else None

    def pop(self, *index: Any) -> str:
        """PEFT calls it right before it takes an adapter out of the weights again."""
        self._note_write()
        return super().pop(*index)

    def _note_write(self) -> None:
        """PEFT writes through `.data`, which torch does not count."""
        whole = [param for param in self._params if is_always_whole(param) and not is_gathered_by_user(param)]
        whole = [param for param in whole if not weight_of(param)]
        torch.autograd.graph.increment_version(whole)

    def check_written_back(self) -> None:
        if not self or self._versions is None or any(map(is_gathered_by_user, self._params)):
            return
        is_lost, self._versions = self._versions == self._partition_versions(), None
        if is_lost:
            self.clear()
            raise DeepSpeedExtError(
                f"The merge of {self._name} was lost, because its GatheredParameters block had no modifier_rank. "
                f"The adapter is active again. {_REMEDY}"
            )

    def _partition_versions(self) -> list[int]:
        return list(map(partition_version, self._params))


def guard_merges(model: torch.nn.Module, patches: Patches) -> None:
    guards = []
    for name, layer in model.named_modules():
        if isinstance(merged := vars(layer).get("merged_adapters"), list):
            guards.append(guard := _MergedAdapters(name, layer))
            patches.set(layer, "merged_adapters", guard)
            patches.on_undo(functools.partial(merged.__setitem__, slice(None), guard))

    @torch.compiler.disable
    def check(*unused: Any) -> None:
        problems = []
        for guard in filter(None, guards):
            try:
                guard.check_written_back()
            except DeepSpeedExtError as problem:
                problems.append(problem)
        if problems:
            raise problems[0]

    if guards:
        # PEFT's wrappers call `forward` directly, and `generate` on the model inside.
        for entry in {model, getattr(model, "get_base_model", lambda: model)()}:
            patches.add_hook(entry.register_forward_pre_hook(check))
