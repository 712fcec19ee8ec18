"""Sets of a model's parameters. They are bit sets, so that a pass keeps its books once for each block."""

from typing import Any, NamedTuple

from ..reduction.bit_sets import BySet, set_bits
from .weight import Weight
from .zero_param import ZeroParam


class ParamSet(NamedTuple):
    mask: int
    params: list[ZeroParam]
    weights: list[Weight]
    tensors: list[Any]
    numel: int


class ParamSets:
    """Owns what is known of the sets that have come up lately."""

    def __init__(self, params: list[ZeroParam]) -> None:
        def of(mask: int) -> ParamSet:
            members = [params[index] for index in set_bits(mask)]
            weights, tensors = [each.weight for each in members], [each.param for each in members]
            return ParamSet(mask, members, weights, tensors, sum(each.numel for each in members))

        self.of = BySet(of, 4 * len(params) + 64).__getitem__
