"""Typed access to a DeepSpeed engine, and the one list of live engines."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.moe.utils import is_moe_param
from deepspeed.runtime.engine import _ENGINE_BACKWARD_GRAPH_TRACKER, DeepSpeedEngine
from deepspeed.runtime.utils import is_model_parallel_parameter
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload
from deepspeed.utils.bwc import bwc_tensor_model_parallel_rank

from ..comm.group import CommGroup
from ..compat.releases import replicated_kv_reducers
from ..errors import UnsupportedError
from ..gradients.window import Window
from ..patching import replaced

LOWEST_AUTOCAST_SCALE = 1.0
_MOST_BF16_SUMMANDS = 16  # whose sum stays within 2% of that in fp32

_adapters: "weakref.WeakKeyDictionary[EngineAdapter, None]" = weakref.WeakKeyDictionary()


def live_engines() -> list["EngineAdapter"]:
    """Oldest first."""
    return [adapter for adapter in _adapters if adapter.is_alive()]


def backward_is_divided() -> bool:
    """Inside autograd: whether the `backward` of some DeepSpeed engine has started this pass."""
    return bool(_ENGINE_BACKWARD_GRAPH_TRACKER.is_current_graph_registered())


class EngineAdapter:
    """All that the parts of training may read of the engine or write to it. It does not keep the engine alive."""

    def __init__(self, engine: DeepSpeedEngine) -> None:
        self._engine = weakref.ref(engine)
        self.module: torch.nn.Module = engine.module
        self.basic_optimizer: torch.optim.Optimizer | None = engine.basic_optimizer
        self.optimizer: Any = engine.optimizer  # DeepSpeed's wrapper, if there is one
        self.param_names: dict[torch.Tensor, str] = engine.param_names
        self.zero_stage = int(engine.zero_optimization_stage())
        self.device = torch.empty(0, device=engine.device).device
        self.window: Window | None = None  # of training, unless that runs on DeepSpeed's own path
        self.loss_divisor = 1  # of the last call of `backward`

    @property
    def engine(self) -> DeepSpeedEngine:
        if (engine := self._engine()) is None:
            raise UnsupportedError("The engine has been deleted.")
        return engine

    def register(self) -> None:
        _adapters[self] = None

    def unregister(self) -> None:
        _adapters.pop(self, None)

    def is_alive(self) -> bool:
        return self._engine() is not None

    @property
    def is_wrapped(self) -> bool:
        return self.basic_optimizer is not None and self.optimizer is not self.basic_optimizer

    @property
    def parameter_offload(self) -> Any:
        """DeepSpeed's manager of ZeRO-3 parameters, or None."""
        offload = getattr(self.optimizer, "parameter_offload", self.optimizer)
        return offload if isinstance(offload, DeepSpeedZeRoOffload) else None

    def pins_offloaded_state(self) -> bool:
        return bool(self.engine.zero_offload_optimizer().pin_memory)

    def saves_in_the_background(self) -> bool:
        return self.engine.checkpoint_engine is not None and bool(self.engine.checkpoint_engine.is_decoupled())

    def refresh_names(self) -> None:
        self.param_names.update({param: name for name, param in self.module.named_parameters()})

    # Other engines

    def others(self) -> list["EngineAdapter"]:
        return [other for other in live_engines() if other is not self]

    def on_same_model(self) -> list["EngineAdapter"]:
        return [other for other in self.others() if other.module is self.module]

    def on_other_models(self) -> list["EngineAdapter"]:
        return [other for other in self.others() if other.module is not self.module]

    def optimizer_sharers(self) -> list["EngineAdapter"]:
        """The engines of other models that this one's optimizer serves too, as it can on stage 0."""
        return [other for other in self.on_other_models() if other.basic_optimizer is self.basic_optimizer]

    def driving_engine(self) -> "EngineAdapter | None":
        """The one whose `backward` is running, this one before all others."""
        return next((each for each in [self, *self.others()] if each.window and each.is_driving_backward()), None)

    # Ranks

    def data_parallel_group(self) -> CommGroup:
        return CommGroup.of(self.engine.seq_data_parallel_group or torch.distributed.group.WORLD)

    def model_parallel_group(self) -> CommGroup | None:
        """The ranks that hold the other parts of this rank's model, under tensor or pipeline parallelism."""
        mpu = self.engine.mpu
        if mpu is None or hasattr(mpu, "initialize_sequence_parallel") or not hasattr(mpu, "get_model_parallel_group"):
            return None
        group = CommGroup.of(mpu.get_model_parallel_group())
        return group if group.size > 1 else None

    def replicas_of(self, param: Any) -> CommGroup:
        if is_moe_param(param):
            return CommGroup.of(self.engine.expert_data_parallel_group[param.group_name])
        return self.data_parallel_group()

    def divisor_of(self, param: Any, replicas: CommGroup) -> float:
        """Turns a gradient's sum into its mean. Each of an expert's few replicas has seen several ranks' tokens."""
        engine = self.engine
        ranks = engine.seq_dp_world_size if is_moe_param(param) else replicas.size
        return float(ranks / engine.sequence_parallel_size) if engine.gradient_average else 1.0

    def counts_in_norm(self, param: Any, replicas: CommGroup) -> bool:
        """Of the ranks that hold other parts of the model and the same parameter, one counts it."""
        if (parts := self.model_parallel_group()) is None:
            return True
        is_own = is_model_parallel_parameter(param) or set(parts.ranks) <= set(replicas.ranks)
        is_first = is_own or not bwc_tensor_model_parallel_rank(self.engine.mpu)
        return is_first and not getattr(param, "ds_pipe_replicated", False)

    def has_experts(self) -> bool:
        return bool(self.engine.has_moe_layers)

    def is_pipeline(self) -> bool:
        return bool(self.engine.pipeline_parallelism)

    # Accumulation

    def accumulation_steps(self) -> int:
        return int(self.engine.gradient_accumulation_steps())

    def accumulates(self) -> bool:
        return self.accumulation_steps() > 1 or not self.engine.managed_gradient_accumulation()

    def wants_fp32_sums(self, dtype: torch.dtype) -> bool:
        is_named = self.engine._config.grad_accum_dtype is not None
        return dtype == torch.bfloat16 and self.accumulation_steps() > _MOST_BF16_SUMMANDS and not is_named

    def is_boundary(self) -> bool:
        return bool(self.engine.is_gradient_accumulation_boundary())

    def counts_micro_steps(self) -> bool:
        """The engine's own count sets the boundary."""
        engine = self.engine
        return bool(engine.managed_gradient_accumulation()) and engine._is_gradient_accumulation_boundary is None

    def is_declared_mid_window(self) -> bool:
        """The program, a framework or a pipeline's schedule sets the boundary, and this is not one."""
        return self.engine._is_gradient_accumulation_boundary is False or (
            self.is_pipeline() and not self.is_boundary()
        )

    def may_sync(self) -> bool:
        return bool(self.engine.require_backward_grad_sync)

    def reduces_in_backward(self) -> bool:
        return bool(self.engine.enable_backward_allreduce)

    def updates(self) -> int:
        return int(self.engine.global_steps)

    def samples_per_backward(self) -> int:
        return int(self.engine.train_micro_batch_size_per_gpu() * self.engine.dp_world_size)

    def rates(self) -> list[float | None]:
        rates = (group.get("lr") for group in getattr(self.basic_optimizer, "param_groups", ()))
        return [None if rate is None else float(rate) for rate in rates]

    def skip_to_boundary(self) -> None:
        steps = self.accumulation_steps()
        self.engine.micro_steps += steps - 1 - self.engine.micro_steps % steps

    def forget_window(self, steps: int) -> None:
        engine = self.engine
        engine.micro_steps -= steps
        engine._unmanaged_backward_count, engine._manual_backward_expected, engine.losses = 0, False, None
        if hasattr(self.optimizer, "_backward_active_depth"):
            self.optimizer._backward_active_depth = 0
        if not engine._running_engine_step:
            self._forget_open_calls()

    def keeping_boundary(self) -> contextlib.ExitStack:
        """A block after which the boundary and `no_sync` are as before it."""
        undo = contextlib.ExitStack()
        for owner in (self.engine, self.optimizer):
            for name in ("_is_gradient_accumulation_boundary", "require_backward_grad_sync"):
                if hasattr(owner, name):
                    undo.callback(setattr, owner, name, getattr(owner, name))
        return undo

    # Backward

    def backward_depth(self) -> int:
        """How many calls of DeepSpeed's `backward` are under way."""
        return int(self.engine._running_engine_backward_count)

    def is_driving_backward(self) -> bool:
        """Also in a pipeline's schedule, which does not go through `backward`."""
        return bool(self.engine._running_engine_backward)

    @property
    def loss_is_scaled(self) -> bool:
        """The program has called `engine.scale` for a backward pass of its own."""
        return bool(self.engine._manual_backward_expected)

    @loss_is_scaled.setter
    def loss_is_scaled(self, value: bool) -> None:
        self.engine._manual_backward_expected = value

    def loss_scale(self) -> float:
        return self.window.storage.loss_scale() if self.window else 1.0

    def never_scales_the_loss(self) -> bool:
        """On stage 0 DeepSpeed unscales fp16 gradients that it never scaled."""
        return not self.zero_stage and bool(self.engine.fp16_enabled())

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return DeepSpeedEngine.scale(self.engine, loss)

    def backward(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool) -> torch.Tensor:
        self.loss_divisor = self.accumulation_steps() if scale_wrt_gas else 1
        return DeepSpeedEngine.backward(self.engine, loss, retain_graph=retain_graph, scale_wrt_gas=scale_wrt_gas)

    def backward_prologue(self) -> None:
        DeepSpeedEngine._backward_prologue(self.engine)
        for reducer in replicated_kv_reducers(self.engine):
            reducer.set_accumulation_state(self.is_boundary(), False, False)  # no gradient stays in `.grad`

    def backward_epilogue(self, window: Window) -> None:
        """DeepSpeed calls the reduction between its timers. Whether it communicates was settled at the start."""
        if self.backward_depth() <= 1:
            with replaced(self.engine, allreduce_gradients=window.end_backward, enable_backward_allreduce=True):
                DeepSpeedEngine._backward_epilogue(self.engine)

    # The step

    def step(self, lr_kwargs: dict[str, Any] | None) -> None:
        engine = self.engine
        try:
            # Unmanaged accumulation would reduce here; the update does that itself.
            with replaced(engine, zero_optimization_partition_gradients=lambda: False, enable_backward_allreduce=False):
                DeepSpeedEngine.step(engine, lr_kwargs)
        except BaseException:
            self._forget_open_calls()
            raise

    def step_at_boundary(self) -> None:
        """Whatever the program has last said of the boundary."""
        self.skip_to_boundary()
        with self.keeping_boundary():
            if not self.counts_micro_steps():
                self.engine._is_gradient_accumulation_boundary = True
            self.step(None)

    def micro_steps(self) -> int:
        return int(self.engine.micro_steps)

    def set_micro_steps(self, count: int) -> None:
        self.engine.micro_steps = count

    def zero_grad(self, set_to_none: bool) -> None:
        self.engine.zero_grad(set_to_none)

    def call_step_hook(self, hook: Callable[[Any], object]) -> None:
        hook(self.engine)

    def clipping_limit(self) -> float:
        """On the global norm of the update under way, or 0."""
        return float(getattr(self.optimizer, "clip_grad", self.engine.gradient_clipping()) or 0)

    def names_a_limit(self) -> bool:
        """Otherwise DeepSpeed has its own."""
        return "gradient_clipping" in self.engine.config

    def note_no_step(self) -> None:
        self.engine._step_applied = False

    def count_update(self, is_applied: bool, lr_kwargs: dict[str, Any] | None) -> None:
        """What DeepSpeed does after its optimizer's step. The scheduler waits for an update that is applied."""
        engine, samples = self.engine, self.engine.train_batch_size()
        if is_applied and engine.lr_scheduler is not None:
            try:
                engine.lr_scheduler.step(**lr_kwargs or {})
            except TypeError:  # Megatron's counts samples
                engine.lr_scheduler.step(samples)
        if not engine.managed_gradient_accumulation():
            samples = samples // self.accumulation_steps() * engine._unmanaged_backward_count
        engine._step_applied, engine._unmanaged_backward_count, engine.losses = is_applied, 0, None
        engine.skipped_steps += not is_applied
        engine.global_steps += 1
        engine.global_samples += samples
        if (
            (every := engine.steps_per_print()) is not None
            and not engine.global_rank
            and not engine.global_steps % every
        ):
            engine._report_progress(engine.global_steps)

    def set_global_norm(self, norm: float) -> None:
        self.engine._global_grad_norm = norm

    def lowest_loss_scale(self) -> float | None:
        """None unless the scale is dynamic."""
        engine = self.engine
        if engine.torch_autocast_z0_gradscaler or getattr(self.optimizer, "torch_autocast_gradscaler", None):
            return LOWEST_AUTOCAST_SCALE
        is_dynamic = engine.fp16_enabled() and engine.dynamic_loss_scale()
        return float(engine._config.float16_config.min_loss_scale) if is_dynamic else None

    def write_figures(self, step: int, figures: dict[str, float]) -> None:
        engine = self.engine
        samples = engine.global_samples + engine.train_batch_size() * (
            step > engine.global_steps
        )  # it may not have yet
        engine.monitor.write_events([(tag, value, samples) for tag, value in figures.items()])

    def _forget_open_calls(self) -> None:
        self.engine._running_engine_step = False
        for timer in self.engine.timers.timers.values():
            timer.started_ = False
