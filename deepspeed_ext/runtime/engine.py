"""The engine: DeepSpeed's, with backward and step handed to the active receiver of gradients."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import deepspeed
import torch
from deepspeed.runtime.engine import DeepSpeedEngine
from deepspeed.runtime.hybrid_engine import DeepSpeedHybridEngine
from torch.utils.hooks import RemovableHandle

from ..comm.ops import Kind, Op
from ..compat.names import check_instance
from ..compat.releases import empty_parameters_frozen, finish_destroying
from ..config.settings import Settings, read_settings
from ..errors import ArgumentError, ConfigError, UnsupportedError
from ..gradients import phase
from ..gradients.access import Gradients
from ..gradients.hooks import GradHook
from ..gradients.outputs import hidden_outputs
from ..gradients.param_index import Select
from ..gradients.phase import Phase
from ..gradients.probe import Probe
from ..gradients.reader import GradientReader
from ..log import announce, warn
from ..patching import Patches, replaced
from ..per_sample.capture import unwatched
from ..per_sample.results import Samples
from ..training.adapter import EngineAdapter, live_engines
from ..zero3.weight import handed_over
from .accounts import accounting
from .broadcasts import batched_broadcasts
from .construction import OptimizerBuilder, contiguous_parameters
from .engine_ref import EngineRef
from .parts import Training, build_training
from .probing import probing
from .safe_functions import keep_their_meaning
from .sampling import sampling, watch_samples
from .stock_path import feature_with_own_path

_OF_DEEPSPEEDS_PATH = [
    Settings(kernels=kernels, optimizer_layout=layout) for kernels in (None, "torch") for layout in (None, "flat")
]


def _on_our_path(method: Callable[..., Any]) -> Any:
    """Hands the method our `Training`. Without one, DeepSpeed's method of that name runs instead."""

    @functools.wraps(getattr(DeepSpeedEngine, method.__name__))
    def dispatch(self: "Engine", /, *args: Any, **kwargs: Any) -> Any:
        if self._training is None:
            return getattr(DeepSpeedEngine, method.__name__)(self, *args, **kwargs)
        return method(self, self._training, *args, **kwargs)

    return dispatch


class Engine(DeepSpeedEngine):
    """Owns the parts of training, and the patches that tie them to the model. Its methods only route."""

    _training: Training | None = None  # None while DeepSpeed builds the engine, and on DeepSpeed's own path
    _stock_feature: str | None = None
    require_backward_grad_sync = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        settings = read_settings(kwargs["config"])
        self._builder = builder = OptimizerBuilder(self, settings.optimizer_layout, kwargs.get("optimizer"))
        with handed_over((kwargs["model"] if "model" in kwargs else args[1]).parameters()):
            try:
                self._build(settings, builder, args, kwargs)
            except BaseException:  # DeepSpeed's hooks would go on gathering for an engine that never came to be
                if "_adapter" in vars(self) and (offload := self._adapter.parameter_offload) is not None:
                    offload._remove_module_hooks()
                raise

    def _build(self, settings: Settings, builder: OptimizerBuilder, args: Any, kwargs: Any) -> None:
        self._ref = EngineRef(self)
        super().__init__(*args, **kwargs)
        del self._builder
        check_instance(self)
        self._adapter, self._patches = EngineAdapter(self), Patches()
        self._stock_feature = feature_with_own_path(self._adapter)
        if self._stock_feature is None:
            self._support_torch_style_backward = True
            keep_their_meaning()
            try:
                adopt = functools.partial(builder.adopt, builder.give_back_parameters())
                self._training = build_training(self._adapter, settings, adopt, self._patches)
            except BaseException:
                self._patches.undo()
                raise
        elif builder.has_idle_groups or settings not in _OF_DEEPSPEEDS_PATH:
            what = (
                "optimizer groups with nothing to train" if builder.has_idle_groups else 'the "deepspeed_ext" settings'
            )
            raise ConfigError(f"{self._stock_feature} runs on DeepSpeed's own path, which does not support {what}.")
        else:
            builder.catch_up()
            announce(f"{self._stock_feature} is on, so training runs on DeepSpeed's own path, without engine.grads.")
            builder.stay_flat(self._stock_feature)
        self._adapter.register()
        if self._training is None or self.zero_optimization_partition_weights():  # the model cannot run without
            self._ref.hold_for_good()
        else:
            self._ref.break_cycles()

    # What we add

    @property
    def grads(self) -> Gradients:
        """The gradients of the backward passes since the last update."""
        return self._training.grads if self._training else _Unavailable(self)  # type: ignore[return-value]

    def register_grad_hook(self, fn: GradHook, kind: str = "full", select: Select = None) -> RemovableHandle:
        """Call `fn(name, grad)` during backward, with each addition to a gradient. A returned tensor replaces it.

        "local" is this rank's unreduced addition, "shard" its part of the reduced one, and "full" all of that.
        """
        training = self._training_for("register_grad_hook()")
        training.accumulation.require("register_grad_hook()", phase.ADD_HOOK)
        window = training.window
        params = training.param_index.params if select is None else training.param_index.many(select)
        layouts = {window.layout_of[id(param)]: name for name, param in params.items() if id(param) in window.layout_of}
        return window.hooks.add(fn, kind, layouts)

    def register_step_hook(self, fn: Callable[[Any], object]) -> RemovableHandle:
        """Call `fn(engine)` once per update, after the reduction and before clipping."""
        return self._training_for("register_step_hook()").updater.add_step_hook(fn)

    def probe(self, select: Select = None, average: bool = True) -> contextlib.AbstractContextManager[Probe]:
        """A block whose forward and backward passes training never notices.

        `probe.grads` has the gradients of `select`, averaged over the data-parallel ranks unless `average` is false.
        """
        return probing(self._training_for("engine.probe()"), select, average)

    def per_sample(
        self, select: Select = None, against: GradientReader | None = None, documents: bool = False
    ) -> contextlib.AbstractContextManager[Samples]:
        """A block around forward and backward that measures each sample's gradient. Training is unchanged.

        It yields their norms, and their dot products with `against`, which is a probe's `grads`. With `documents`, a
        sample is one document of a packed row, which begins where `position_ids` restart.
        """
        return sampling(self._training_for("engine.per_sample()"), select, against, lambda inputs: bool(documents))

    def join(self) -> contextlib.AbstractContextManager[None]:
        """A block around the training loop, on every rank, in which the ranks may have unequal numbers of batches.

        A rank that runs out waits at the block's end. It adds zeros, and updates its shards until all are through.
        """
        return self._training_for("engine.join()").join.block()

    def _training_for(self, call: str) -> Training:
        if self._training is None:
            raise UnsupportedError(
                f"{call} is not available with {self._stock_feature}, which moves gradients on a path of its own."
            )
        return self._training

    # Building and ending

    def _broadcast_model(self) -> None:
        with contiguous_parameters(self.module, for_good=self.zero_optimization()), batched_broadcasts():
            super()._broadcast_model()

    def _check_for_duplicates(self, optimizer: Any) -> None:
        """DeepSpeed's search is quadratic in the number of parameters, so it runs only to name one."""
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if len(set(params)) < len(params):
            super()._check_for_duplicates(optimizer)

    def _configure_optimizer(self, client_optimizer: Any, model_parameters: Any) -> None:
        self._builder.configure(super()._configure_optimizer, client_optimizer, model_parameters)

    def _do_optimizer_sanity_check(self, basic_optimizer: Any) -> Any:
        return self._builder.check(basic_optimizer)

    def _configure_zero_optimizer(self, optimizer: Any) -> Any:
        return self._builder.wrap(super()._configure_zero_optimizer, optimizer, self.zero_optimization_stage() < 3)

    def _configure_bf16_optimizer(self, optimizer: Any) -> Any:
        return self._builder.wrap(super()._configure_bf16_optimizer, optimizer, is_flat=True)

    def _configure_fp16_optimizer(self, optimizer: Any, low_precision_dtype: torch.dtype) -> Any:
        return self._builder.wrap_for_16_bits(super()._configure_fp16_optimizer, optimizer, low_precision_dtype)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if "_destroyed" in vars(self) or is_finalizing():  # when the modules that it needs may be gone
            return
        # DeepSpeed's optimizer would strip the parameters of what a later engine on this model has put there.
        is_succeeded = "_adapter" in vars(self) and self._adapter.on_same_model()
        with replaced(self, optimizer=None) if is_succeeded else contextlib.nullcontext():
            super().__del__()

    def _create_module_forward_pre_hook(self) -> Any:
        prologue = self._ref.calling("_forward_prologue")
        return self.module.register_forward_pre_hook(lambda _, args, kwargs: prologue(args, kwargs), with_kwargs=True)

    def _create_module_forward_post_hook(self) -> Any:
        epilogue = self._ref.calling("_forward_epilogue")
        return self.module.register_forward_hook(lambda *unused: epilogue())

    def destroy(self) -> None:
        try:
            if self._training is not None:
                self._training.close()
            super().destroy()
        finally:
            finish_destroying(self)
            if "_patches" in vars(self):  # DeepSpeed also destroys an engine whose constructor has raised
                self._adapter.unregister()
                self._patches.undo()

    # Training

    @_on_our_path
    def forward(self, training: Training, /, *inputs: Any, **kwargs: Any) -> Any:
        watch = watch_samples(training)
        with accounting(training, "forward"):
            outputs = super().forward(*inputs, **kwargs)
        if watch is not None:
            watch.see(self.module, inputs, kwargs, outputs)
        self._ref.weaken()
        if torch.is_grad_enabled():
            self._ref.weaken_graph(outputs)
            for output in hidden_outputs(outputs):
                output.register_hook(self._ref.calling("_backward_prologue_per_tensor"))
            training.receiver.see_outputs(outputs)
        return outputs

    @_on_our_path
    def _forward_prologue(self, training: Training, inputs: Any, kwargs: Any) -> Any:
        if torch.is_grad_enabled():
            training.window.phases.require("forward()", phase.FORWARD)
        with unwatched():
            training.changes.before_forward()
        training.direct_backward.expect()
        # Our fetcher needs no walk over all modules to tell them that a forward pass is on.
        with replaced(self, zero_optimization_partition_weights=lambda: False):
            return super()._forward_prologue(inputs, kwargs)

    @_on_our_path
    def _forward_epilogue(self, training: Training) -> None:
        with replaced(self, zero_optimization_partition_weights=lambda: False):
            super()._forward_epilogue()

    @_on_our_path
    def scale(self, training: Training, loss: torch.Tensor) -> torch.Tensor:
        return training.receiver.scale(loss)

    @_on_our_path
    def backward(self, training: Training, loss: Any, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Any:
        if training.fetcher is not None and not training.window.phases.has_pass():
            training.fetcher.persistent.restore()  # if the program ran submodules itself, no hook may come in time
        self._ref.weaken()
        with accounting(training, "backward"):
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
        with unwatched():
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
        training.receiver.zero_grad(set_to_none)
        if not training.updater.is_updating:
            for param in training.param_index.params.values():
                if id(param) not in training.window.layout_of and param.grad is not None:
                    param.grad = None

    @_on_our_path
    def step(self, training: Training, lr_kwargs: dict[str, Any] | None = None) -> None:
        training.receiver.step(lr_kwargs)

    @_on_our_path
    def _take_model_step(self, training: Training, lr_kwargs: dict[str, Any] | None) -> None:
        with accounting(training, "update"):
            training.updater.take_step(lr_kwargs)

    @_on_our_path
    def clip_fp32_gradients(self, training: Training) -> Any:
        return training.updater.clip_norm(self.gradient_clipping())

    # Checkpoints

    @_on_our_path
    def save_checkpoint(self, training: Training, *args: Any, **kwargs: Any) -> Any:
        if training.accumulation.is_under_way():
            warn(
                "save_checkpoint() was called in the middle of an accumulation window. A checkpoint holds no "
                "gradients, so a run that resumes from it lacks this window's micro-batches. Save after an update."
            )
        with training.with_empty_weights(), training.changes.in_checkpoint(), empty_parameters_frozen(self.module):
            return training.checkpoints.save(self, *args, **kwargs)

    @_on_our_path
    def _zero3_consolidated_16bit_state_dict(self, training: Training, *args: Any, **kwargs: Any) -> Any:
        """DeepSpeed gathers as if to write, which sends each weight a second time."""
        gathered = deepspeed.zero.GatheredParameters
        with replaced(deepspeed.zero, GatheredParameters=lambda params, modifier_rank: gathered(params)):
            return super()._zero3_consolidated_16bit_state_dict(*args, **kwargs)

    @_on_our_path
    def _commit_decoupled_checkpoint(self, training: Training) -> None:
        training.checkpoints.finish_pending()
        super()._commit_decoupled_checkpoint()  # of a writer that we leave to DeepSpeed

    @_on_our_path
    def load_checkpoint(self, training: Training, *args: Any, **kwargs: Any) -> Any:
        training.window.phases.require("load_checkpoint()", phase.LOAD)
        if Phase.FAILED in training.window.phases:  # stage 3 may still have weights gathered for that pass
            training.accumulation.discard()
        with training.with_empty_weights(), training.changes.in_checkpoint():
            path, client_state = training.checkpoints.load(self, *args, **kwargs)
        if path is not None:
            training.accumulation.roll_back()
            training.stage.after_load()
            training.changes.forget_writes()
        if training.fetcher is not None:
            training.fetcher.gatherer.transport.served.publish()
        return path, client_state


class _Unavailable:
    """Raises on use rather than on access, because tools such as `inspect.getmembers` read every property."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._engine._training_for(f"grads.{name}")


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
            found._ref.hold_for_good()  # the program may well come back for it
            return found
    raise ArgumentError(
        "No deepspeed_ext engine wraps this model. Call deepspeed_ext.patch() before accelerate or Trainer prepares "
        "the model, and get_engine() after."
    )
