"""What the fetcher knows of a module, and of one call of it."""

from dataclasses import dataclass

import torch

from .zero_param import ZeroParam


@dataclass(eq=False)
class Unit:
    """A module, and the parameters that are gathered for it: those of a whole block, or else its own."""

    module: torch.nn.Module
    params: list[ZeroParam]
    persistent: list[ZeroParam]
    is_root: bool


@dataclass(eq=False)
class Call:
    """One forward of a unit. `params` also gains those of other modules that it reaches for."""

    unit: Unit
    params: list[ZeroParam]
    has_graph: bool
    start: int
    end: int = 0
    handling: BaseException | None = None  # the exception, if the call began inside an `except` block
