"""Sets of a model's parameters. They are bit sets, so that a pass keeps its books once for each block."""

import functools
from typing import NamedTuple

from ..reduction.reducer import set_bits
from .weight import Weight
from .zero_param import ZeroParam


class ParamSet(NamedTuple):
    mask: int
    params: list[ZeroParam]
    weights: list[Weight]
    numel: int


class ParamSets:
    """Owns what is known of the sets that have come up lately."""

    def __init__(self, params: list[ZeroParam]) -> None:
        @functools.lru_cache(maxsize=4 * len(params) + 64)
        def of(mask: int) -> ParamSet:
            members = [params[index] for index in set_bits(mask)]
            return ParamSet(mask, members, [each.weight for each in members], sum(each.numel for each in members))

        self.of = of
