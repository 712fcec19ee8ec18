"""The record of an operation that reads a selected weight, or a tensor made from one with no sample in it."""

from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch

from .._torch import base_of
from .calls import Call
from .layers import RULES
from .layers.general import Conditions, pull_back
from .rows import Layout, NotAvailable
from .saving import Kept
from .shares import Share

# In an autograd node's metadata, `owner, number` has that output's tap, and `owner, MIXES` the module in which the node
# makes samples depend on each other.
MIXES = "mixes"

Edge: TypeAlias = tuple[Any, int]  # an autograd node, and which of its outputs


class Source(NamedTuple):
    """A tensor whose gradient is wanted by sample: a selected weight, or the output of a tap that read no sample."""

    key: "str | Tap"  # the weight's name, or that tap
    shape: torch.Size
    edge: Edge | None = None
    is_pure: bool = True  # made from weights and plain numbers alone


class Region(NamedTuple):
    """Where an output lies in the tensor that it is a view of."""

    base_strides: tuple[int, ...]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    def of(self, grad: torch.Tensor) -> torch.Tensor:
        if grad.stride() != self.base_strides:
            grad = grad.new_empty_strided(grad.shape, self.base_strides).copy_(grad)
        return grad.as_strided(self.shape, self.strides, grad.storage_offset() + self.offset)


class Operation(NamedTuple):
    """A call that can be made again. `Kept` stands for its tensors."""

    call: Call
    conditions: Conditions
    operands: list[Kept]  # one for each source
    has_repeats: bool  # as `weight * weight` has, which the rules do not expect


@dataclass(eq=False)
class Tap:
    name: str
    operation: Operation | None  # None for a function that hands a source on unchanged
    sources: list[Source]
    edges: list[Edge]  # to the other operands
    layout: Layout | None  # of the output; None makes it a source in turn
    is_pure: bool
    output_number: int = 0
    region: Region | None = None

    def pull_back(self, share: Share) -> list[Share]:
        """Each source's share, from the output's."""
        if self.operation is None:
            return [share]
        template, conditions, kept_operands, has_repeats = self.operation
        values: dict[Kept, torch.Tensor] = {}

        def value_of(kept: Kept) -> torch.Tensor:
            if kept not in values:
                if (value := kept.get()) is None:
                    raise NotAvailable("one of its operands was changed in place afterwards")
                values[kept] = value
            return values[kept]

        call = template.replace(value_of, Kept)
        operands = [(values[kept], source.shape) for kept, source in zip(kept_operands, self.sources, strict=True)]
        rule = None if has_repeats else RULES.get(call.name)
        shares: list[Any] = [rule and rule(call, operand, shape, share) for operand, shape in operands]
        if all(shares):
            return shares
        if any(operand.shape != shape for operand, shape in operands):
            raise NotAvailable("ZeRO-3 has released the weight by then")
        missing = [operand for (operand, _), found in zip(operands, shares, strict=True) if found is None]
        try:
            general = iter(pull_back(call, conditions, self.output_number, missing, share))
        except RuntimeError as error:  # training must go on
            raise NotAvailable(f"that raised {error!r}") from error
        return [found or next(general) for found in shares]

    def release(self) -> None:
        """As autograd frees what a node has saved."""
        self.operation, self.sources, self.edges = None, [], []


def anchor_of(output: torch.Tensor, is_own_view: bool) -> tuple[Edge, Region | None]:
    """The node that an output's gradient is sure to pass. A view loses its own when it is changed in place."""
    base = base_of(output)
    if base is None or not is_own_view or base.grad_fn is None:
        return (output.grad_fn, output.output_nr), None
    offset = output.storage_offset() - base.storage_offset()
    return (base.grad_fn, base.output_nr), Region(base.stride(), output.shape, output.stride(), int(offset))
