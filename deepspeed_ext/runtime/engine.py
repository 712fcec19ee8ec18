"""The engine: DeepSpeed's, with backward and step routed through `Training`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from deepspeed.runtime.utils import maybe_loss_for_backward

from ..errors import ConfigError, UnsupportedError
from ..gradients.window import after_this_backward
from ..log import announce, warn
from ..settings import Settings, read_settings
from .construction import Construction
from .engine_api import EngineApi
from .outputs import hidden_outputs
from .stock_path import feature_with_own_path
from .training import Training


def _on_our_path(method: Callable[..., Any]) -> Any:
    """Hands the method our `Training`. Without one, DeepSpeed's method of that name runs instead."""

    @functools.wraps(getattr(DeepSpeedEngine, method.__name__))
    def dispatch(self: EngineApi, /, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return getattr(DeepSpeedEngine, method.__name__)(self, *args, **kwargs)
        return method(self, self._training, *args, **kwargs)

    return dispatch


@contextlib.contextmanager
def _replaced(engine: Any, **attributes: Any) -> Iterator[None]:
    """Steers one call into DeepSpeed's code past a part that we do ourselves."""
    own = vars(engine)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


class _SkippingOptimizer:
    """Makes DeepSpeed count a skipped step, and leave the weights and the scheduler alone."""

    overflow = True

    def __init__(self, optimizer: Any) -> None:
        self.param_groups = optimizer.param_groups

    def step(self) -> None:
        """Nothing."""

    zero_grad = step


class Engine(EngineApi, Construction):
    _coalesced_backwards = 0
    _replicated_kv_reducers: Sequence[Any] = ()  # DeepSpeed has them from 0.20.3
    _manual_backward_expected: bool
    _step_applied: bool

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = read_settings(kwargs["config"])
        super().__init__(*args, **kwargs)
        self._stock_feature = feature_with_own_path(self)
        if self._stock_feature is None:
            self._support_torch_style_backward = True
            self._training = Training(self, settings, self._idle_groups)
            return
        if self._idle_groups or settings not in (Settings(), Settings(kernels="torch")):
            what = "optimizer groups with nothing to train" if self._idle_groups else 'the "deepspeed_ext" settings'
            raise ConfigError(f"{self._stock_feature} runs on DeepSpeed's own path, which does not support {what}.")
        announce(f"{self._stock_feature} is on, so training runs on DeepSpeed's own path, without engine.grads.")

    @_on_our_path
    def destroy(self, training: Training) -> None:
        training.destroy()
        super().destroy()

    @_on_our_path
    def forward(self, training: Training, /, *inputs: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*inputs, **kwargs)
        for output in hidden_outputs(outputs) if torch.is_grad_enabled() else ():
            output.register_hook(self._backward_prologue_per_tensor)
        return outputs

    @_on_our_path
    def backward(self, training: Training, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        if training.fetcher is not None and not training.window.in_backward:
            training.fetcher.restore_residents()  # if the program ran submodules itself, no hook may come in time
        if training.diversion is not None:
            training.diversion.backward(loss, retain_graph)
            return loss
        if self.basic_optimizer is not None and maybe_loss_for_backward(loss):  # otherwise DeepSpeed refuses
            if not self._running_engine_backward:
                training.direct_backward.leave_to_engine()
                self._begin_backward(training, loss)
            if self._scales_its_own_loss():
                loss = loss.clone()  # the gradient is scaled, so the loss that is logged and returned is not
                loss.register_hook(functools.partial(torch.mul, training.stage.loss_scale()))
        return super().backward(loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    @_on_our_path
    def scale(self, training: Training, loss: torch.Tensor) -> torch.Tensor:
        if training.diversion is not None:
            return loss
        loss = super().scale(loss)
        return loss * training.stage.loss_scale() if self._scales_its_own_loss() else loss

    def _scales_its_own_loss(self) -> bool:
        """On stage 0 DeepSpeed unscales fp16 gradients that it never scaled."""
        return bool(self.fp16_enabled() and not self.zero_optimization())

    def _begin_backward(self, training: Training, loss: torch.Tensor | None) -> None:
        training.begin_backward(loss)
        super()._backward_prologue()
        for reducer in self._replicated_kv_reducers:  # no gradient stays in `.grad` from one pass to the next
            reducer.set_accumulation_state(self.is_gradient_accumulation_boundary(), False, False)

    @_on_our_path
    def _backward_prologue(self, training: Training) -> None:
        """Backward has reached an output of `forward`. If the program started it, this is the first we hear of it."""
        if training.diversion is not None:
            return training.diversion.check_graph()
        if self._running_engine_backward_count:
            return
        window = training.window
        if torch._C._are_functorch_transforms_active() or not window.will_get_gradients():
            return
        if window.in_backward:
            return
        training.adopt_backward()
        self._begin_backward(training, None)
        after_this_backward(self._backward_epilogue)

    @_on_our_path
    def _backward_prologue_per_tensor(self, training: Training, grad: torch.Tensor) -> torch.Tensor:
        self._backward_prologue()  # DeepSpeed calls it for the first backward through a graph only
        return grad

    @_on_our_path
    def _backward_epilogue(self, training: Training) -> None:
        if self._running_engine_backward_count > 1:
            return
        # DeepSpeed calls the reduction between its timers. Whether it communicates was settled at the start.
        finish = training.window.end_backward
        with _replaced(self, allreduce_gradients=finish, enable_backward_allreduce=True):
            super()._backward_epilogue()

    @_on_our_path
    def allreduce_gradients(self, training: Training, bucket_size: int | None = None) -> None:
        """For programs that have turned `enable_backward_allreduce` off, pipelines among them."""
        if self.zero_optimization_partition_gradients() or self.is_gradient_accumulation_boundary():
            training.window.check_usable("allreduce_gradients()")
            training.window.sync("reduce gradients on request")

    @_on_our_path
    def _forward_prologue(self, training: Training, inputs: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled() and training.window.has_failed():
            training.window.check_usable("forward()")
        training.direct_backward.expect(self.gradient_accumulation_steps())
        # Our fetcher needs no walk over all modules to tell them that a forward pass is on.
        with _replaced(self, zero_optimization_partition_weights=lambda: False):
            return super()._forward_prologue(inputs, kwargs)

    @_on_our_path
    def _forward_epilogue(self, training: Training) -> None:
        training.wiring.agreement.roll_call.user_code_follows()
        with _replaced(self, zero_optimization_partition_weights=lambda: False):
            super()._forward_epilogue()

    @_on_our_path
    @contextlib.contextmanager
    def no_sync(self, training: Training) -> Iterator[None]:
        with _replaced(self, require_backward_grad_sync=False):
            yield

    @_on_our_path
    @contextlib.contextmanager
    def coalesce_grad_reduction(self, training: Training) -> Iterator[None]:
        if self.pipeline_parallelism:
            raise UnsupportedError("coalesce_grad_reduction() has no use in a pipeline, which reduces once anyway.")
        window = training.window
        with self.no_sync():
            yield
        if window.is_open and training.diversion is None and self.require_backward_grad_sync:
            window.check_usable("coalesce_grad_reduction()")
            window.sync("leave coalesce_grad_reduction()")
            self._coalesced_backwards = window.backwards
            training.is_complete = self.is_gradient_accumulation_boundary() or self._block_is_a_window(training)

    def _block_is_a_window(self, training: Training) -> bool:
        """One `coalesce_grad_reduction` block has run all of a window's backward passes, and no step has."""
        is_counting = self.managed_gradient_accumulation() and self._is_gradient_accumulation_boundary is None
        backwards = training.window.backwards if not training.steps_in_window else 0
        return bool(is_counting and self._coalesced_backwards == backwards >= self.gradient_accumulation_steps())

    @_on_our_path
    def zero_grad(self, training: Training, set_to_none: bool = True) -> None:
        training.zero_grad()
        if training.examination is None or not self.zero_optimization():
            for param in training.catalog.params.values():
                if param.grad is not None and id(param) not in training.window.slot_of:
                    param.grad = None

    @_on_our_path
    def step(self, training: Training, lr_kwargs: dict[str, Any] | None = None) -> None:
        if training.diversion is not None or (training.was_discarded and not training.window.is_open):
            self._step_applied = self._step_applied and training.diversion is not None
            return
        training.window.check_usable("step()")
        steps = self.gradient_accumulation_steps()
        if self._block_is_a_window(training):
            self.micro_steps += steps - 1 - self.micro_steps % steps
        self._coalesced_backwards = 0
        updates = self.global_steps
        try:
            # Unmanaged accumulation would reduce here; the update does that itself.
            with _replaced(self, zero_optimization_partition_gradients=lambda: False, enable_backward_allreduce=False):
                super().step(lr_kwargs)
        except BaseException:
            self._forget_open_calls()
            raise
        if self.global_steps == updates:
            training.steps_in_window += 1
            if training.steps_in_window == 1 and training.window.backwards >= steps and training.has_held_back:
                warn(
                    f"step() did not update after {training.window.backwards} backward passes: with "
                    f"gradient_accumulation_steps={steps}, every {steps}th call of step() does. Call it after each."
                )

    @_on_our_path
    def _take_model_step(self, training: Training, lr_kwargs: dict[str, Any] | None) -> None:
        with training.update() as has_gradients:
            can_skip = self.optimizer is not self.basic_optimizer or self.torch_autocast_z0_gradscaler is not None
            if has_gradients and (can_skip or training.current_examination().is_finite):
                return super()._take_model_step(lr_kwargs)
            with _replaced(self, optimizer=_SkippingOptimizer(self.optimizer), torch_autocast_z0_gradscaler=None):
                super()._take_model_step(lr_kwargs)
            self._global_grad_norm = float("inf") if has_gradients else 0.0

    @_on_our_path
    def clip_fp32_gradients(self, training: Training) -> None:
        examination = training.examination
        if examination is None and not isinstance(self.optimizer, _SkippingOptimizer):
            return super().clip_fp32_gradients()
        if examination is None or not examination.is_finite:
            return
        if training.is_model_parallel:
            return super().clip_fp32_gradients()
        self._global_grad_norm = examination.norm / training.stage.loss_scale()
        if (factor := self.gradient_clipping() / (self._global_grad_norm + 1e-6)) < 1:
            grads = [slot.param.grad for slot in examination.slots if slot.param.grad is not None]
            torch._foreach_mul_(grads, factor)

    def _forget_window(self, steps: int) -> None:
        self.micro_steps -= steps
        self._unmanaged_backward_count = self._coalesced_backwards = 0
        self._manual_backward_expected = False
        self.losses = None
        if hasattr(self.optimizer, "_backward_active_depth"):
            self.optimizer._backward_active_depth = 0
        if not self._running_engine_step:
            self._forget_open_calls()

    def _forget_open_calls(self) -> None:
        self._running_engine_step = False
        for timer in self.timers.timers.values():
            timer.started_ = False


class HybridEngine(DeepSpeedHybridEngine, Engine):
    """Ours comes second, so that DeepSpeed's calls of `super()` reach it."""
