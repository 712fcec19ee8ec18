"""The backward passes between two updates, and the gradient that they add up to."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from ..errors import WindowError
from ..reduction.bucket import fill_buckets
from ..reduction.reducer import FIRST_FREE_FLAG, Reducer, Wiring
from ..reduction.slot import Slot
from .exposure import Exposure
from .hooks import GradHooks
from .storage import Storage

_IS_OPEN = FIRST_FREE_FLAG
CALLER_FLAG = 2 * FIRST_FREE_FLAG


def inside_autograd() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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
    def __init__(
        self, slots: list[Slot], wiring: Wiring, storage: Storage, on_stray_gradient: Callable[[Slot], None]
    ) -> None:
        self.wiring, self.storage = wiring, storage
        self.reducer = Reducer(wiring, storage.allocate)
        self.slots = self.reducer.slots
        self.slot_of: dict[int, Slot] = {}  # by the parameter's id
        self.hooks = GradHooks()
        self._exposure = Exposure(self.reducer, storage)
        self._autograd_hooks: list[Any] = []
        self._stream: Any = None
        self._on_stray_gradient = on_stray_gradient  # one that arrives outside a backward pass of ours
        self.is_lent = False  # `.grad` is in other hands
        self._reset()
        self.add(slots)

    def _reset(self) -> None:
        self.is_open = False
        self.in_backward = False  # stays set when a backward pass raises
        self.unsynced = False
        self.backwards = 0
        self.synced_at: list[int] = []  # the number of backward passes at each reduction

    def add(self, slots: list[Slot]) -> None:
        self.reducer.add(slots)
        this = weakref.ref(self)  # the garbage collector does not see through a tensor's hooks

        def hook(param: torch.Tensor) -> None:
            if (window := this()) is not None:
                window._on_gradient(window.slot_of[id(param)])

        for slot in slots:
            self.slot_of[id(slot.param)] = slot
            with hookable(slot.param):
                self._autograd_hooks.append(slot.param.register_post_accumulate_grad_hook(hook))

    def detach(self) -> None:
        while self._autograd_hooks:
            self._autograd_hooks.pop().remove()

    def has_failed(self) -> bool:
        """A backward pass began and is no longer running, but never ended."""
        return self.in_backward and not inside_autograd() and not self.hooks.is_running

    def check_usable(self, call: str) -> None:
        if self.in_backward and not self.has_failed():
            raise WindowError(f"{call} cannot be called during backward. A gradient hook is handed its gradient.")
        if self.in_backward:
            raise WindowError(
                f"{call} cannot go on: a backward pass raised, and left this window's gradients incomplete. "
                "Call engine.grads.discard() on every rank."
            )

    def check_not_lent(self, call: str) -> None:
        if self.is_lent:
            raise WindowError(f"{call} cannot be called inside a grads.gathered() block.")

    def will_get_gradients(self) -> bool:
        """Inside autograd: is this a backward pass for our parameters, and not `autograd.grad` or one for inputs?"""
        if torch.autograd._is_checkpoint_valid():  # that is, it is not restricted to given inputs
            return any(slot.param.requires_grad for slot in self.slots)
        edges = (get_gradient_edge(slot.param) for slot in self.slots if slot.param.requires_grad)
        try:
            return any(torch._C._will_engine_execute_node(edge.node) for edge in edges)
        except RuntimeError:  # raised for the inputs of `autograd.grad`
            return False

    def begin_backward(self, sync: bool) -> None:
        self._exposure.warn_if_zeroed()
        self.take_back()
        self._exposure.start_afresh()
        self.reducer.micro_step = self.backwards
        self.backwards += 1
        self.is_open = self.in_backward = self.unsynced = True
        if self.wiring.device.type != "cpu":
            self._stream = torch.accelerator.current_stream()
        self._prepare(sync)

    def end_backward(self) -> None:
        if self.reducer.syncing:
            self.reducer.flush()
            self._settle()
        else:
            self.reducer.absorb(for_keeps=True)
        self.in_backward = False
        self._exposure.show()
        self.wiring.agreement.roll_call.user_code_follows()

    def pace(self, numel: int) -> None:
        with self._on_own_stream():
            self.reducer.pace(numel)

    @torch.inference_mode(False)  # what it allocates outlives the caller's mode
    def sync(self, action: str, flags: int = 0) -> int:
        """Reduce whatever any rank still holds. Returns the union of the ranks' `flags`."""
        self.take_back()
        self._exposure.withdraw()
        self._prepare(sync=True)
        self.in_backward = True
        try:
            flags = self.reducer.flush(action, flags | _IS_OPEN * self.is_open)
        finally:
            self.in_backward = self.hooks.error is not None
            self.reducer.syncing = False
        self.is_open = bool(flags & _IS_OPEN)
        if self.is_open:
            self._settle()
            self._exposure.show()
        self.wiring.agreement.roll_call.user_code_follows()
        return flags

    def take_back(self) -> None:
        """Account for what the program has done to `.grad` since the last call."""
        if self.is_lent or not self.storage.owns_grads or not self._exposure.take_back():
            return
        if self.reducer.ledger.arrived:
            self.reducer.absorb(for_keeps=True)
            self.is_open = self.unsynced = True
        self._exposure.show()

    def fill_missing(self) -> None:
        """A parameter that no rank used has a gradient of zeros."""
        self.storage.allocate()
        for slot in self.slots:
            if slot.filled or (slot.store is None and not slot.param.requires_grad):
                continue
            if slot.store is None:
                slot.store = torch.empty_like(slot.param, dtype=slot.accum_dtype)
            slot.store.zero_()
            slot.filled = True

    @torch.inference_mode(False)
    @torch.no_grad()
    def replace(self, values: dict[Slot, torch.Tensor]) -> None:
        """Make `values` the window's gradients. Each rank takes its own part from its own copy."""
        device, kernels = self.wiring.device, self.reducer.kernels
        self.storage.allocate()
        with self.lend():
            for bucket in fill_buckets(values, self.wiring.bucket_size):
                flat = torch.empty(bucket.numel, dtype=torch.float32, device=device)
                wholes = [values[slot].detach().to_dense().to(device, torch.float32) for slot in bucket.slots]
                kernels.flatten(wholes, flat, bucket.rows, 1.0, None)
                if bucket.replicated:
                    bucket.channel.share(flat, bucket.runs)()
                for slot in bucket.slots:
                    self.reducer.ledger.release(slot)
                    self._exposure.stop_withholding(slot)
                    slot.filled = False
                    if slot.store is None:
                        slot.store = torch.empty_like(slot.param, dtype=slot.accum_dtype)
                bucket.unflatten_into_stores(flat, self.storage.loss_scale(), self.wiring.kernels_for)
        self.hooks.edited.update(values)

    @contextlib.contextmanager
    def lend(self) -> Iterator[None]:
        """Clear `.grad` for someone else's use."""
        was_lent = self.is_lent
        self.take_back()
        self._exposure.withdraw()
        self.is_lent = True
        try:
            yield
        finally:
            self.is_lent = was_lent
            if not was_lent:
                self._exposure.show()

    def close(self) -> None:
        self.hooks.muted = True
        try:
            self.reducer.clear()
        finally:
            self.hooks.muted = False
        self.hooks.error = None
        self.hooks.edited.clear()
        self._exposure.start_afresh()
        for slot in self.slots:
            slot.param.grad = None
        self.storage.release()
        self._reset()

    def _prepare(self, sync: bool) -> None:
        self.reducer.syncing = sync
        self.reducer.observer = self.hooks if self.hooks.watch_buckets() else None
        if self.hooks.any():
            self.hooks.loss_scale = self.storage.loss_scale()

    def _settle(self) -> None:
        self.reducer.syncing = False
        self.hooks.raise_kept_error()
        self.fill_missing()
        self.storage.publish()
        self.unsynced = False
        if self.synced_at[-1:] != [self.backwards]:
            self.synced_at.append(self.backwards)

    def _on_gradient(self, slot: Slot) -> None:
        grad = slot.param.grad
        if grad is None:
            return
        if not self.in_backward:
            self._on_stray_gradient(slot)
        # DeepSpeed's tiled layers clear the flag while more of this gradient is to come.
        if not self.in_backward or not getattr(slot.param, "ds_grad_is_ready", True):
            return
        if self._stream is None:
            self._accept(slot)
            return
        with self._on_own_stream(grad):
            self._accept(slot)

    def _on_own_stream(self, *tensors: torch.Tensor) -> contextlib.AbstractContextManager[object]:
        """Autograd replays each operation on its forward stream. The reducer keeps to one."""
        if self._stream is None or self._stream == torch.accelerator.current_stream():
            return contextlib.nullcontext()
        self._stream.wait_stream(torch.accelerator.current_stream())
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return self._stream

    def note_stray_gradient(self, slot: Slot) -> None:
        if self.hooks.local and self.hooks.covers("local", [slot]):
            self.in_backward = True
            raise WindowError(
                f'A gradient reached {slot.name} outside the engine, where its "local" hook cannot see it. '
                "Call engine.grads.discard(), and use engine.backward."
            )
        self._exposure.note_stray_gradient(slot)

    def _accept(self, slot: Slot) -> None:
        has_local_hook = self.hooks.local and self.hooks.covers("local", [slot])
        if has_local_hook:
            self.hooks.see_local(slot)
        self.reducer.arrive(slot)
        if has_local_hook:
            self.reducer.set_aside(slot)  # or autograd would add a second arrival to what the hook has seen
        self.hooks.raise_kept_error()
