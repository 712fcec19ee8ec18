"""The rules of accumulation, on every stage: when backward reduces, and what `zero_grad` and `discard` drop."""

import enum
import math
from collections.abc import Callable

import torch

from ..comm.ops import Kind, Op
from ..errors import UnsupportedError, WindowError
from ..gradients import phase
from ..gradients.param_index import ParamIndex
from ..gradients.phase import Phase
from ..gradients.window import Window
from ..log import warn
from ..reduction.bit_sets import set_bits
from .direct_backward import DirectBackward
from .extra_passes import ExtraPasses, Origin
from .stage import Stage


class Status(enum.Enum):
    ACCUMULATING = enum.auto()
    COMPLETE = enum.auto()  # the last backward pass was the window's last
    WITHDRAWN = enum.auto()  # and `zero_grad` has dropped that pass alone
    DISCARDED = enum.auto()  # and no backward pass has run since


class Accumulation:
    """Owns the window's place in the program's loop: its status, its losses, and the calls counted in it."""

    def __init__(
        self, stage: Stage, window: Window, param_index: ParamIndex, direct: DirectBackward, sync: str | None
    ) -> None:
        self._stage, self._window, self._param_index, self._direct = stage, window, param_index, direct
        self._adapter = adapter = stage.adapter
        self._sync = sync or ("backward" if adapter.zero_stage >= 2 else "step")
        self.status = Status.ACCUMULATING
        self.losses: list[torch.Tensor] = []
        self._loss_count = 0
        self._earlier_losses: tuple[list[torch.Tensor], int] = [], 0  # of the copy that takes extra passes back
        self.drops = 0  # complete windows that `zero_grad` has dropped since the last update
        self.before_discard: Callable[[], None] = lambda: None
        self.after_discard: Callable[[], None] = lambda: None
        self.has_overflowed = False  # as all ranks have found ahead of the update
        self.origin: Origin | None = None  # of the next pass, where a framework knows better than the engine
        self._extra = ExtraPasses(window)
        self._has_lost_micro_batches = False  # which the engine's count of steps still includes
        self._is_drop_due = False  # `zero_grad` has come in a window's last block, ahead of any backward pass
        self._steps = 0  # calls of `step` that did not update
        self._held_back = 0  # backward passes under `no_sync`
        self._coalesced = 0  # backward passes up to the end of a `coalesce_grad_reduction` block
        self._stepped = 0  # a bit set of the last update's gradients
        self._zeroed = 0  # those of them that `zero_grad(set_to_none=False)` has kept as zeros

    def require(self, call: str, ruled_out: set[Phase]) -> None:
        self._window.phases.require(call, ruled_out)
        if self._adapter.basic_optimizer is None:
            raise UnsupportedError(f"{call} needs an engine with an optimizer. engine.probe() works without one.")

    def check_readable(self, call: str) -> None:
        self.require(call, phase.READ)
        self._direct.check_scaled(call)
        if self._window.storage.is_offloaded():
            raise WindowError(f"{call} cannot reach gradients that are offloaded. Call engine.reload_states() first.")

    def next_backward_syncs(self) -> bool:
        adapter = self._adapter
        return (
            adapter.may_sync() and adapter.reduces_in_backward() and (self._sync == "backward" or adapter.is_boundary())
        )

    def begin_backward(self, loss: torch.Tensor | None) -> None:
        may_sync, is_mid_window = self._adapter.may_sync(), self._adapter.is_declared_mid_window()
        origin, self._is_drop_due = self.origin or self._origin_of(loss), False
        if self._has_lost_micro_batches and origin is Origin.OWN and Phase.STEP_HOOKS not in self._window.phases:
            raise WindowError(
                "backward() would be all of this update: zero_grad() after a window's last pass has dropped its "
                "micro-batches too. Run a pass that is not for training inside engine.probe(). To start a new "
                "window, call engine.grads.discard()."
            )
        if self.status is Status.WITHDRAWN and is_mid_window:  # the program has gone on to its next window
            self._drop_window()
        if self._extra.begin(origin, is_mid_window):
            self._earlier_losses = list(self.losses), self._loss_count
        self._window.begin_backward(self.next_backward_syncs())
        self.status = Status.COMPLETE if may_sync and self._adapter.is_boundary() else Status.ACCUMULATING
        self._held_back += not may_sync
        if loss is not None:
            self.losses.append(loss.detach().reshape(()).clone())  # the program may all-reduce its own in place
            self._loss_count += 1
        if len(self.losses) == 64:  # only their sum matters
            self.losses[:] = [sum(each.float() for each in self.losses)]  # type: ignore[list-item]

    def window_loss(self) -> torch.Tensor | None:
        """This rank's, of which the window is the gradient. None unless `engine.backward` began all its passes."""
        if not self.losses or self._loss_count != self._window.backwards:
            return None
        return torch.stack([loss.float() for loss in self.losses]).sum() / self._adapter.loss_divisor

    def note_addition(self) -> None:
        """`grads.add`, or autograd outside the engine, has added to the window as a backward pass would have."""
        self._extra.begin(Origin.OWN, self._adapter.is_declared_mid_window() and self.origin is not Origin.FOREIGN)
        is_complete = self.status is Status.COMPLETE or (self._adapter.may_sync() and self._adapter.is_boundary())
        self.status = Status.COMPLETE if is_complete else Status.ACCUMULATING

    def end_coalescing(self) -> None:
        window = self._window
        if window.is_open and Phase.PROBING not in window.phases and self._adapter.may_sync():
            window.phases.require("coalesce_grad_reduction()", phase.REDUCE)
            window.sync(Op(Kind.LEAVE_COALESCING))
            self._coalesced = window.backwards
            is_complete = self._adapter.is_boundary() or self._block_is_a_window()
            self.status = Status.COMPLETE if is_complete else Status.ACCUMULATING

    def step(self, lr_kwargs: dict[str, object] | None) -> None:
        adapter, window = self._adapter, self._window
        if self.status is Status.DISCARDED and not window.is_open:
            return adapter.note_no_step()
        window.phases.require("step()", phase.REDUCE)
        if self.status is Status.WITHDRAWN:  # and none has taken its place, so the window was to be dropped
            self._drop_window()
        self._extra.note_step()
        if self._block_is_a_window():
            adapter.skip_to_boundary()
        self._coalesced, updates = 0, adapter.updates()
        adapter.step(lr_kwargs)
        if adapter.updates() == updates:
            self._steps += 1
            window.comm.rank_sync.presence.steps += 1
            steps = adapter.accumulation_steps()
            if self._steps == 1 and self._held_back and window.backwards >= steps and adapter.counts_micro_steps():
                warn(
                    f"step() did not update after {window.backwards} backward passes: with "
                    f"gradient_accumulation_steps={steps}, one call of step() in {steps} does. Call it after each."
                )

    def zero_grad(self, set_to_none: bool) -> None:
        """Drops the passes that no step has followed. A window's last pass takes the window with it."""
        window, extra = self._window, self._extra
        self._stepped = self._zeroed = 0 if set_to_none else self._stepped
        if Phase.FAILED in window.phases:
            warn("zero_grad() after a failed backward drops the whole accumulation window.")
            return self.discard()
        is_complete = self.status is Status.COMPLETE
        if Phase.UPDATING in window.phases or (extra.is_accumulating() and not is_complete):
            self._is_drop_due = Phase.UPDATING not in window.phases and not self._adapter.is_declared_mid_window()
            return
        window.phases.require("zero_grad()", phase.BACKWARD)
        if not window.is_open and not extra.has_micro_batches:  # so the other ranks need not do the same
            self._close_window()
        elif is_complete and not extra.is_foreign():
            self._drop_window()
        else:
            extra.drop(self._close_window)
            if extra.has_micro_batches:
                self.losses[:], self._loss_count = self._earlier_losses
                self.status = Status.WITHDRAWN if is_complete else Status.ACCUMULATING

    def end_block(self) -> None:
        """Of `accelerator.accumulate`. If a window's last had only `zero_grad`, the program skips the update."""
        if self._is_drop_due:
            self._drop_window()

    def take_due(self) -> int:
        """The bit set of the parameters that this update steps: those whose `.grad` would not be `None`."""
        window = self._window
        zeroed = (window.layouts[index] for index in set_bits(self._zeroed))
        due = window.reducer.reduced.used | sum(each.bit for each in zeroed if each.param.requires_grad)
        self._stepped, self._zeroed = due & ~sum(1 << index for index in window.view.withheld()), 0
        return self._stepped

    def place(self) -> list[int]:
        return [self._adapter.micro_steps(), self._steps]

    def catch_up(self, micro_steps: int, steps: int) -> None:
        """To the `place` of the rank that had the most batches, so that all come to the next update together."""
        self._adapter.set_micro_steps(micro_steps)
        self._steps = steps

    def is_under_way(self) -> bool:
        return self._window.is_open or self._extra.has_micro_batches or self._steps > 0

    def roll_back(self) -> None:
        """A checkpoint has replaced the weights that the window's gradients belong to."""
        if self.is_under_way():
            self._forget_window()

    def discard(self) -> None:
        self.require("grads.discard()", phase.DISCARD)
        self._window.comm.rank_sync.check_until_all_come(Op(Kind.DISCARD))
        self._window.reducer.drop_early_parts()
        self.before_discard()
        self._lower_loss_scale()
        self._forget_window()

    def end_update(self) -> None:
        self.status, self._steps, self.drops, self._has_lost_micro_batches = Status.ACCUMULATING, 0, 0, False
        self._close_window()

    def _forget_window(self) -> None:
        self._close_window()
        self.after_discard()
        self._adapter.forget_window(0 if Phase.STEP_HOOKS in self._window.phases else self._steps)
        self.status, self._steps, self._coalesced, self.drops = Status.DISCARDED, 0, 0, 0
        self._has_lost_micro_batches = False

    def _origin_of(self, loss: torch.Tensor | None) -> Origin:
        """`loss` is None unless this engine's `backward` begins the pass."""
        adapter = self._adapter
        if loss is not None or adapter.is_pipeline():
            return Origin.OWN
        if not self.losses and not any(other.basic_optimizer for other in adapter.on_other_models()):
            return Origin.OWN  # the program starts all its passes itself
        return Origin.FOREIGN if adapter.counts_micro_steps() else Origin.SHARED

    def _block_is_a_window(self) -> bool:
        """One `coalesce_grad_reduction` block has run all of a window's backward passes, and no step has."""
        backwards, adapter = 0 if self._steps else self._window.backwards, self._adapter
        return self._coalesced == backwards >= adapter.accumulation_steps() and adapter.counts_micro_steps()

    def _drop_window(self) -> None:
        self.drops += 1
        if self._steps and self._extra.has_micro_batches and self._adapter.counts_micro_steps():
            self._has_lost_micro_batches = True
        self._lower_loss_scale()
        self._close_window()

    def _lower_loss_scale(self) -> None:
        """As the update would have. A program that drops every window that overflows would otherwise never train."""
        if self.has_overflowed and self._stage.loss_scale() > (self._adapter.lowest_loss_scale() or math.inf):
            self._window.view.retire()  # while the scale is the one that the gradients have
            self._stage.update_scale(has_overflow=True)

    def _close_window(self) -> None:
        self._extra.forget()
        self._window.close()
        if self.status is not Status.DISCARDED:
            self.status = Status.ACCUMULATING
        self._held_back, self.has_overflowed, self._is_drop_due = 0, False, False
        self.losses.clear()
        self._loss_count = 0
        self._direct.forget()
        for param in self._param_index.params.values():
            if param.grad is not None and not param.grad.numel():
                param.grad = None
