"""The rules of training that hold on every stage: when to reduce, what `zero_grad` drops, what an update checks."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.runtime.engine import _ENGINE_BACKWARD_GRAPH_TRACKER
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ..errors import NonFiniteError, UnsupportedError, WindowError
from ..gradients.access import Gradients
from ..gradients.health import Examination, NonFinite, examine, trace_nonfinite
from ..gradients.probe import Diversion
from ..gradients.selection import Catalog
from ..gradients.window import CALLER_FLAG, Window
from ..log import announce, logger, nonfinite_places, rank_listing, warn
from ..monitor.recorder import Recorder
from ..reduction.agreement import Agreement
from ..reduction.slot import Slot
from ..settings import Settings
from . import wiring
from .direct_backward import MUST_SCALE, DirectBackward
from .optimizers import SUBCLASS_OF
from .stages import stage_of
from .zero3.fetcher import Fetcher
from .zero3.offload import ParameterOffload
from .zero_grad import redirect_zero_grad

_trainings: "weakref.WeakSet[Training]" = weakref.WeakSet()  # one graph can pass through several engines


class Training:
    def __init__(self, engine: Any, settings: Settings, idle_groups: dict[int, dict[str, Any]]) -> None:
        self.engine, self.settings = engine, settings
        self.stage = stage_of(engine)
        self.wiring = wiring.make_wiring(engine, self.stage, settings)
        self.window = Window(self.stage.make_slots(), self.wiring, self.stage, self._on_stray_gradient)
        wiring.check_ranks_start_alike(engine, self.stage, settings, self.wiring)
        self.direct_backward = DirectBackward(self.window)
        self.catalog = Catalog(engine.module)
        self.grads = Gradients(self.window, self.catalog, self)
        self.step_hooks: OrderedDict[int, Callable[[Any], object]] = OrderedDict()
        self.recorder = Recorder(settings.monitor, self.window, self.catalog, engine) if settings.monitor else None
        self._model_parts = wiring.model_parallel_channel(engine)
        self.is_model_parallel = self._model_parts is not None or engine.has_moe_layers

        self.diversion: Diversion | None = None  # inside a probe
        self.examination: Examination | None = None  # inside an update
        self.nonfinite: list[NonFinite] = []
        self.is_complete = False  # the last backward pass was the window's last
        self.has_held_back = False  # the program has, in this window
        self.steps_in_window = 0
        self.was_discarded = False
        self._in_step_hooks = False
        self._drops = 0
        self._losses: list[torch.Tensor] = []

        _trainings.add(self)
        self.fetcher = self._adopt_parameter_offload()
        self._undo = [hook.remove for hook in wiring.pace_at_communicating_modules(engine.module, self._pace)]
        if engine.basic_optimizer is not None:
            self._adopt_optimizer(idle_groups)
        if settings.sync == "step" and engine.zero_optimization_stage() >= 2:
            held = sum(slot.numel * slot.accum_dtype.itemsize for slot in self.window.slots)
            announce(f'"sync": "step" holds whole gradients between updates: {_size(held)} more memory on each rank.')

    def destroy(self) -> None:
        _trainings.discard(self)
        self.window.detach()
        self.direct_backward.stop_watching()
        self.window.reducer.release_buffers()
        while self._undo:
            self._undo.pop()()

    def check_available(self, call: str) -> None:
        if self.diversion is not None:
            raise WindowError(f"{call} cannot be called inside a probe. The probe's gradients are in probe.grads.")
        if self.engine.basic_optimizer is None:
            raise UnsupportedError(f"{call} needs an engine with an optimizer. engine.probe() works without one.")

    def check_readable(self, call: str) -> None:
        self.check_available(call)
        if self.examination is not None:
            raise WindowError(
                f"{call} cannot be called during the optimizer's step, which clips and unscales the gradients in "
                "place. Use engine.register_step_hook(fn)."
            )
        self.direct_backward.check_scaled(call)
        if self.stage.is_offloaded():
            raise WindowError(f"{call} cannot reach gradients that are offloaded. Call engine.reload_states() first.")

    def adopt_backward(self) -> None:
        """A backward pass that `engine.backward` did not begin has reached the engine's outputs."""
        engine, scale = self.engine, self.stage.loss_scale()
        if any(other.diversion is not None for other in _trainings):
            raise WindowError(
                "A backward pass in one engine's probe would add to the training gradients of another engine. Enter "
                "a probe of that one too: `with first.probe(select), second.probe():`."
            )
        driver = next((other for other in _trainings if other.engine._running_engine_backward), None)
        if engine._running_engine_backward:  # a pipeline stage, which is handed gradients that are scaled already
            self.direct_backward.leave_to_engine()
        elif driver is not None:  # it has divided by the accumulation steps, and applied a loss scale of its own
            self.direct_backward.begin(driver.stage.loss_scale() / scale)
        elif scale != 1 and not engine._manual_backward_expected:
            raise WindowError(f"The loss must be scaled: {MUST_SCALE}.")
        else:
            is_divided = _ENGINE_BACKWARD_GRAPH_TRACKER.is_current_graph_registered()  # by one of DeepSpeed's engines
            self.direct_backward.begin(1 if is_divided else engine.gradient_accumulation_steps())
        engine._manual_backward_expected = False

    def _on_stray_gradient(self, slot: Slot) -> None:
        if not self.window.is_lent:
            is_scaled = self.engine._manual_backward_expected or self.stage.loss_scale() == 1
            self.direct_backward.note_stray_gradient(slot, is_scaled)
            self.window.note_stray_gradient(slot)

    def begin_backward(self, loss: torch.Tensor | None) -> None:
        engine, window = self.engine, self.window
        window.check_not_lent("backward()")
        window.check_usable("backward()")
        self.direct_backward.check_scaled("backward()")
        if not window.is_open and self.stage.has_changed():
            window.add(self.stage.make_slots())
            self.catalog.refresh()
        may_sync = engine.require_backward_grad_sync
        is_boundary = engine.is_gradient_accumulation_boundary()
        by_default = "backward" if engine.zero_optimization_stage() >= 2 else "step"
        is_due = is_boundary or (self.settings.sync or by_default) == "backward"
        self.is_complete, self.was_discarded = is_boundary and may_sync, False
        self.has_held_back |= not may_sync
        if loss is not None:
            self._losses.append(loss.detach().reshape(()))
        window.begin_backward(sync=may_sync and is_due and engine.enable_backward_allreduce)

    def zero_grad(self) -> None:
        """Drop a complete window that no step has used; keep one that is still being accumulated."""
        if self.diversion is not None:
            self.diversion.window.close()
        elif self.window.has_failed():
            warn("zero_grad() after a failed backward drops the whole accumulation window.")
            self.discard()
        elif self.examination is None and (self.is_complete or not self.window.is_open):
            self.window.check_usable("zero_grad()")
            self.window.check_not_lent("zero_grad()")
            self._drops += self.window.is_open
            self._close_window()

    def discard(self) -> None:
        self.check_available("grads.discard()")
        self.window.check_not_lent("grads.discard()")
        if not self.window.has_failed():
            self.window.check_usable("grads.discard()")
        self.wiring.agreement.insist("discard the window")
        self._close_window()
        if self.fetcher is not None:
            self.fetcher.forget()
        self.engine._forget_window(0 if self._in_step_hooks else self.steps_in_window)
        self.steps_in_window = self._drops = 0
        self.was_discarded = True

    @contextlib.contextmanager
    def update(self) -> Iterator[bool]:
        """Around the optimizer's step. Yields whether there are gradients, which are then reduced and examined."""
        self.check_available("step()")
        if self._in_step_hooks:
            raise WindowError("step() cannot be called from a step hook.")
        self.window.check_usable("step()")
        self.window.check_not_lent("step()")
        self.direct_backward.check_scaled("step()")
        if self._sync("step", CALLER_FLAG * bool(self.step_hooks)) & CALLER_FLAG and self.window.is_open:
            self._run_step_hooks()
        self.nonfinite = []
        if self.window.is_open:
            self.examination = self._examine()
            self.stage.before_update()
        elif not self.was_discarded:
            cause = "zero_grad() dropped them" if self._drops else "no backward pass has run since the last update"
            warn(f"step() found no gradients, because {cause}. The update is skipped.")
        try:
            yield self.examination is not None
        finally:
            self.examination, self.steps_in_window, self._drops, self.was_discarded = None, 0, 0, False
            self._close_window()

    def current_examination(self) -> Examination:
        if self.examination is not None:
            return self.examination
        self._sync("check the gradients")
        return examine(self.window, self._model_parts, detailed=False)

    def _sync(self, action: str, flags: int = 0) -> int:
        return self.window.sync(action + " after zero_grad() dropped the gradients" * bool(self._drops), flags)

    def _run_step_hooks(self) -> None:
        self._in_step_hooks = self.is_complete = True
        try:
            for hook in list(self.step_hooks.values()):
                hook(self.engine)
        finally:
            self._in_step_hooks = False
        self._sync("update the weights")

    def _examine(self) -> Examination:
        step = self.engine.global_steps + 1
        is_recorded = self.recorder is not None and self.recorder.is_due(step)
        examination = examine(self.window, self._model_parts, detailed=is_recorded)
        if not examination.is_finite:
            self._report_nonfinite(step, examination, is_recorded)
        elif self.recorder is not None and is_recorded:
            self.recorder.record(step, examination, [], False)
        return examination

    def _report_nonfinite(self, step: int, examination: Examination, is_recorded: bool) -> None:
        agreements = [self.wiring.agreement, *([Agreement.of(self._model_parts)] if self._model_parts else [])]
        self.nonfinite = trace_nonfinite(self.window, examination, agreements)
        bad_losses = [] if all(loss.isfinite() for loss in self._losses) else [torch.distributed.get_rank()]
        for agreement in agreements:
            bad_losses = [rank for ranks in agreement.collect(bad_losses) for rank in ranks]
        is_routine = not bad_losses and self._can_lower_loss_scale()
        if self.recorder is not None and (is_recorded or not is_routine):
            self.recorder.record(step, examination, self.nonfinite, is_routine)
        found = f"NaN or Inf in the gradients of update {step}"
        found += f", first in {nonfinite_places(self.nonfinite)}." if self.nonfinite else ": their norm overflows."
        if bad_losses:
            found += f" The loss itself was not finite on {rank_listing(bad_losses)}, so look in the forward pass."
        if is_routine:
            logger.debug("deepspeed_ext: %s The loss scale is too high.", found)
        elif self.settings.on_nonfinite == "raise":
            raise NonFiniteError(f"{found} The weights are unchanged; engine.grads.discard() lets training go on.")
        else:
            announce(f"{found} The update is skipped.")

    def _can_lower_loss_scale(self) -> bool:
        """A dynamic loss scale finds its level by overflowing."""
        engine = self.engine
        if engine.torch_autocast_z0_gradscaler is not None:
            return self.stage.loss_scale() > 1
        if not (engine.fp16_enabled() and engine.dynamic_loss_scale()):
            return False
        return bool(self.stage.loss_scale() > engine._config.float16_config.min_loss_scale)

    def _close_window(self) -> None:
        self.window.close()
        self.is_complete = self.has_held_back = False
        self._losses.clear()
        self.direct_backward.forget()
        for param in self.catalog.params.values():
            if param.grad is not None and not param.grad.numel():
                param.grad = None

    def _pace(self, numel: int) -> None:
        (self.window if self.diversion is None else self.diversion.window).pace(numel)

    def _adopt_parameter_offload(self) -> Fetcher | None:
        offload = getattr(self.engine.optimizer, "parameter_offload", self.engine.optimizer)
        if not isinstance(offload, DeepSpeedZeRoOffload):
            return None
        fetcher = ParameterOffload.adopt(offload, self.wiring).fetcher
        fetcher.before_gradients = self._pace
        return fetcher

    def _adopt_optimizer(self, idle_groups: dict[int, dict[str, Any]]) -> None:
        engine = self.engine
        if engine.optimizer is not engine.basic_optimizer:
            engine.optimizer.__class__ = SUBCLASS_OF[type(engine.optimizer)]
            engine.optimizer.adopt(self, idle_groups)
        self._undo.append(redirect_zero_grad(engine.basic_optimizer, lambda: self.zero_grad()))
        self._undo.append(redirect_zero_grad(engine.module, lambda: engine.zero_grad()))


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.3g} MiB"
