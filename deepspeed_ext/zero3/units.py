"""What the fetcher knows of a module, and of one call of it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..comm.ops import Kind, Op


class Unit(NamedTuple):
    """A module, and the parameters that are gathered for it."""

    module: torch.nn.Module
    label: str
    params: list[Any]
    is_root: bool
    forward: Op
    backward: Op

    @classmethod
    def of(cls, module: torch.nn.Module, label: str, params: list[Any], is_root: bool) -> "Unit":
        return cls(module, label, params, is_root, Op(Kind.RUN, label), Op(Kind.RUN_BACKWARD, label))


@dataclass(eq=False)
class Call:
    """One forward of a unit. `params` also gains those of other modules that it reaches for."""

    unit: Unit
    params: list[Any]
    start: int
    end: int = 0
    handling: BaseException | None = None  # the exception, if the call began inside an `except` block
