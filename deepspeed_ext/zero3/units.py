"""What the fetcher knows of a module, and of one call of it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from .saved_views import SavedViews


@dataclass(eq=False)
class Unit:
    """A module, and the bit set of the parameters that are gathered for it: those of a whole block, or else its own."""

    module: torch.nn.Module
    mask: int
    persistent: int
    is_root: bool


@dataclass(eq=False, slots=True)
class Call:
    """One forward of a unit. `mask` also gains the parameters of other modules that it reaches for."""

    unit: Unit
    has_graph: bool
    start: int
    first_node: int  # autograd's count when it began
    handling: BaseException | None  # the exception, if the call began inside an `except` block
    begin_backward: Callable[["Call"], None]
    saved: SavedViews
    mask: int = 0
    end: int = 0

    def announce(self, grads: object = None) -> None:
        """Backward has come to something that this call has made."""
        self.begin_backward(self)


class Holds:
    """Owns who needs which parameters whole. The holders are few: the calls under way, in forward and backward."""

    def __init__(self) -> None:
        self.calls: list[Call] = []  # in forward, outermost first
        self.mask = 0
        self._masks: list[int] = []

    def add(self, mask: int) -> None:
        self._masks.append(mask)
        self.mask |= mask

    def extend(self, old: int, more: int) -> None:
        self.remove(old)
        self.add(old | more)

    def remove(self, mask: int) -> None:
        if mask in self._masks:
            self._masks.remove(mask)
        self.mask = 0
        for other in self._masks:
            self.mask |= other

    def clear(self) -> None:
        self._masks.clear()
        self.mask = 0
