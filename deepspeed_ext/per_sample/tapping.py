"""Puts taps on the operations of a forward pass."""

import functools
import weakref
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction

from .._torch import base_of, builtin_linear, shares_storage, version_of
from .calls import Call
from .layers import NEED_NO_VALUES, RULES
from .layers.general import Conditions
from .rows import Rows
from .saving import Held, Kept, ShapeOnly, run_and_borrow
from .taps import Edge, Operation, Source, Tap, anchor_of
from .tracking import Tracker


class Tapper:
    def __init__(self, weights: dict[int, Source], tracker: Tracker) -> None:
        self.weights, self._tracker = weights, tracker
        self._shared: dict[int, tuple[weakref.ref[torch.Tensor], Source, bool, int]] = {}  # is only an alias; version

    def has_source(self, tensors: list[torch.Tensor]) -> bool:
        for key in map(id, tensors):  # noqa: SIM110  (it runs for every call, and `any` takes twice as long)
            if key in self.weights or key in self._shared:
                return True
        return False

    def source_of(self, tensor: torch.Tensor) -> Source | None:
        if not tensor.requires_grad:
            return None
        if (entry := self._shared.get(id(tensor))) is None:
            return self.weights.get(id(tensor))
        _, source, is_alias, version = entry
        if version != version_of(tensor):  # changed through a view, which the audit will find
            return None
        return self._see_through(tensor, source) if is_alias else source

    def note_alias(self, alias: torch.Tensor, original: torch.Tensor) -> None:
        """Made under no_grad, so perhaps the output of an autograd function that hands its input on, as ZeRO-3's do."""
        if source := self.source_of(original):
            self._remember(alias, source, is_alias=True)

    def adopt(self, tensor: torch.Tensor, rows: Rows) -> None:
        """A source turns out to be an input of the model."""
        tap = self._shared.pop(id(tensor))[1].key
        assert isinstance(tap, Tap)
        tap.layout = rows

    def run(self, call: Call, operands: list[torch.Tensor]) -> Any:
        distinct = {id(tensor): tensor for tensor in operands}
        sources = {key: source for key, tensor in distinct.items() if (source := self.source_of(tensor))}
        if not sources:
            return self._tracker.run(call, operands)
        if _will_be_cast(call) and id(call.args[0]) not in sources:
            call = call._replace(args=(self._cast(call.args[0]), *call.args[1:]))
            operands = call.operands()
            distinct = {id(tensor): tensor for tensor in operands}

        others = [tensor for key, tensor in distinct.items() if key not in sources]
        is_pure = not others and all(source.is_pure for source in sources.values())
        if call.in_place and (base := base_of(operands[0])) is not None:
            others.append(base)
        edges = [(node, tensor.output_nr) for tensor in others if (node := tensor.grad_fn) is not None]
        conditions = Conditions.now(operands[0].device, may_be_random=call.name not in RULES)
        kept: dict[int, Kept] = {}
        if _needs_no_values(call, sources):
            kept = {key: ShapeOnly(tensor) for key, tensor in distinct.items()}
            result = self._tracker.run(call, operands)
        else:
            if call.in_place:
                kept[id(operands[0])] = Held(operands[0].detach().clone())
            result, borrowed = run_and_borrow(lambda: self._tracker.run(call, operands), operands)
            kept = borrowed | kept
        if not call.in_place and isinstance(result, tuple) and type(result) is tuple:
            result = tuple(_on_own_node(item, operands) for item in result)

        def keep(tensor: torch.Tensor) -> Kept:
            if id(tensor) not in kept:
                kept[id(tensor)] = Held(tensor) if id(tensor) in distinct else ShapeOnly(tensor)
            return kept[id(tensor)]

        operation = Operation(
            call.replace(keep), conditions, [kept[key] for key in sources], len(distinct) < len(operands)
        )
        for number, output in enumerate(call.outputs(result)):
            if output.grad_fn is None or (id(output) in distinct and not call.in_place):
                continue
            is_new_view = not call.in_place and _is_view_of(output, operands)
            edge, region = anchor_of(output, not is_new_view)
            layout = None if is_new_view and not others else self._tracker.layout(output)
            tap = Tap(call.name, operation, [*sources.values()], edges, layout, is_pure, number, region)
            self._attach(tap, edge, output)
        return result

    def _attach(self, tap: Tap, edge: Edge, output: torch.Tensor) -> Source:
        edge[0].metadata[self._tracker.owner, edge[1]] = tap
        source = Source(tap, output.shape, edge, tap.is_pure)
        if tap.layout is None:
            self._remember(output, source, is_alias=False)
        else:
            self._shared.pop(id(output), None)
        return source

    def _remember(self, tensor: torch.Tensor, source: Source, is_alias: bool) -> None:
        forget = functools.partial(self._shared.pop, id(tensor))
        self._shared[id(tensor)] = weakref.ref(tensor, forget), source, is_alias, version_of(tensor)

    def _see_through(self, alias: torch.Tensor, source: Source) -> Source | None:
        node = alias.grad_fn
        if not isinstance(node, BackwardCFunction) or sum(edge[0] is not None for edge in node.next_functions) != 1:
            return None
        tap = Tap(node.name().removesuffix("Backward"), None, [source], [], None, source.is_pure)
        return self._attach(tap, (node, alias.output_nr), alias)

    def _cast(self, input: torch.Tensor) -> torch.Tensor:
        """As autocast is about to, so that we keep the copy that autograd keeps, and not the original too."""
        dtype = torch.get_autocast_dtype(input.device.type)
        return self._tracker.run(Call("to", torch.Tensor.to, (input, dtype), {}, False), [input])


def _will_be_cast(call: Call) -> bool:
    if call.func is not builtin_linear or not call.args or (input := call.args[0]).dtype != torch.float32:
        return False
    return torch.is_autocast_enabled(input.device.type) and not (input.is_leaf and input.requires_grad)


def _needs_no_values(call: Call, sources: dict[int, Source]) -> bool:
    if call.name == "getitem":
        return len(call.operands()) == 1
    if call.name == "linear":  # the bias alone
        return id(call.argument(0, "input")) not in sources and id(call.argument(1, "weight")) not in sources
    return call.name in NEED_NO_VALUES


def _is_view_of(output: torch.Tensor, operands: list[torch.Tensor]) -> bool:
    return base_of(output) is not None and any(shares_storage(output, operand) for operand in operands)


def _on_own_node(output: Any, operands: list[torch.Tensor]) -> Any:
    """Of several outputs one may be computed from another, whose tap would then see its gradient too."""
    if not isinstance(output, torch.Tensor) or output.grad_fn is None or _is_view_of(output, operands):
        return output
    return _Separate.apply(output)


class _Separate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, output: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> torch.Tensor | None:
        return grad
