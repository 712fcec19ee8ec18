"""Notices writes to the partitions of frozen persistent parameters, as when a teacher follows a model by EMA.

Such a parameter is gathered once and then stays whole, so forward would go on with the old values.
"""

from typing import Any

import torch

from .._torch import version_of
from ..patching import Patches
from .disk import is_on_disk

_DATA: Any = torch.Tensor.data


class _WatchedPartition(torch.Tensor):
    """A write through `.data` leaves the version as it was, so each use of `.data` counts as one."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors
    data_uses = 0

    @property
    def data(self) -> torch.Tensor:
        self.data_uses += 1
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.data_uses += 1
        _DATA.__set__(self, value)


class FrozenPartitions:
    """Owns the count of writes that each partition had when its parameter was last brought up to date."""

    def __init__(self, persistent: list[Any], patches: Patches) -> None:
        frozen = [param for param in persistent if param.ds_numel and not param.requires_grad]
        self.params = [param for param in frozen if not is_on_disk(param)]  # the others cannot be written in place
        for param in self.params:
            patches.set(param.ds_tensor, "__class__", _WatchedPartition)
        self._writes = self._count()

    def written(self) -> int:
        """A bit set over `params`, of those written since the last call."""
        before, self._writes = self._writes, self._count()
        if before == self._writes:
            return 0
        return sum(1 << i for i, (old, new) in enumerate(zip(before, self._writes, strict=True)) if old != new)

    def _count(self) -> list[int]:
        return [version_of(param.ds_tensor) + getattr(param.ds_tensor, "data_uses", 0) for param in self.params]
