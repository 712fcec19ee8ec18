"""The transposed weights that linear layers have saved for backward.

Such a view would keep a released weight alive. So it is lazy from the end of its block's forward, and gets the weight's
values back for its block's backward. A backward pass that enters the block by a side door finds it lazy, and gathers.
"""

from operator import attrgetter
from typing import Any

import torch

from .._torch import base_of
from ..lazy import LazyTensor, Source
from .weight import Weight

_WHOLE, _HOLLOW = attrgetter("whole"), attrgetter("hollow")


class _SavedView(LazyTensor):
    @property
    def source(self) -> Source:
        param: Any = base_of(self)
        return param.zero_weight.access.storage()


class SavedViews:
    """Owns those of one call."""

    __slots__ = "mask", "views", "weights"

    def __init__(self) -> None:
        self.views: list[torch.Tensor] = []
        self.weights: list[Weight] = []
        self.mask = 0  # the weights that linear layers have used, which backward therefore needs in no other form

    def release(self) -> None:
        if weights := self.weights:
            weights[0].calls.rebind(self.views, list(map(_HOLLOW, weights)), _SavedView, True, True)

    def restore(self) -> None:
        """This rank must have the weights."""
        if weights := self.weights:
            weights[0].calls.rebind(self.views, list(map(_WHOLE, weights)), _SavedView, False, True)
