"""The engine: DeepSpeed's, with backward and step handed to the active receiver of gradients."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine

from ..comm.ops import Kind, Op
from ..compat.names import check_instance
from ..compat.releases import known_faults
from ..config.settings import Settings, read_settings
from ..errors import ArgumentError, ConfigError, UnsupportedError
from ..gradients import phase
from ..gradients.outputs import hidden_outputs
from ..gradients.phase import Phase
from ..log import announce, warn
from ..patching import Patches, replaced
from ..training.adapter import EngineAdapter, live_engines
from .construction import Construction
from .engine_api import EngineApi
from .parts import Training, build_training
from .stock_path import feature_with_own_path
from .tether import Tether
from .whole.engine import OptimizerLayout

_OF_DEEPSPEEDS_PATH = [
    Settings(kernels=kernels, optimizer_layout=layout) for kernels in (None, "torch") for layout in (None, "flat")
]


def _on_our_path(method: Callable[..., Any]) -> Any:
    """Hands the method our `Training`. Without one, DeepSpeed's method of that name runs instead."""

    @functools.wraps(getattr(DeepSpeedEngine, method.__name__))
    def dispatch(self: EngineApi, /, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return getattr(DeepSpeedEngine, method.__name__)(self, *args, **kwargs)
        return method(self, self._training, *args, **kwargs)

    return dispatch


class Engine(EngineApi, OptimizerLayout, Construction):
    """Owns the parts of training, and the patches that tie them to the model. Its methods only route."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = read_settings(kwargs["config"])
        self._tether = Tether(self)
        self._asked_layout = settings.optimizer_layout
        super().__init__(*args, **kwargs)
        check_instance(self)
        self._adapter, self._patches = EngineAdapter(self), Patches()
        for fault in known_faults(self):
            warn(fault)
        self._stock_feature = feature_with_own_path(self._adapter)
        if self._stock_feature is None:
            self._support_torch_style_backward = True
            try:
                self._training = build_training(
                    self._adapter, settings, self._idle_groups, self._given_params, self._patches
                )
                self._settle_layout(self._training, self._patches)
            except BaseException:
                self._patches.undo()
                raise
        elif self._idle_groups or settings not in _OF_DEEPSPEEDS_PATH:
            what = "optimizer groups with nothing to train" if self._idle_groups else 'the "deepspeed_ext" settings'
            raise ConfigError(f"{self._stock_feature} runs on DeepSpeed's own path, which does not support {what}.")
        else:
            announce(f"{self._stock_feature} is on, so training runs on DeepSpeed's own path, without engine.grads.")
            self._stay_flat(self._stock_feature)
        self._adapter.register()
        if self._training is None or self.zero_optimization_partition_weights():  # the model cannot run without
            self._tether.hold_for_good()
        else:
            self._tether.break_cycles()

    def __del__(self) -> None:
        """DeepSpeed's optimizer would strip the parameters of what a later engine on this model has put there."""
        is_succeeded = "_adapter" in vars(self) and self._adapter.on_same_model()
        with replaced(self, optimizer=None) if is_succeeded else contextlib.nullcontext():
            super().__del__()

    def _create_module_forward_pre_hook(self) -> Any:
        prologue = self._tether.calling("_forward_prologue")
        return self.module.register_forward_pre_hook(lambda _, args, kwargs: prologue(args, kwargs), with_kwargs=True)

    def _create_module_forward_post_hook(self) -> Any:
        epilogue = self._tether.calling("_forward_epilogue")
        return self.module.register_forward_hook(lambda *unused: epilogue())

    def destroy(self) -> None:
        try:
            if self._training is not None:
                self._training.checkpoints.finish_pending()
            with self._training.changes.without_added_groups() if self._training else contextlib.nullcontext():
                super().destroy()
        finally:
            if "_patches" in vars(self):  # DeepSpeed also destroys an engine whose constructor has raised
                self._adapter.unregister()
                self._patches.undo()

    @_on_our_path
    def forward(self, training: Training, /, *inputs: Any, **kwargs: Any) -> Any:
        outputs = super().forward(*inputs, **kwargs)
        self._tether.let_go()
        if torch.is_grad_enabled():
            self._tether.loosen_graph(outputs)
            for output in hidden_outputs(outputs):
                output.register_hook(self._tether.calling("_backward_prologue_per_tensor"))
            training.receiver.see_outputs(outputs)
        return outputs

    @_on_our_path
    def _forward_prologue(self, training: Training, inputs: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            training.window.phases.require("forward()", phase.FORWARD)
        if training.partitioned_use is not None:
            training.partitioned_use.unmark()
            training.changes.before_forward()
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
        self._tether.let_go()
        if training.partitioned_use is None:
            return training.receiver.backward(loss, retain_graph, scale_wrt_gas)
        training.partitioned_use.unmark()
        try:
            return training.receiver.backward(loss, retain_graph, scale_wrt_gas)
        except RuntimeError as error:
            training.partitioned_use.explain(error, loss)
            raise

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
    def clip_fp32_gradients(self, training: Training) -> Any:
        updater = training.updater
        if updater.is_updating and not updater.norm().is_finite:
            return math.inf
        if updater.is_updating and not updater.is_model_parallel:
            return updater.clip(self.gradient_clipping())
        return super().clip_fp32_gradients()

    @_on_our_path
    def get_global_grad_norm(self, training: Training) -> Any:
        if training.outside_tools is not None:
            training.outside_tools.note_norm_request()
        return super().get_global_grad_norm()

    @_on_our_path
    def save_checkpoint(self, training: Training, *args: Any, **kwargs: Any) -> Any:
        if training.accumulation.is_under_way():
            warn(
                "save_checkpoint() was called in the middle of an accumulation window. A checkpoint holds no "
                "gradients, so a run that resumes from it lacks this window's micro-batches. Save after an update."
            )
        training.changes.take_over_writes()
        with training.changes.frozen_as_at_start():
            return training.checkpoints.save(self, *args, **kwargs)

    @_on_our_path
    def _commit_decoupled_checkpoint(self, training: Training) -> None:
        training.checkpoints.finish_pending()
        super()._commit_decoupled_checkpoint()  # of a writer that we leave to DeepSpeed

    @_on_our_path
    def load_checkpoint(self, training: Training, *args: Any, **kwargs: Any) -> Any:
        training.window.phases.require("load_checkpoint()", phase.LOAD)
        training.changes.take_over_writes()
        if Phase.FAILED in training.window.phases:  # stage 3 may still have weights gathered for that pass
            training.accumulation.discard()
        with training.changes.loading():
            path, client_state = training.checkpoints.load(self, *args, **kwargs)
        if path is not None:
            training.accumulation.roll_back()
            # Stage 0 leaves its master weights stale unless it loads the optimizer's state.
            if not self.zero_optimization():
                training.changes.take_over_writes()
            training.changes.forget_writes()
        return path, client_state


class HybridEngine(DeepSpeedHybridEngine, Engine):
    """Ours comes second, so that DeepSpeed's calls of `super()` reach it."""


def get_engine(model: torch.nn.Module) -> Engine:
    """The latest engine that wraps `model`, a model around it or a model inside it."""
    if isinstance(model, Engine):
        return model
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"get_engine() takes a model, not a {type(model).__name__}.")
    engines = [adapter.engine for adapter in reversed(live_engines())]
    for is_related in (
        lambda wrapped: wrapped is model,
        lambda wrapped: any(module is model for module in wrapped.modules()),
        lambda wrapped: any(module is wrapped for module in model.modules()),
    ):
        if found := next((engine for engine in engines if is_related(engine.module)), None):
            found._tether.hold_for_good()  # the program may well come back for it
            return found
    raise ArgumentError(
        "No deepspeed_ext engine wraps this model. Call deepspeed_ext.patch() before accelerate or Trainer prepares "
        "the model, and get_engine() after."
    )
