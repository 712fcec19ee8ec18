"""`param.grad` on stages 1 to 3: what `engine.grads` has, as a lazy tensor.

An operator on one looks at no other parameter's `.grad`, so that a loop over all takes time in proportion. What the
program has assigned to `.grad` is taken over at the engine's next call.
"""

import sys
import weakref
from collections.abc import Iterable

import torch

from .._torch import references_to, without_function_modes
from ..comm.ops import Kind, Op, Vote
from ..lazy import LazyTensor, Placeholder, end_loans
from ..reduction.layout import ShardLayout
from ..reduction.loose_shards import LooseShards
from .access import Gradients
from .grad_source import GradSource, GradValues
from .param_grad_view import ParamGradView
from .storage import InGrad
from .window import Contents, Window


class LazyGradView(ParamGradView):
    """Owns the window's lazy gradients. They are fp32 whatever the parameter's dtype."""

    def __init__(self, window: Window, grads: Gradients) -> None:
        super().__init__(window.reducer, InGrad.NOTHING)
        self.window, self.values = window, GradValues(window, grads, self)
        self._loose = LooseShards.of(window.comm.group, window.comm.device)
        self._lazy: dict[ShardLayout, LazyTensor] = {}
        self._sources: dict[ShardLayout, weakref.ref[GradSource]] = {}
        self._placeholders: dict[ShardLayout, Placeholder] = {}
        self._dtypes: dict[ShardLayout, torch.dtype] = {}  # that `.grad` must have once the lazy one is gone
        self._strays: set[ShardLayout] = set()  # autograd has put this rank's own gradient into `.grad`
        self._assigned: set[ShardLayout] = set()  # `.grad` has the program's own tensor, which the store follows
        self._held_anywhere: set[ShardLayout] = set()
        self._is_stepping = self._has_shown = False

    def show(self, layouts: Iterable[ShardLayout] | None = None) -> None:
        window, shown = self.window, self._shown
        if not window.is_open:
            return
        self._has_shown = True
        self._strays = {layout for layout in self._strays if layout.param.grad is not None}
        used = self._reduced.used if window.contents is Contents.REDUCED else -1
        chosen = self._layouts if layouts is None else layouts
        if shown or self._withheld or ~used & (1 << len(self._layouts)) - 1:
            chosen = (each for each in chosen if each not in shown and used & each.bit and each not in self._withheld)
        with without_function_modes():  # torch would look for an override at each attribute of a lazy parameter
            for layout in chosen:
                self._show(layout)

    def step_aside(self, layout: ShardLayout) -> None:
        if self._shown.pop(layout, None) is None:
            return
        layout.param.grad = None
        if self._assigned:
            self._assigned.discard(layout)
        if self._dtypes and layout in self._dtypes:
            layout.param.grad_dtype = self._dtypes.pop(layout)

    def start_afresh(self) -> None:
        super().start_afresh()
        self.values.forget()
        self._held_anywhere.clear()

    def begin_sync(self, op: Op) -> Vote:
        """A lazy gradient stays right through a reduction, but a hook must not find one in the middle of it."""
        self.values.before_sync()
        self._is_stepping = op.kind in (Kind.STEP, Kind.UPDATE)
        is_holding = self._is_stepping and (self._loose.is_holding() or bool(self._held()))
        for layout in list(self._shown if self.window.hooks.any() else self._assigned):
            if op.kind is not Kind.REDUCE_ON_REQUEST or layout.param.grad is self._lazy.get(layout):
                self.step_aside(layout)
        return Vote.HAS_COPY if is_holding else Vote.NONE

    def end_sync(self, votes: Vote) -> None:
        if self._is_stepping:
            self._loose.sweep(is_holding := Vote.HAS_COPY in votes)
            held = self.window.comm.rank_sync.collect(self._held()) if is_holding else []
            self._held_anywhere = {self._layouts[index] for indices in held for index in indices}
        self.show()

    def retire(self) -> None:
        """Those that nobody refers to serve the next window too."""
        end_loans()
        self.withdraw()
        held = self._held() if self._has_shown else []
        for layout in self._held_anywhere.union(self._layouts[index] for index in held):
            self._lazy.pop(layout, None)
            self._leave_source(layout)
        self._strays.clear()
        self._held_anywhere.clear()
        self._has_shown = False
        self.values.forget(is_over=True)

    def warn_if_zeroed(self) -> None:
        if self._shown or self._withheld:
            self.window.take_back()
        for layout in self._withheld:
            self._warn_of_loss(layout)

    def note_edit(self, layouts: Iterable[ShardLayout]) -> None:
        super().note_edit(layouts)
        self.values.forget(layouts)

    def note_clipping(self) -> None:
        self.values.forget()

    def note_stray_gradient(self, layout: ShardLayout) -> None:
        if layout in self._assigned:  # autograd has added to all that the store has, so the ranks' mean replaces that
            self.values.keep(layout, torch.zeros_like(grad := self._shown[layout]))
            self.step_aside(layout)
            layout.param.grad = grad.to(layout.param.grad_dtype or grad.dtype)
        self._strays.add(layout)

    def take_strays(self) -> None:
        if self._strays:
            self.window.take_back(list(self._strays))

    def take_back(self, layouts: Iterable[ShardLayout]) -> bool:
        """A tensor in the place of a lazy gradient replaces that. Any other is this rank's own, to be averaged."""
        end_loans()
        shown, lazy = self._shown, self._lazy
        with without_function_modes():
            changed = [x for x in layouts if x.param.grad is not (lazy.get(x, 0) if x in shown else None)]
        for layout in changed:
            if layout in self._strays:
                self._strays.remove(layout)
            elif layout in self._assigned and (grad := layout.param.grad) is shown[layout]:
                self.values.keep(layout, grad)
                continue
            elif layout in shown or layout in self._withheld or self.is_unused(layout):
                self._adopt(layout)
                continue
            elif isinstance(grad := layout.param.grad, LazyTensor) or self.window.storage.loss_scale() != 1:
                layout.param.grad = grad.detach() * self.window.storage.loss_scale()  # type: ignore[union-attr]
            self._withheld.discard(layout)
            self._local.note_arrival(layout)
            self.values.forget([layout])
        return bool(changed)

    def is_unused(self, layout: ShardLayout) -> bool:
        return self.window.contents is Contents.REDUCED and not self._reduced.is_used(layout)

    def disown(self, layout: ShardLayout, lazy: LazyTensor) -> None:
        """The program has given it other data, which counts as an assignment if it lies in `.grad`."""
        if self._lazy.get(layout) is lazy:
            del self._lazy[layout]

    def _leave_source(self, layout: ShardLayout, whole: torch.Tensor | None = None) -> None:
        """Other values are about to come, and some rank refers to these. See Note [Kept values]."""
        window, source = self.window, self._sources.pop(layout, _nothing)()
        if whole is None and window.contents is not Contents.REDUCED:  # this rank has no shard of it
            return source.expire() if source is not None else None
        own = self.values.own(layout) if whole is None else whole.view(-1)[layout.start : layout.stop].clone()
        serial = window.comm.engine_number, window.reducer.buckets_reduced, self.values.edits
        kept = self._loose.keep(f"{layout.name}.grad", serial, layout, own)
        if source is not None:
            source.successor = kept

    def _show(self, layout: ShardLayout) -> None:
        if not (param := layout.param).requires_grad or param.grad is not None:
            return
        if (lazy := self._lazy.get(layout)) is None:
            lazy = self._make(layout)
        if (dtype := param.grad_dtype) is not torch.float32 and dtype is not None:
            self._dtypes[layout], param.grad_dtype = dtype, None
        self._shown[layout] = lazy
        try:
            param.grad = lazy
        except RuntimeError:  # a quantized weight stays empty, and offloading can move one away
            self.step_aside(layout)

    def _make(self, layout: ShardLayout) -> LazyTensor:
        if (source := self._sources.get(layout, _nothing)()) is None:
            self._sources[layout] = weakref.ref(source := GradSource(self.values, layout))
        if layout not in self._placeholders:
            self._placeholders[layout] = Placeholder.of(layout.shape, torch.float32, self.window.comm.device)
        lazy = self._lazy[layout] = LazyTensor.of(source, self._placeholders[layout])
        return lazy

    def _held(self) -> list[int]:
        """Those that the program refers to, from Python or from C++."""
        lazy, once, count = self._lazy, sys.getrefcount(_PROBE[0]), sys.getrefcount
        return [
            layout.index
            for layout, source in self._sources.items()
            if (
                source() is not None
                if layout not in lazy
                else count(lazy[layout]) > once + 2 * (is_shown := layout in self._shown)
                or count(source()) > once
                or references_to(lazy[layout]) > 1 + is_shown
            )
        ]

    @torch.inference_mode(False)
    def _adopt(self, layout: ShardLayout) -> None:
        """The tensor stays in `.grad` for now, because the program may yet write to it."""
        given, window = layout.param.grad, self.window
        self.step_aside(layout)
        layout.param.grad = None
        if isinstance(given, LazyTensor):
            if given.source is self._sources.get(layout, _nothing)() and given.is_all and given.shape == layout.shape:
                return self.show([layout])
            given = given.gathered().clone()
        self._lazy.pop(layout, None)
        what, operands = ("None", []) if given is None else ("an assignment", [given])
        holds = Vote.NONE if self._sources.get(layout, _nothing)() is None else Vote.HAS_COPY
        if Vote.HAS_COPY in (votes := self.values.agree_on_edit(what, [layout], operands, holds)):
            is_unreduced = Vote.HOLDS_UNREDUCED in votes
            self._leave_source(layout, self.values.gather_together(layout, True) if is_unreduced else None)
        self.values.remember_overflow([layout])
        window.overwrite({layout: torch.zeros(layout.shape, device=window.comm.device) if given is None else given})
        if given is None:
            self._reduced.set_used([layout], False)
            self._withheld.add(layout)
            self.step_aside(layout)
        elif layout in self._shown:
            del self._lazy[layout]
            layout.param.grad = self._shown[layout] = given
            self._assigned.add(layout)


_PROBE = [object()]  # referred to once


def _nothing() -> None:
    return None
