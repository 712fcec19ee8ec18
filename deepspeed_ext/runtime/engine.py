"""The engine: DeepSpeed's, with backward and step handed to the active receiver of gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine

from ..comm.ops import Kind, Op
from ..errors import ConfigError, UnsupportedError
from ..gradients import phase
from ..gradients.outputs import hidden_outputs
from ..log import announce
from ..patching import Patches, replaced
from ..settings import Settings, read_settings
from .adapter import EngineAdapter
from .compat import check_instance
from .construction import Construction
from .engine_api import EngineApi
from .stock_path import feature_with_own_path
from .training import Training, build_training


def _on_our_path(method: Callable[..., Any]) -> Any:
    """Hands the method our `Training`. Without one, DeepSpeed's method of that name runs instead."""

    @functools.wraps(getattr(DeepSpeedEngine, method.__name__))
    def dispatch(self: EngineApi, /, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return getattr(DeepSpeedEngine, method.__name__)(self, *args, **kwargs)
        return method(self, self._training, *args, **kwargs)

    return dispatch


class Engine(EngineApi, Construction):
    """Owns the parts of training, and the patches that tie them to the model. Its methods only route."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = read_settings(kwargs["config"])
        super().__init__(*args, **kwargs)
        check_instance(self)
        self._adapter, self._patches = EngineAdapter(self), Patches()
        self._stock_feature = feature_with_own_path(self._adapter)
        if self._stock_feature is None:
            self._support_torch_style_backward = True
            try:
                self._training = build_training(self._adapter, settings, self._idle_groups, self._patches)
            except BaseException:
                self._patches.undo()
                raise
        elif self._idle_groups or settings not in (Settings(), Settings(kernels="torch")):
            what = "optimizer groups with nothing to train" if self._idle_groups else 'the "deepspeed_ext" settings'
            raise ConfigError(f"{self._stock_feature} runs on DeepSpeed's own path, which does not support {what}.")
        else:
            announce(f"{self._stock_feature} is on, so training runs on DeepSpeed's own path, without engine.grads.")
        self._adapter.register()

    def destroy(self) -> None:
        try:
            super().destroy()
        finally:
            if "_patches" in vars(self):  # DeepSpeed also destroys an engine whose constructor has raised
                self._adapter.unregister()
                self._patches.undo()

    @_on_our_path
    def forward(self, training: Training, /, *inputs: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*inputs, **kwargs)
        if torch.is_grad_enabled():
            for output in hidden_outputs(outputs):
                output.register_hook(self._backward_prologue_per_tensor)
            training.receiver.see_outputs(outputs)
        return outputs

    @_on_our_path
    def _forward_prologue(self, training: Training, inputs: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            training.window.phases.require("forward()", phase.FORWARD)
        training.direct_backward.expect(self.gradient_accumulation_steps())
        # Our fetcher needs no walk over all modules to tell them that a forward pass is on.
        with replaced(self, zero_optimization_partition_weights=lambda: False):
            return super()._forward_prologue(inputs, kwargs)

    @_on_our_path
    def _forward_epilogue(self, training: Training) -> None:
        training.comm.rank_sync.progress.user_code_follows()
        with replaced(self, zero_optimization_partition_weights=lambda: False):
            super()._forward_epilogue()

    @_on_our_path
    def scale(self, training: Training, loss: torch.Tensor) -> torch.Tensor:
        return training.receiver.scale(loss)

    @_on_our_path
    def backward(self, training: Training, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        if training.fetcher is not None and not training.window.phases.has_pass():
            training.fetcher.restore_persistent()  # if the program ran submodules itself, no hook may come in time
        return training.receiver.backward(loss, retain_graph, scale_wrt_gas)

    @_on_our_path
    def _backward_prologue(self, training: Training) -> None:
        training.receiver.reach_output()

    @_on_our_path
    def _backward_prologue_per_tensor(self, training: Training, grad: torch.Tensor) -> torch.Tensor:
        training.receiver.reach_output()  # DeepSpeed calls the other for the first backward through a graph only
        return grad

    @_on_our_path
    def _backward_epilogue(self, training: Training) -> None:
        training.adapter.backward_epilogue(training.window)

    @_on_our_path
    def allreduce_gradients(self, training: Training, bucket_size: int | None = None) -> None:
        """For programs that have turned `enable_backward_allreduce` off, pipelines among them."""
        if self.zero_optimization_partition_gradients() or self.is_gradient_accumulation_boundary():
            training.window.phases.require("allreduce_gradients()", phase.REDUCE)
            training.window.sync(Op(Kind.REDUCE_ON_REQUEST))

    @_on_our_path
    @contextlib.contextmanager
    def no_sync(self, training: Training) -> Iterator[None]:
        with replaced(self, require_backward_grad_sync=False):
            yield

    @_on_our_path
    @contextlib.contextmanager
    def coalesce_grad_reduction(self, training: Training) -> Iterator[None]:
        if self.pipeline_parallelism:
            raise UnsupportedError("coalesce_grad_reduction() has no use in a pipeline, which reduces once anyway.")
        with self.no_sync():
            yield
        training.accumulation.end_coalescing()

    @_on_our_path
    def zero_grad(self, training: Training, set_to_none: bool = True) -> None:
        training.receiver.zero_grad()
        if not training.updater.is_updating or not self.zero_optimization():
            for param in training.param_index.params.values():
                if param.grad is not None and id(param) not in training.window.layout_of:
                    param.grad = None

    @_on_our_path
    def step(self, training: Training, lr_kwargs: dict[str, Any] | None = None) -> None:
        training.receiver.step(lr_kwargs)

    @_on_our_path
    def _take_model_step(self, training: Training, lr_kwargs: dict[str, Any] | None) -> None:
        training.updater.take_step(lr_kwargs)

    @_on_our_path
    def clip_fp32_gradients(self, training: Training) -> None:
        updater = training.updater
        if updater.is_updating and not updater.norm().is_finite:
            return
        if updater.is_updating and not updater.is_model_parallel:
            return updater.clip(self.gradient_clipping())
        super().clip_fp32_gradients()


class HybridEngine(DeepSpeedHybridEngine, Engine):
    """Ours comes second, so that DeepSpeed's calls of `super()` reach it."""
