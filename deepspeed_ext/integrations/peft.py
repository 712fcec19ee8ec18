"""Makes it loud when a PEFT merge under ZeRO-3 would be lost.

PEFT adds the adapter to `weight.data` and marks the layer as merged, after which its forward leaves the adapter out.
A `GatheredParameters` block without a `modifier_rank` throws that sum away.
"""

import functools
from typing import Any

import torch

from ..errors import DeepSpeedExtError
from ..patching import Patches
from ..zero3.params import has_partition, is_gathered_by_user, partition_version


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
        super().append(adapter)
        self._versions = self._partition_versions() if any(map(is_gathered_by_user, self._params)) else None

    def check_written_back(self) -> None:
        if not self or self._versions is None or any(map(is_gathered_by_user, self._params)):
            return
        is_lost, self._versions = self._versions == self._partition_versions(), None
        if is_lost:
            self.clear()
            raise DeepSpeedExtError(
                f"The merge of {self._name} was lost, because its GatheredParameters block had no modifier_rank. "
                "The adapter is active again. Merge outside the block, on every rank."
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
