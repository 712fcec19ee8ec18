"""For each kind of layer, how the samples' shares of an output's gradient give their shares of an operand's.

A rule takes the call, the operand with its true shape, and the output's share. None leaves it to `general`.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch

from ..calls import Call
from ..shares import Share
from . import convolution, elementwise, embedding, linear, normalization, reshaping

Rule: TypeAlias = Callable[[Call, torch.Tensor, torch.Size, Share], Share | None]

RULES: dict[str, Rule] = {
    **convolution.RULES,
    **elementwise.RULES,
    **embedding.RULES,
    **linear.RULES,
    **normalization.RULES,
    **reshaping.RULES,
}

# Their gradients depend on their operands' shapes alone, so nothing is kept for them.
NEED_NO_VALUES = frozenset({"add", "sub", *reshaping.RULES})
