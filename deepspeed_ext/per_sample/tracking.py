"""Follows the samples from the model's inputs through every operation."""

import functools
from typing import Any

import torch

from .._torch import TorchDispatchMode, inside_func_transform, shares_storage, without_function_modes
from . import axes, provenance
from .calls import Call, describe
from .rows import Batch, Layout, Mixed, NotAvailable, Owner, Rows, Scattered, layout_of, mark, mark_elements, signature

# These return views, which their storage's mark describes, or tensors that take nothing from their operand.
_NEED_NO_RULE = frozenset(
    "view view_as t T mT transpose permute unsqueeze squeeze expand expand_as split chunk unbind narrow select "
    "unflatten movedim detach data requires_grad new_zeros new_ones new_empty new_full new_tensor".split()
)
_ATTENTION = frozenset(["scaled_dot_product_attention", "matmul", "bmm"])
_NEW: Any = object()
_describe = functools.cache(describe)


class Tracker(TorchDispatchMode):
    """Is entered only for a function with no rule of its own, to see the operators that it is made of."""

    def __init__(self, owner: Owner) -> None:
        super().__init__()
        self.owner = owner
        self.in_model = False
        self.mixing: list[torch.Tensor] = []  # operands through which the last call made samples depend on each other
        self.known: dict[Any, Rows | None] = {}  # by a call's signature, the mark that its result gets

    def layout(self, tensor: torch.Tensor) -> Layout | None:
        return layout_of(tensor, self.owner, self.in_model)

    def run(self, call: Call, operands: list[torch.Tensor]) -> Any:
        if call.name in _NEED_NO_RULE or (call.name == "getitem" and len(operands) == 1 and _is_basic(call.args[1])):
            return call.run()
        if inside_func_transform():  # whose wrappers hide the marks, which the operators beneath them see
            with self:
                return call.run()
        if call.in_place or "out" in call.kwargs or not self.in_model or call.name not in axes.FUNCTIONS:
            return self._run_by_rule(call, operands)
        try:  # a model's layers are alike, so most calls have been seen before
            key = call.func, signature((*call.args, *call.kwargs.items()) if call.kwargs else call.args, self.owner)
            rows = self.known.get(key, _NEW)
        except (
            NotAvailable,
            RuntimeError,
            TypeError,
        ):  # also for a tensor with no storage, or an argument with no hash
            return self._run_by_rule(call, operands)
        if rows is _NEW:
            return self._run_and_learn(key, call, operands)
        result = call.run()
        if rows is not None and not shares_storage(result, operands[0]):
            mark(result, rows)
        return result

    def _run_and_learn(self, key: Any, call: Call, operands: list[torch.Tensor]) -> Any:
        result = self._run_by_rule(call, operands)
        if isinstance(result, torch.Tensor) and not self.mixing:
            layout = self.layout(result)
            if layout is None or (
                isinstance(layout, Rows) and not layout.batch.documents
            ):  # masks' values matter there
                self.known[key] = layout
        return result

    def _run_by_rule(self, call: Call, operands: list[torch.Tensor]) -> Any:
        if not (marked := self._marked(operands)):
            return call.run()
        if (documents := marked[0][1].batch.documents) and call.name in _ATTENTION:
            layouts = [self.layout(each) for each in call.args[:3] if isinstance(each, torch.Tensor)]
            with without_function_modes(), torch.no_grad():
                is_apart = documents.attend(call, layouts)
            if is_apart is not None:
                mark(result := call.run(), Rows(documents.batch, result.ndim - 2, 1))
                self.mixing += [] if is_apart else operands
                return result
        if (rule := axes.FUNCTIONS.get(call.name)) is None:
            with self:
                return call.run()
        result = call.run()
        self._follow(rule, call, marked, result)
        if call.name == "batch_norm" and call.argument(5, "training") and marked[0][1].batch.size > 1:
            self.mixing += operands
        return result

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place = _describe(operator)
        call = Call(name, operator, args, kwargs or {}, in_place)
        if operator.is_view or name in _NEED_NO_RULE or torch.Tag.inplace_view in operator.tags:
            return call.run()
        marked = self._marked([tensor for tensor in call.operands() if tensor is not call.kwargs.get("out")])
        result = call.run()
        if marked:
            self._follow(axes.rule_for_operator(operator, name), call, marked, result)
        return result

    def _marked(self, operands: list[torch.Tensor]) -> list[tuple[torch.Tensor, Layout]]:
        return [(tensor, layout) for tensor in operands if (layout := layout_of(tensor, self.owner, self.in_model))]

    def _follow(self, rule: axes.Rule, call: Call, marked: list[tuple[torch.Tensor, Layout]], result: Any) -> None:
        if len(marked) > 1 and rule is not axes.pointwise and len({id(each) for each, _ in marked}) < len(marked):
            call, marked = _with_distinct_operands(call, marked)
        for number, output in enumerate(call.outputs(result)):
            if not call.in_place and shares_storage(output, marked[0][0]):
                continue
            if number and call.name in axes.RECURRENT:  # the final states, which are never batch-first
                layout = self.layout(result[0]) or marked[0][1]
                layout = layout._replace(dim=1) if isinstance(layout, Rows) else layout
            else:
                layout = self._combine(rule, call, marked, output)
            if isinstance(layout, Scattered) and self.in_model:
                is_marked = self._follow_elements(rule, call, marked, output, layout.batch)
            else:
                is_marked = mark(output, layout, call.in_place)
            if not is_marked:  # it is sparse
                self.mixing += [tensor for tensor, _ in marked]

    def _combine(
        self, rule: axes.Rule, call: Call, marked: list[tuple[torch.Tensor, Layout]], output: torch.Tensor
    ) -> Layout:
        batch = marked[0][1].batch
        if len(marked) > 1 and any(layout.batch is not batch for _, layout in marked):
            if not self.in_model:
                return Mixed(batch)
            # Of two forward passes: a mask that both were given, or a state carried over. The activation decides.
            batch = max(marked, key=lambda item: (item[0].requires_grad, item[0].is_floating_point()))[1].batch
            if any(layout.batch.size != batch.size for _, layout in marked):
                return Mixed(batch)
        if batch.size == 1:
            return Rows(batch, 0, 1) if output.ndim else Mixed(batch)
        found: Rows | None = None
        others = []
        for operand, layout in marked:
            if not isinstance(layout, Rows):
                others.append((operand, type(layout)))
                continue
            place = _place(rule, call, operand, layout, output)
            if not isinstance(place, Rows):
                others.append((operand, Scattered if provenance.moves_elements(call) else place))
            elif found is not None and found[1:] != place[1:]:
                if provenance.moves_elements(call):
                    return Scattered(batch)
                if rule is axes.pointwise:  # perhaps an input of the batch's length that holds no samples
                    self.mixing += [tensor for tensor, _ in marked]
                return Mixed(batch, is_pairwise=len(marked) == 2 and found.dim != place.dim)
            else:
                found = place
        # Data that needs no gradient may come from any sample: each row's gradient is still that of its own loss.
        if any(kind is Scattered and (found is None or operand.requires_grad) for operand, kind in others):
            return Scattered(batch)
        self.mixing += [operand for operand, _ in others] if found else []
        return found or Mixed(batch, rule is axes.pointwise and all(each == Mixed(batch, True) for _, each in marked))

    def _follow_elements(
        self, rule: axes.Rule, call: Call, marked: provenance.Marked, output: torch.Tensor, batch: Batch
    ) -> bool:
        marked = provenance.data_among(call, marked)
        unmixed = [item for item in marked if not isinstance(item[1], Mixed)]
        followed = [(t, layout) for t, layout in unmixed if t.requires_grad or isinstance(layout, Rows)] or unmixed
        if not followed:
            return mark(output, Mixed(batch), call.in_place)
        with torch.no_grad(), without_function_modes():
            owners = provenance.follow(rule, call, followed, output, batch)
            layout = provenance.as_rows(owners, output.shape, batch)
        self.mixing += [tensor for tensor, each in marked if isinstance(each, Mixed)]
        places = [_place(rule, call, tensor, each, output) for tensor, each in followed if isinstance(each, Rows)]
        if layout is Mixed and places and len(followed) > 1:  # what comes later can go on with those rows
            self.mixing += [tensor for tensor, _ in followed]
            layout = places[0] if isinstance(places[0], Rows) else Mixed
        if layout is None:
            return mark_elements(output, owners, batch)
        return mark(output, layout if isinstance(layout, Rows) else Mixed(batch), call.in_place)


def _place(rule: axes.Rule, call: Call, operand: torch.Tensor, rows: Rows, output: torch.Tensor) -> Any:
    """The output's `Rows`, or else the class `Scattered` or `Mixed`."""
    if not isinstance(place := rule(call, operand, rows, output), int):
        return place
    fits = 0 <= place < output.ndim and output.shape[place] == operand.shape[rows.dim]
    return Rows(rows.batch, place, rows.run) if fits else Scattered if output.ndim else Mixed


def _with_distinct_operands(call: Call, marked: provenance.Marked) -> tuple[Call, provenance.Marked]:
    """Rules tell an operand's role by its identity, and `h.index_add(0, index, h)` gives one tensor two."""
    layouts, distinct = {id(tensor): layout for tensor, layout in marked}, []

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in layouts or tensor is call.kwargs.get("out"):
            return tensor
        distinct.append((tensor.detach().requires_grad_(tensor.requires_grad), layouts[id(tensor)]))
        return distinct[-1][0]

    with without_function_modes():
        return call.replace(alias), distinct


def _is_basic(index: Any) -> bool:
    return not any(isinstance(item, list | bool) for item in (index if isinstance(index, tuple) else [index]))
