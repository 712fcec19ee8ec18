"""How an operator reads or edits a gradient of which each rank has a shard."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

import torch

from .. import _torch
from ..comm.agreement import name_arguments
from ..comm.ops import Kind, Op, Vote
from ..errors import WindowError
from ..lazy import Call, LazyTensor, Source, aten
from ..reduction.layout import ShardLayout
from . import phase
from .access import Gradients
from .param_index import Named
from .reader import GradientReader
from .statistics import grad_stats
from .values import Request
from .window import Contents, Window

_CALL = "An operator on .grad"
_ALSO_ELEMENTWISE = {aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_}
_SCALINGS = {aten.mul_: 1, aten.div_: -1, _torch.foreach_operator("mul_"): 1, _torch.foreach_operator("div_"): -1}
_NORMS = {aten.linalg_vector_norm, _torch.foreach_operator("norm")}


class View(Protocol):
    """What shows the lazy gradients in `.grad`."""

    def take_strays(self) -> None: ...
    def step_aside(self, layout: ShardLayout) -> None: ...
    def disown(self, layout: ShardLayout, lazy: LazyTensor) -> None: ...


class GradValues(GradientReader):
    """Reads and edits the stores as they are. Owns the norms and the last whole gradient, until those change."""

    def __init__(self, window: Window, grads: Gradients, view: View) -> None:
        super().__init__(window, grads._param_index, ".grad")
        self._grads, self.view = grads, view
        self.edits = 0  # alike on all ranks
        self._norms: dict[float, dict[ShardLayout, float]] = {}  # by their order
        self._recent: dict[ShardLayout, torch.Tensor] = {}
        self._overflow: torch.Tensor | None = None  # NaN if an edit may have hidden one

    def forget(self, layouts: Iterable[ShardLayout] | None = None, is_over: bool = False) -> None:
        if layouts is None:
            self._norms, self._recent = {}, {}
        for layout in layouts or ():
            self._recent.pop(layout, None)
            for known in self._norms.values():
                known.pop(layout, None)
        if is_over:
            self._overflow = None

    def before_sync(self) -> None:
        self.forget()
        if self._overflow is not None:
            for store in self._reducer.reduced.filled(self._window.layouts).values():
                store.view(-1)[:1] += self._overflow.to(store.device)
            self._overflow = None

    def remember_overflow(self, layouts: list[ShardLayout]) -> None:
        """As under torch's `GradScaler`, an update is skipped though an edit has cut its infinities off."""
        if self.loss_scale() == 1:
            return
        for layout in layouts:
            for part in (self._reducer.reduced.own_part(layout), self._reducer.local.get(layout)):
                if part is not None:
                    found = (part.sum(dtype=torch.float32) * 0).to(self._comm.device)
                    self._overflow = found if self._overflow is None else self._overflow + found

    def loss_scale(self) -> float:
        return self._window.storage.loss_scale()

    # Reading

    def own(self, layout: ShardLayout) -> torch.Tensor:
        return self._grad_values.unscaled(self._reducer.reduced.own_part(layout))

    def whole(self, layout: ShardLayout) -> torch.Tensor:
        self._check_readable(_CALL)
        if layout not in self._recent:
            self._recent = {}
            ((_, whole),) = self._wholes(self._ask("full", [layout]))
            self._recent = {layout: whole}  # type: ignore[dict-item]
        return self._recent[layout]

    def gather_together(self, layout: ShardLayout, unsynced: bool = False) -> torch.Tensor:
        return self._grad_values.gather([layout], unsynced, lambda ranks: None)[layout]

    def norms_of(self, layouts: list[ShardLayout], order: float) -> list[float]:
        """The first call measures all gradients, since a loop will ask for the others next."""
        self._check_readable(_CALL)
        known = self._norms.setdefault(order, {})
        if missing := [each for each in layouts if each not in known]:
            request = self._ask("norms", missing if known else self._window.layouts)
            rows, scale = self._grad_values.measure(request, order != 2), self._window.scale()
            for name, layout in request.layouts.items():
                stats = None if order == 2 else grad_stats(rows[name], layout.numel, scale)
                known[layout] = math.sqrt(rows[name][0]) / scale if stats is None else stats.max_abs
        return [known[layout] for layout in layouts]

    def _ask(self, method: str, layouts: list[ShardLayout]) -> Request:
        return self._request(method, lambda: {layout.name: layout.param for layout in layouts})

    def _check_readable(self, call: str, params: Named | None = None) -> None:
        self._grads._rules.check_readable(call)
        self.view.take_strays()

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return True

    # Editing

    def agree_on_edit(self, what: str, layouts: list[ShardLayout], operands: list[torch.Tensor], votes: Vote) -> Vote:
        rank_sync, names = self._comm.rank_sync, name_arguments(layout.name for layout in layouts)
        votes |= Vote.HOLDS_UNREDUCED if self._window.contents is Contents.UNREDUCED else Vote.NONE
        votes = rank_sync.require_all(Op(Kind.EDIT, what, names), votes)
        self.edits += 1
        self._reducer.apply_factor()
        for operand in operands:
            prints = rank_sync.collect(self._grads._fingerprint(operand))
            self._grads._check_same(prints, layouts, f"{what} on the .grad of {names}")
        return votes

    def begin_edit(self, call: Call, layouts: list[ShardLayout], votes: Vote = Vote.NONE) -> Vote:
        """On all ranks. The gradients are then reduced."""
        self._check_readable(_CALL)
        self._window.phases.require(_CALL, phase.BORROW)
        operands = {id(tensor): tensor for tensor in call.tensors if not isinstance(tensor, LazyTensor)}
        if Vote.HOLDS_UNREDUCED in (votes := self.agree_on_edit(str(call), layouts, list(operands.values()), votes)):
            self._window.sync(Op(Kind.REDUCE_ON_REQUEST), Vote.HAS_GRADIENTS, takes_back=False)
        return votes

    def scale(self, call: Call, layouts: list[ShardLayout], factor: float) -> None:
        self.begin_edit(call, layouts)
        if factor != 1:
            _torch.multiply_each(list(map(self._store_of, layouts)), factor)
            self._window.note_edit(layouts)

    @contextlib.contextmanager
    def editing_own(self, call: Call, layout: ShardLayout) -> Iterator[torch.Tensor]:
        self.begin_edit(call, [layout])
        self.remember_overflow([layout])
        yield (own := self._grad_values.unscaled(self._store_of(layout)))
        self._store_of(layout).copy_(own * self.loss_scale())
        self._window.note_edit([layout])

    @contextlib.contextmanager
    def editing_whole(self, call: Call, layout: ShardLayout, span: slice) -> Iterator[torch.Tensor]:
        """The whole stays at hand, so a loop over its rows gathers it once."""
        votes = self.begin_edit(call, [layout], Vote.NONE if layout in self._recent else Vote.LACKS_COPY)
        if votes & (Vote.LACKS_COPY | Vote.HOLDS_UNREDUCED):
            self._recent = {}
            self._recent = {layout: self.gather_together(layout)}
            self.remember_overflow([layout])
        yield (whole := self._recent.pop(layout))
        store, stored, scale = self._store_of(layout), _stored_span(layout), self.loss_scale()
        if (start := max(span.start, stored.start)) < (stop := min(span.stop, stored.stop)):
            store[start - stored.start : stop - stored.start].copy_(whole.view(-1)[start:stop] * scale)
        if store.dtype != whole.dtype:  # as the others' stores have it
            whole.view(-1)[span] = (whole.view(-1)[span] * scale).to(store.dtype).float() / scale
        self._window.note_edit([layout])
        self._recent = {layout: whole}

    def keep(self, layout: ShardLayout, whole: torch.Tensor) -> None:
        """Without the other ranks."""
        self.remember_overflow([layout])
        self._reducer.overwrite({layout: whole}, self._window.scale())
        self._reducer.reduced.is_exposed = True
        self.forget([layout])

    def replace(self, layout: ShardLayout, whole: torch.Tensor) -> None:
        if self._reducer.reduced.factor != 1:  # divided by that, the values could overflow a store of 16 bits
            self.agree_on_edit("safe_set_full_grad()", [layout], [], Vote.NONE)
        self._window.replace({layout: whole})

    def _store_of(self, layout: ShardLayout) -> torch.Tensor:
        reduced = self._reducer.reduced
        return reduced.filled([layout])[layout].view(-1) if layout.replicated else reduced.own_part(layout)


def _stored_span(layout: ShardLayout) -> slice:
    return slice(0, layout.numel) if layout.replicated else slice(layout.start, layout.stop)


class GradSource(Source):
    """One parameter's gradient, until the update or an assignment replaces it."""

    def __init__(self, values: GradValues, layout: ShardLayout) -> None:
        self._owner: GradValues | None = values
        self.layout, self.shape = layout, layout.shape

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{self.layout.name}.grad"

    @property
    def values(self) -> GradValues:
        if self._owner is None:
            raise WindowError(f"This {self.name} was dropped before it was reduced. Keep a clone() of it instead.")
        return self._owner

    def expire(self) -> None:
        self._owner = None

    def read(self) -> torch.Tensor:
        return self.values.whole(self.layout)

    def editing(self, call: Call, needs_values: bool) -> contextlib.AbstractContextManager[torch.Tensor]:
        return self.values.editing_whole(call, self.layout, call.span(self))

    def keep(self, whole: torch.Tensor) -> None:
        self.values.keep(self.layout, whole)

    def rebind(self, lazy: LazyTensor, value: torch.Tensor) -> None:
        lazy.become(value)

    def disown(self, lazy: LazyTensor) -> None:
        if self._owner is not None:
            self._owner.view.disown(self.layout, lazy)

    def shortcut(self, call: Call) -> Any:
        op, first, values = call.op.overloadpacket, call.args[0], self.values
        if op in (aten.add_, aten.add) and type(_torch.current_node()) is _torch.AccumulateGrad:
            return self._receive_local(call)
        grads = first if isinstance(first, list) else [first]
        layouts = [source.layout for each in grads if (source := _all_of(each)) and source._owner is values]
        if len(layouts) < len(grads):
            return NotImplemented
        if op in _NORMS:
            return self._norms(call, layouts)
        if op in _SCALINGS and not call.kwargs and _is_number(call.args[1]) and len(set(layouts)) == len(layouts):
            number = torch.tensor(float(call.args[1]), dtype=torch.float64, device="cpu")
            values.scale(call, layouts, number.pow(_SCALINGS[op]).item())
            return first if first is grads[0] else None
        is_elementwise = torch.Tag.pointwise in call.op.tags or op in _ALSO_ELEMENTWISE
        if is_elementwise and first is grads[0] and [id(each) for each in call.written()] == [id(first)]:
            return self._edit_own_part(call)
        return NotImplemented

    def _norms(self, call: Call, layouts: list[ShardLayout]) -> Any:
        order, options, first = call.args[1] if len(call.args) > 1 else 2, dict(call.kwargs), call.lazy[0]
        dtype = options.pop("dtype", None) or torch.float32
        if order not in (2, math.inf) or any(call.args[2:]) or any(options.values()):
            return NotImplemented
        norms = self.values.norms_of(layouts, order)
        if first is call.args[0]:
            return torch.full((), norms[0], dtype=dtype, device=first.device)
        return list(torch.tensor(norms, dtype=dtype, device="cpu").to(first.device).unbind())

    def _edit_own_part(self, call: Call) -> torch.Tensor:
        first, layout = call.args[0], self.layout

        def part_of(tensor: torch.Tensor) -> torch.Tensor:
            if first.is_same(tensor):
                return first
            whole = tensor.gathered() if isinstance(tensor, LazyTensor) else tensor.to_dense()
            return whole.expand(first.shape).reshape(-1)[_stored_span(layout)] if whole.ndim else whole

        parts = _torch.tree_map_only(torch.Tensor, part_of, (call.args, call.kwargs))  # a rank may read them alone
        with self.values.editing_own(call, layout) as own:
            args, kwargs = _torch.tree_map_only(LazyTensor, lambda lazy: own, parts)
            call.op(*args, **kwargs)
        return first

    def _receive_local(self, call: Call) -> torch.Tensor:
        """Autograd is adding to `.grad` outside the engine's backward. That is this rank's own gradient."""
        lazy, local = call.args if call.args[0] is call.lazy[0] else call.args[::-1]
        self.values.view.step_aside(self.layout)
        if call.op.overloadpacket is aten.add:
            return local.clone()
        self.layout.param.grad = local.clone()
        return lazy


def _all_of(tensor: torch.Tensor) -> GradSource | None:
    is_gradient = isinstance(tensor, LazyTensor) and isinstance(tensor.source, GradSource) and tensor.is_all
    return tensor.source if is_gradient else None  # type: ignore[attr-defined]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and not value.ndim)
