"""The transposed weights that linear layers have saved for backward.

Such a view would keep a released weight alive. So it is lazy from the end of its block's forward, and gets the weight's
values back for its block's backward. A backward pass that enters the block by a side door finds it lazy, and gathers.
"""

from operator import attrgetter
from typing import Any

import torch

from .._torch import base_of, references_to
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
        self.mask = 0  # the weights that linear layers have used

    def are_all_users(self, params: list[Any], trainable: int) -> bool:
        """Whether no other node has saved one of `mask`'s parameters: C++ and compiled code cannot use a lazy one.

        What else refers to a parameter is its Python object, and the node that accumulates its gradient.
        """
        return sum(map(references_to, params)) <= len(params) + (self.mask & trainable).bit_count() + len(self.views)

    def release(self) -> None:
        if weights := self.weights:
            weights[0].calls.rebind(self.views, list(map(_HOLLOW, weights)), _SavedView, True, True)

    def restore(self) -> None:
        """This rank must have the weights."""
        if weights := self.weights:
            weights[0].calls.rebind(self.views, list(map(_WHOLE, weights)), _SavedView, False, True)
