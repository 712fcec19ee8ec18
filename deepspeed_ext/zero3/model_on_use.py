"""An engine's weights under "gather_on_use". See Note [Covering] in weight_on_use.py."""

import collections

import torch
from torch import nn

from ..gradients.param_index import ParamIndex
from ..patching import Patches
from .fetcher import Exposure
from .gatherer import ParamGatherer
from .wants import Need
from .weight_on_use import WeightOnUse, take_back_loans, weights_in
from .zero_param import ZeroParam

_MOST_KEPT = 2  # a loss in chunks comes back to its weight and its bias


class ModelOnUse(Exposure):
    """Provides weights through the engine's gatherer, and owns the last few that the program has read."""

    def __init__(self, gatherer: ParamGatherer, param_index: ParamIndex, patches: Patches) -> None:
        self._gatherer, self._param_index, self._patches = gatherer, param_index, patches
        self._recent: collections.deque[ZeroParam] = collections.deque()
        self.take_charge()

    def take_charge(self) -> None:
        self._recent.clear()
        for name, param in self._param_index.params.items():
            if WeightOnUse.is_possible(param) and param in self._gatherer.of:
                weight = WeightOnUse(param, name)
                self._patches.on_undo(weight.provider.note_write)
                self._patches.set(weight, "provider", self)

    def whole(self, weight: WeightOnUse) -> torch.Tensor:
        each = self._gatherer.of[weight.param]
        self._drop_recent(keep=_MOST_KEPT - 1)
        self._gatherer.fetch([each], Need.PROGRAM)
        whole = weight.param.data
        self._recent.append(each)
        if not each.users:
            weight.cover()
        return whole

    def note_write(self) -> None:
        self._gatherer.transport.served.publish()

    def begin_pass(self) -> None:
        take_back_loans()
        self._drop_recent(keep=0)
        for weight in self._whole_ones():
            weight.param.__class__ = nn.Parameter

    def note_holders(self) -> None:
        for each in self._recent:
            if each.users and each.is_whole:
                each.param.__class__ = nn.Parameter

    def end_pass(self) -> None:
        for weight in self._whole_ones():
            weight.cover()

    def _whole_ones(self) -> list[WeightOnUse]:
        params = [each.param for each in (*self._gatherer.persistent, *self._gatherer.live) if each.is_whole]
        return [weight for weight in weights_in(params) if weight.is_active]

    def _drop_recent(self, keep: int) -> None:
        while len(self._recent) > keep:
            if not (each := self._recent.popleft()).users and not each.is_persistent:
                self._gatherer.evict([each])
