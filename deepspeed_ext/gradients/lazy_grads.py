"""`param.grad` on stages 1 to 3 under "gather_on_use": what `engine.grads` has, as a lazy tensor."""

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from .. import _torch
from ..comm.agreement import name_arguments
from ..comm.ops import Kind, Op, Vote
from ..errors import WindowError
from ..lazy import Call, LazyTensor, Placeholder, Source, aten
from ..reduction.bucket import Bucket
from ..reduction.gather import start_gather
from ..reduction.layout import ShardLayout
from . import phase
from .access import Gradients
from .param_grad_view import ParamGradView
from .storage import InGrad
from .values import WindowValues
from .window import Contents, Window

_EDIT = "An edit of .grad"
_ALSO_ELEMENTWISE = {aten.copy_, aten.fill_, aten.zero_, aten.masked_fill_}
_SCALINGS = {aten.mul_: 1, aten.div_: -1, _torch.foreach_operator("mul_"): 1, _torch.foreach_operator("div_"): -1}


class LazyGradView(ParamGradView):
    """Owns the window's lazy gradients. They are fp32 whatever the parameter's dtype."""

    def __init__(self, window: Window, grads: Gradients) -> None:
        super().__init__(window.reducer, InGrad.NOTHING)
        self.window, self.grads, self.values = window, grads, WindowValues(window)
        self._lazy: dict[ShardLayout, LazyTensor] = {}
        self._sources: list[weakref.ref[_Gradient]] = []
        self._placeholders = {
            each: Placeholder.of(each.shape, torch.float32, window.comm.device) for each in self._layouts
        }
        self._dtypes = {each: dtype for each in self._layouts if (dtype := each.param.dtype) != torch.float32}

    def show(self) -> None:
        if not self.window.is_open or len(self._shown) == len(self._layouts):
            return
        with _torch.without_subclass_functions(), torch.inference_mode(False):
            for layout in self._layouts:
                if layout not in self._shown and layout not in self._withheld and _can_show(layout):
                    self._show(layout)

    def withdraw(self) -> None:
        with _torch.without_subclass_functions():
            for layout in list(self._shown):
                self.step_aside(layout)

    def make_way_for_sync(self) -> None:
        """A lazy gradient stays right through a reduction, but a hook must not find one in the middle of it."""
        if self.window.hooks.any():
            self.withdraw()

    def step_aside(self, layout: ShardLayout) -> None:
        del self._shown[layout]
        layout.param.grad = None
        if layout in self._dtypes:
            layout.param.grad_dtype = self._dtypes[layout]

    def retire(self) -> None:
        self.withdraw()
        self._lazy.clear()
        for source in filter(None, (reference() for reference in self._sources)):
            source.outlive_window()
        self._sources.clear()

    def withheld(self) -> set[int]:
        return {layout.index for layout in self._withheld}

    def warn_if_zeroed(self) -> None:
        self.window.take_back()
        for layout in self._withheld:
            self._warn_of_loss(layout)

    def take_back(self) -> bool:
        """A tensor in the place of a lazy gradient replaces that. Any other is a local gradient, as without the key."""
        with _torch.without_subclass_functions():
            assigned = [each for each in self._shown if each.param.grad is not self._lazy[each]]
            assigned += [each for each in self._withheld if each.param.grad is not None]
        if not assigned and len(self._shown) == len(self._layouts):
            return False
        for layout in assigned:
            self._adopt(layout)
        return super().take_back()

    def agree_on_edit(self, what: str, layouts: list[ShardLayout], operands: list[torch.Tensor]) -> Vote:
        window, names = self.window, name_arguments(layout.name for layout in layouts)
        holds = Vote.HOLDS_UNREDUCED if window.contents is Contents.UNREDUCED else Vote.NONE
        votes = window.comm.rank_sync.require_all(Op(Kind.EDIT, what, names), holds)
        for operand in operands:
            prints = window.comm.rank_sync.collect(self.grads._fingerprint(operand))
            self.grads._check_same(prints, layouts, f"{what} on the .grad of {names}")
        return votes

    @contextlib.contextmanager
    def editing(self, call: Call, layouts: list[ShardLayout]) -> Iterator[list[torch.Tensor]]:
        """Yields this rank's stores, flat and loss-scaled."""
        window = self.window
        self.grads._check_readable(_EDIT)
        window.phases.require(_EDIT, phase.BORROW)
        operands = {id(tensor): tensor for tensor in call.tensors if not isinstance(tensor, LazyTensor)}
        if Vote.HOLDS_UNREDUCED in self.agree_on_edit(str(call), layouts, list(operands.values())):
            window.sync(Op(Kind.REDUCE_ON_REQUEST), Vote.HAS_GRADIENTS)
        stores = self._reduced.filled(layouts)
        yield [_without_padding(stores[each], each) for each in layouts]
        self._note_edit(layouts)

    def _show(self, layout: ShardLayout) -> None:
        if layout not in self._placeholders:
            self._placeholders[layout] = Placeholder.of(layout.shape, torch.float32, self.window.comm.device)
            self._dtypes |= {layout: layout.param.dtype} if layout.param.dtype != torch.float32 else {}
        if (lazy := self._lazy.get(layout)) is None:
            lazy = self._lazy[layout] = LazyTensor.of(_Gradient(self, layout), self._placeholders[layout])
            self._sources.append(weakref.ref(lazy.source))  # type: ignore[arg-type]
        if layout in self._dtypes:
            layout.param.grad_dtype = None
        layout.param.grad = self._shown[layout] = lazy

    @torch.inference_mode(False)
    def _adopt(self, layout: ShardLayout) -> None:
        given = layout.param.grad
        if isinstance(given, LazyTensor):  # another's gradient, or a view of its own
            given = given.gathered()
        self.agree_on_edit("None" if given is None else "an assignment", [layout], [] if given is None else [given])
        whole = torch.zeros(layout.shape, device=self.window.comm.device) if given is None else given
        self.window.reducer.overwrite({layout: whole}, self.window.storage.loss_scale())
        self._note_edit([layout])
        self._shown[layout] = whole
        self.step_aside(layout)
        if given is None:
            return self._withheld.add(layout)
        self._withheld.discard(layout)
        self._show(layout)
        is_shared, held = given.layout is torch.strided and not _torch.is_sole_owner(given), weakref.ref(given)
        kept = given if is_shared else None
        del given, whole
        if (kept := held() if kept is None else kept) is not None:  # the program may yet write to it
            layout.param.grad = self._shown[layout] = kept

    def _note_edit(self, layouts: list[ShardLayout]) -> None:
        self.window.reducer.served.publish()
        self.window.hooks.edited.update(layouts)


def _can_show(layout: ShardLayout) -> bool:
    """A quantized weight stays empty, and offloading can move one away."""
    param = layout.param
    return param.requires_grad and param.grad is None and param.shape == layout.shape


def _without_padding(store: torch.Tensor, layout: ShardLayout) -> torch.Tensor:
    start, stop = _range_of(layout)
    return store if store.shape == (stop - start,) else store.view(-1)[: stop - start]


def _range_of(layout: ShardLayout) -> tuple[int, int]:
    return (0, layout.numel) if layout.replicated else (layout.start, layout.stop)


class _Gradient(Source):
    """One parameter's, in one window. If the program still holds it after that, it owns a copy of this rank's part."""

    def __init__(self, view: LazyGradView, layout: ShardLayout) -> None:
        self._view, self._layout, self.shape = view, layout, layout.shape
        self._is_over = False
        self._kept: torch.Tensor | None = None

    @functools.cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"{self._layout.name}.grad"

    def outlive_window(self) -> None:
        view, self._is_over = self._view, True
        if view.window.contents is Contents.REDUCED:
            self._kept = view.values.unscaled(view.window.reducer.reduced.own_part(self._layout))

    def read(self) -> torch.Tensor:
        comm, layout = self._view.window.comm, self._layout
        if not self._is_over:
            whole = self._view.grads.full(layout.param)
            return torch.zeros(self.shape, device=comm.device) if whole is None else whole
        if self._kept is None:
            raise self._too_late()
        comm.rank_sync.require_all(Op(Kind.READ, f"an operator on an earlier window's {self.name}"))
        flat = self._kept.new_empty((bucket := Bucket([layout])).numel)
        return start_gather(bucket, [self._kept], flat, comm.kernels)()[0]

    @contextlib.contextmanager
    def editing(self, call: Call, needs_values: bool) -> Iterator[torch.Tensor]:
        if self._is_over:
            raise self._too_late()
        with self._view.editing(call, [self._layout]) as (store,):
            yield (whole := self.read())
            self._store(whole.view(-1)[slice(*_range_of(self._layout))], store)

    def rebind(self, lazy: LazyTensor, value: torch.Tensor) -> None:
        if not lazy.is_all or value.shape != lazy.shape:
            return super().rebind(lazy, value)
        lazy.copy_(value.detach())

    def shortcut(self, call: Call) -> Any:
        op, first = call.op.overloadpacket, call.args[0]
        if op in (aten.add_, aten.add) and type(_torch.current_node()) is _torch.AccumulateGrad:
            return self._receive_local(call)
        grads = first if isinstance(first, list) else [first]
        layouts = [each.source._layout for each in grads if self._is_current(each)]
        if len(layouts) < len(grads):
            return NotImplemented
        if op in (aten.linalg_vector_norm, _torch.foreach_operator("norm")):
            return self._norms(call, layouts)
        if op in _SCALINGS and not call.kwargs and _is_number(call.args[1]) and len(set(layouts)) == len(layouts):
            with self._view.editing(call, layouts) as stores:
                if (number := float(call.args[1])) != 1:
                    _torch.multiply_each(stores, torch.tensor(number, dtype=torch.float64).pow(_SCALINGS[op]).item())
            return first if first is grads[0] else None
        is_elementwise = torch.Tag.pointwise in call.op.tags or op in _ALSO_ELEMENTWISE
        if is_elementwise and first is grads[0] and [id(each) for each in call.written()] == [id(first)]:
            return self._edit_own_part(call)
        return NotImplemented

    def _is_current(self, tensor: torch.Tensor) -> bool:
        source = getattr(tensor, "source", None)
        return isinstance(source, _Gradient) and source._view is self._view and not source._is_over and tensor.is_all  # type: ignore[attr-defined]

    def _norms(self, call: Call, layouts: list[ShardLayout]) -> Any:
        grads, order, options = self._view.grads, call.args[1] if len(call.args) > 1 else 2, dict(call.kwargs)
        dtype = options.pop("dtype", None) or torch.float32
        if order not in (2, math.inf) or any(call.args[2:]) or any(options.values()):
            return NotImplemented
        params = [layout.param for layout in layouts]
        figures = grads.norms(params) if order == 2 else {n: s and s.max_abs for n, s in grads.stats(params).items()}
        norms = torch.tensor([figures[layout.name] or 0.0 for layout in layouts], dtype=dtype, device="cpu")
        each = norms.to(self._view.window.comm.device).unbind()
        return list(each) if isinstance(call.args[0], list) else each[0]

    def _edit_own_part(self, call: Call) -> torch.Tensor:
        first, (start, stop) = call.args[0], _range_of(self._layout)
        with self._view.editing(call, [self._layout]) as (store,):
            own = self._view.values.unscaled(store)

            def part_of(tensor: torch.Tensor) -> torch.Tensor:
                if first.is_same(tensor):
                    return own
                whole = tensor.gathered() if isinstance(tensor, LazyTensor) else tensor.to_dense()
                return whole.expand(first.shape).reshape(-1)[start:stop] if whole.ndim else whole

            args, kwargs = _torch.tree_map_only(torch.Tensor, part_of, (call.args, call.kwargs))
            call.op(*args, **kwargs)
            self._store(own, store)
        return first

    def _store(self, values: torch.Tensor, store: torch.Tensor) -> None:
        store.copy_(values * self._view.window.storage.loss_scale())

    def _receive_local(self, call: Call) -> torch.Tensor:
        """Autograd is adding to `.grad` outside the engine's backward. That is this rank's own gradient."""
        lazy, local = call.args if call.args[0] is call.lazy[0] else call.args[::-1]
        self._view.step_aside(self._layout)
        if call.op.overloadpacket is aten.add:
            return local.clone()
        self._layout.param.grad = local.clone()
        return lazy

    def _too_late(self) -> WindowError:
        return WindowError(f"This {self.name} belongs to a window that is over. Keep a clone() of it instead.")


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (type(value) is torch.Tensor and not value.ndim)
