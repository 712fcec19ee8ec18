"""Weights that stay whole. The program can write to either copy: the parameter, or its partition."""

import contextlib
from collections.abc import Iterator

import torch

from .._torch import DATA, version_of, without_function_modes
from ..patching import Patches
from .gatherer import ParamGatherer
from .params import is_gathered_by_user
from .weight import WHOLE
from .zero_param import ZeroParam


class _WatchedPartition(torch.Tensor):
    """A write through `.data` leaves the version as it was, so each use of `.data` counts as one."""

    __torch_function__ = torch.nn.Parameter.__torch_function__  # results are plain tensors

    @property
    def data(self) -> torch.Tensor:
        torch.autograd.graph.increment_version(self)
        return DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(self)
        DATA.__set__(self, value)


class PersistentWeights:
    """Owns the version that each partition had when it was last like its parameter. `among` narrows a call down."""

    def __init__(self, gatherer: ParamGatherer, patches: Patches) -> None:
        self._gatherer, self._all = gatherer, gatherer.persistent
        self._versions = {each: 0 for each in self._all if each.numel and not each.is_on_disk}
        for each in self._versions:
            patches.set(each.partition, "__class__", _WatchedPartition)
        self.mark_alike()

    def mark_alike(self, among: list[ZeroParam] | None = None) -> None:
        versions = self._versions
        for each in versions if among is None else filter(versions.__contains__, among):
            versions[each] = version_of(each.param.ds_tensor)

    def restore(self) -> None:
        """Gathers those that DeepSpeed's code has partitioned, or whose partitions were written to."""
        self._drop_stale(self._all)
        if missing := [each for each in self._all if each.weight.state is not WHOLE]:
            self._gatherer.fetch(missing)
            self.mark_alike(missing)

    @contextlib.contextmanager
    def restored_in_place(self) -> Iterator[None]:
        """Afterwards each has its storage again, which the program may hold: in a `state_dict()`, or for an EMA."""
        before = {each: each.weight.whole for each in self._all if each.numel and each.weight.state is WHOLE}
        yield
        self.restore()
        for each, old in before.items():
            weight, new = each.weight, each.weight.whole
            is_like = old.dtype == new.dtype == weight.stored_dtype and old.device == new.device
            if is_like and not (old.is_set_to(new) or weight.is_its_partition or old.is_inference()):
                weight.free()
                weight.install(old.copy_(new))

    def keep_writes(self, among: list[ZeroParam] | None = None) -> None:
        """Brings the partitions up to date."""
        self._drop_stale(among := self._all if among is None else among)
        written = [each for each in among if each.weight.state is WHOLE and not each.weight.is_unwritten()]
        for each in written:
            each.weight.keep_writes()
        self.mark_alike(written)

    def _drop_stale(self, among: list[ZeroParam]) -> None:
        versions = self._versions
        with without_function_modes():  # which is quicker for a subclass
            stale = [each for each in among if each in versions and versions[each] != version_of(each.param.ds_tensor)]
        for each in stale:
            if not is_gathered_by_user(each.param):
                each.weight.free()
                self.mark_alike([each])
