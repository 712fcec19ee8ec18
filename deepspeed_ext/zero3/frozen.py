"""Notices writes to the partitions of frozen persistent parameters, as when a teacher follows a model by EMA.

Such a parameter is gathered once and then stays whole, so forward would go on with the old values.
"""

import torch

from .._torch import DATA, version_of
from ..patching import Patches
from .zero_param import ZeroParam


class _WatchedPartition(torch.Tensor):
    """A write through `.data` leaves the version as it was, so each use of `.data` counts as one."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors
    data_uses = 0

    @property
    def data(self) -> torch.Tensor:
        self.data_uses += 1
        return DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.data_uses += 1
        DATA.__set__(self, value)


class FrozenPartitions:
    """Owns the count of writes that each partition had when its parameter was last brought up to date."""

    def __init__(self, persistent: list[ZeroParam], patches: Patches) -> None:
        frozen = [each for each in persistent if each.numel and not each.param.requires_grad]
        self._params = [each for each in frozen if not each.is_on_disk]  # the others cannot be written in place
        for each in self._params:
            patches.set(each.partition, "__class__", _WatchedPartition)
        self._writes = self._count()

    def written(self) -> list[ZeroParam]:
        """Since the last call."""
        before, self._writes = self._writes, self._count()
        if before == self._writes:
            return []
        return [each for each, old, new in zip(self._params, before, self._writes, strict=True) if old != new]

    def _count(self) -> list[int]:
        partitions = (each.param.ds_tensor for each in self._params)
        return [version_of(partition) + getattr(partition, "data_uses", 0) for partition in partitions]
