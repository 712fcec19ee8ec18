"""The backward passes between two updates, and the gradient that they add up to."""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Protocol

import torch

from .._torch import (
    backward_reaches,
    backward_reaches_all_leaves,
    outside_function_forward,
)
from ..comm.context import CommContext
from ..comm.ops import Op, Vote
from ..errors import WindowError
from ..patching import Patches
from ..reduction.layout import ShardLayout
from ..reduction.reducer import REDUCE, Reducer
from . import phase
from .forward_gradients import ForwardGradients
from .hooks import GradHooks
from .param_grad_view import ParamGradView
from .phase import Phase, Phases
from .storage import Storage


class Contents(enum.Enum):
    EMPTY = enum.auto()
    UNREDUCED = enum.auto()  # at least in part, on this rank
    REDUCED = enum.auto()


class Closing(Protocol):
    """Takes part in the exchange that ends a reducing backward pass."""

    def vote(self) -> Vote: ...
    def settle(self, votes: Vote) -> None: ...


@contextlib.contextmanager
def hookable(param: torch.Tensor) -> Iterator[None]:
    """Only a trainable parameter accepts a hook, but a frozen one may be unfrozen later."""
    was_trainable = param.requires_grad
    param.requires_grad_(True)
    try:
        yield
    finally:
        param.requires_grad_(was_trainable)


class Window:
    """Takes gradients from autograd to its reducer. Owns the phase, the count of passes and the gradient hooks."""

    def __init__(self, comm: CommContext, storage: Storage) -> None:
        self.comm, self.storage = comm, storage
        self.reducer = Reducer(comm, storage)
        self.layouts = self.reducer.layouts
        self.layout_of: dict[int, ShardLayout] = {}  # by the parameter's id
        self.hooks = GradHooks()
        self.phases = Phases()
        self.contents = Contents.EMPTY
        self.backwards = 0
        self.changes = 0  # rises whenever the reduced gradients may have changed
        self.synced_at: list[int] = []  # the number of backward passes at each reduction
        # Told of a gradient that arrives outside a backward pass of ours.
        self.on_stray_gradient: Callable[[ShardLayout], None] = self.note_stray_gradient
        self.closing: Closing | None = None
        self.view = ParamGradView(self.reducer, storage.in_grad)
        self._autograd_hooks = Patches()
        self._from_forward = ForwardGradients(self.phases.owns_grad, self._autograd_hooks)

    @property
    def is_open(self) -> bool:
        return self.contents is not Contents.EMPTY

    def scale(self) -> float:
        """How many times as large the stores are as the gradients that the program sees."""
        return self.storage.loss_scale() / self.reducer.reduced.factor

    def add(self, layouts: list[ShardLayout]) -> None:
        self.reducer.add(layouts)
        this = weakref.ref(self)  # the garbage collector does not see through a tensor's hooks

        def hook(index: int, param: torch.Tensor) -> None:
            if (window := this()) is not None:
                window.receive(window.layouts[index])

        for layout in layouts:
            self.layout_of[id(layout.param)] = layout
            with hookable(layout.param):
                handle = layout.param.register_post_accumulate_grad_hook(functools.partial(hook, layout.index))
            self._autograd_hooks.add_hook(handle)

    def detach(self) -> None:
        """No more gradients will come. Those that are reduced can still be read."""
        self._autograd_hooks.undo()
        self.reducer.release_buffers()

    def will_get_gradients(self) -> bool:
        """Inside autograd: is this a backward pass for our parameters, and not `autograd.grad` or one for inputs?"""
        trainable = (layout.param for layout in self.layouts if layout.param.requires_grad)
        return any(backward_reaches_all_leaves() or backward_reaches(param) for param in trainable)

    def begin_backward(self, sync: bool) -> None:
        self.phases.require("backward()", phase.BACKWARD)
        self.view.warn_if_zeroed()
        self.take_back()
        self.view.start_afresh()
        self.backwards += 1
        self.contents = Contents.UNREDUCED
        self.phases.set_pass(Phase.BACKWARD)
        self.comm.streams.begin_backward()
        self._begin_reducer(sync)
        self.reducer.begin_backward(micro_step=self.backwards - 1)

    def receive(self, layout: ShardLayout) -> None:
        """Autograd has been at the parameter's `.grad`."""
        is_plain = not self.hooks.have_been_added and self.phases.has_pass() and outside_function_forward()
        if is_plain and self.storage.is_final(layout.param) and self.comm.streams.is_on_backward_stream():
            self.reducer.arrive(layout)
        elif layout.param.grad is not None:
            self._receive_with_care(layout)

    def _receive_with_care(self, layout: ShardLayout) -> None:
        if not outside_function_forward() and self.phases.owns_grad() and self._put_off(layout):
            return
        if not (phases := self.phases).has_pass():
            self.on_stray_gradient(layout)
            if not phases.has_pass():
                return
        if not self.storage.is_final(layout.param):
            return self.view.note_stray_gradient(layout)
        with self.comm.streams.on_backward_stream(layout.param.grad):
            is_hooked = self.hooks.covers("local", [layout])
            if is_hooked:
                self.hooks.see_local(layout)
            self.reducer.arrive(layout)
            if is_hooked:
                self.reducer.set_aside(layout)  # or autograd would add a second arrival to what the hook has seen
        self.hooks.raise_kept_error()

    def pace(self, numel: int) -> None:
        with self.comm.streams.on_backward_stream():
            self.reducer.pace(numel)

    def end_backward(self) -> None:
        if self.reducer.syncing:
            closing = self.closing
            votes = self._flush(REDUCE, Vote.HAS_GRADIENTS | (closing.vote() if closing else Vote.NONE), Phase.FAILED)
            if closing is not None:
                closing.settle(votes)
        else:
            self.reducer.hold_back()
            self.phases.set_pass(None)
        self.view.show()

    @torch.inference_mode(False)  # what it allocates outlives the caller's mode
    def sync(self, op: Op, votes: Vote = Vote.NONE, takes_back: bool = True) -> Vote:
        """Reduce whatever any rank still holds. Returns the union of the ranks' `votes`."""
        if takes_back:
            self.take_back()
        votes |= self.view.begin_sync(op) | Vote.NO_EARLY_NORM
        self._begin_reducer(sync=True)
        union = self._flush(op, votes | Vote.HAS_GRADIENTS if self.is_open else votes, None)
        self.view.end_sync(union)
        return union

    def take_back(self, layouts: list[ShardLayout] | None = None) -> None:
        """Account for what the program has done to `.grad` since the last call."""
        if not self.phases.owns_grad() or not self.view.take_back(self.layouts if layouts is None else layouts):
            return
        if self.reducer.local.arrived:
            self.reducer.local.absorb(for_keeps=True)
            self.contents = Contents.UNREDUCED
        self.view.show(layouts)

    def note_stray_gradient(self, layout: ShardLayout) -> None:
        if self.hooks.covers("local", [layout]):
            self.fail(
                f'A gradient reached {layout.name} outside the engine, where its "local" hook cannot see it. '
                "Call engine.grads.discard(), and use engine.backward."
            )
        self.view.note_stray_gradient(layout)

    def fail(self, message: str) -> None:
        """Raise, and refuse to go on until the window is discarded."""
        self.phases.set_pass(Phase.FAILED)
        raise WindowError(message)

    @torch.inference_mode(False)
    def replace(self, wholes: dict[ShardLayout, torch.Tensor]) -> None:
        """Make `wholes` the window's gradients."""
        self.take_back(list(wholes))
        self.overwrite(wholes)

    def overwrite(self, wholes: dict[ShardLayout, torch.Tensor]) -> None:
        for layout in wholes:
            self.view.step_aside(layout)
        self.reducer.overwrite(wholes, self.scale())
        self.note_edit(list(wholes))

    def note_edit(self, layouts: list[ShardLayout]) -> None:
        """Every change that the program makes to the stores ends here, on all ranks."""
        self.reducer.served.publish()
        self.changes += 1
        self.hooks.edited.update(layouts)
        self.view.note_edit(layouts)
        if self.phases.owns_grad():
            self.view.show(layouts)

    @contextlib.contextmanager
    def borrow_grads(self, block: Phase = Phase.BORROWED) -> Iterator[None]:
        """Clear `.grad` for someone else's use."""
        self.take_back()
        self.view.withdraw()
        try:
            with self.phases.block(block):
                yield
        finally:
            if self.phases.owns_grad():
                self.view.show()

    def close(self) -> None:
        self.view.retire()
        with self.hooks.forgetting():
            self.reducer.clear()
        self.view.start_afresh()
        for layout in self.layouts:
            layout.param.grad = None
        self.storage.release()
        self.phases.set_pass(None)
        self.contents, self.backwards, self.synced_at = Contents.EMPTY, 0, []

    def _put_off(self, layout: ShardLayout) -> bool:
        try:
            return self._from_forward.take(
                layout.param, self.view.shows(layout) or layout in self.reducer.local.arrived
            )
        except WindowError:
            self.phases.set_pass(Phase.FAILED)
            raise

    def _begin_reducer(self, sync: bool) -> None:
        self.reducer.begin(sync, self.hooks if self.hooks.watch_buckets() else None)
        if self.hooks.any():
            self.hooks.loss_scale = self.storage.loss_scale()

    def _flush(self, op: Op, votes: Vote, after_failed_check: Phase | None) -> Vote:
        self.phases.set_pass(Phase.REDUCING)
        self.changes += 1
        try:
            union = self.reducer.flush(op, votes)
            self.hooks.raise_kept_error()
        except BaseException:
            self.phases.set_pass(Phase.FAILED if self.hooks.error is not None else after_failed_check)
            raise
        self.phases.set_pass(None)
        if Vote.HAS_GRADIENTS in union:
            self.reducer.reduced.fill_missing(self.layouts)
            self.storage.publish()
            self.reducer.served.publish()
            self.contents = Contents.REDUCED
            if self.synced_at[-1:] != [self.backwards]:
                self.synced_at.append(self.backwards)
        return union
