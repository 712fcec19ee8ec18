"""Builds the parts of training for one engine, each after those that it needs."""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..checkpoint.checkpoints import Checkpoints
from ..comm.context import CommContext
from ..compat.releases import fill_gaps
from ..config.settings import Settings
from ..gradients.access import Gradients
from ..gradients.lazy_grads import LazyGradView
from ..gradients.param_index import ParamIndex
from ..gradients.receiver import Receiver
from ..gradients.storage import InGrad
from ..gradients.window import Window
from ..log import announce, size
from ..monitor.recorder import Recorder, Sources
from ..patching import Patches
from ..training.accumulation import Accumulation
from ..training.adapter import EngineAdapter
from ..training.direct_backward import DirectBackward
from ..training.join import Join
from ..training.memory import gathered_weights, held_bytes
from ..training.model_changes import ModelChanges
from ..training.outside_tools import OutsideTools
from ..training.receiver import TrainingReceiver
from ..training.renorm import renormalizing, share_renormalization
from ..training.stage import Stage
from ..training.update import Updater
from ..training.zero_grad import redirect_zero_grad
from ..zero3.fetcher import Fetcher
from ..zero3.params import full_shape
from . import communication
from .copies import leave_out_of_copies
from .parameter_offload import take_over_parameters
from .stages import stage_of
from .stages.base import Links, WrappedStage


@dataclass(frozen=True)
class Training:
    """Only holds the parts. None of them knows this object, and only the adapter knows the engine."""

    adapter: EngineAdapter
    settings: Settings
    stage: Stage
    comm: CommContext
    window: Window
    param_index: ParamIndex
    direct_backward: DirectBackward
    accumulation: Accumulation
    recorder: Recorder | None
    updater: Updater
    grads: Gradients
    changes: ModelChanges
    join: Join
    outside_tools: OutsideTools | None
    fetcher: Fetcher | None
    checkpoints: Checkpoints
    receivers: list[Receiver]  # the last one is active

    @property
    def receiver(self) -> Receiver:
        return self.receivers[-1]

    def with_empty_weights(self) -> contextlib.AbstractContextManager[None]:
        return self.fetcher.emptied() if self.fetcher else contextlib.nullcontext()

    def close(self) -> None:
        if self.recorder and self.recorder.samples:
            self.recorder.samples.close()
        self.checkpoints.finish_pending()


def build_training(
    adapter: EngineAdapter, settings: Settings, adopt: Callable[[WrappedStage, Links, Patches], None], patches: Patches
) -> Training:
    """Undoing `patches` takes it off the model and DeepSpeed's objects again."""
    fill_gaps(adapter.optimizer, patches)
    stage = stage_of(adapter, settings)
    comm = communication.make_context(adapter, stage.group_of, settings)
    window = adapter.window = Window(comm, stage)
    patches.on_undo(window.detach)
    window.add(stage.make_layouts())
    communication.check_ranks_start_alike(adapter, window, settings)

    param_index = ParamIndex(adapter.module, full_shape)
    direct = DirectBackward(adapter, window)
    patches.on_undo(direct.stop_watching)
    accumulation = Accumulation(stage, window, param_index, direct, settings.sync)
    trains = adapter.basic_optimizer is not None  # frameworks give a reference model the config of the trained one
    recorder = None
    if settings.monitor and adapter.basic_optimizer is not None:
        count = functools.partial(held_bytes, stage, window)
        sources = Sources(adapter.basic_optimizer, count, lambda: gathered_weights(param_index.params.values()))
        recorder = Recorder(settings.monitor, window, param_index, sources)
    if recorder and torch.distributed.get_rank() == 0 and adapter.engine.monitor.enabled:
        recorder.listeners.append(lambda record: adapter.write_figures(record.step, record.figures()))
    changes = ModelChanges(adapter, stage, window, param_index)
    join = Join(adapter, window, accumulation)
    updater = Updater(adapter, stage, window, accumulation, direct, changes, recorder, join)
    for embedding in renormalizing(adapter.module) if trains else ():
        updater.add_step_hook(share_renormalization(embedding, stage.group_of(embedding.weight), patches))
    grads = Gradients(window, param_index, accumulation, updater.nonfinite)
    receivers: list[Receiver] = [TrainingReceiver(adapter, stage, window, param_index, accumulation, direct, changes)]

    def active_window() -> Window:
        return receivers[-1].window

    def zero_grad(set_to_none: bool) -> None:
        receivers[-1].zero_grad(set_to_none)

    fetcher = outside_tools = None
    if (offload := adapter.parameter_offload) is not None:
        fetcher = take_over_parameters(offload, comm, active_window, settings.gather_on_use, patches)
        accumulation.after_discard = fetcher.forget
        updater.around_update = fetcher.updating
    leave_out_of_copies(adapter.module, patches)
    if settings.gather_on_use and stage.in_grad is not InGrad.ALL and trains:
        window.view = LazyGradView(window, grads)
    communication.pace_at_communicating_modules(adapter.module, active_window, patches)
    if isinstance(stage, WrappedStage):
        adopt(stage, Links(window, updater, zero_grad, changes.add_layouts), patches)
    elif trains and isinstance(adapter.basic_optimizer, torch.optim.Optimizer):
        with contextlib.suppress(AttributeError):  # a class that only wraps others has no hooks
            patches.add_hook(adapter.basic_optimizer.register_step_pre_hook(lambda *unused: updater.before_own_step()))
    if trains:
        outside_tools = OutsideTools(adapter, window, param_index, patches)
        redirect_zero_grad(adapter.basic_optimizer, _with_sharers(adapter, zero_grad), patches)
        redirect_zero_grad(adapter.module, adapter.zero_grad, patches)
    if settings.sync == "step" and adapter.zero_stage >= 2 and trains:
        held = sum(layout.numel * layout.accum_dtype.itemsize for layout in window.layouts)
        announce(f'"sync": "step" holds whole gradients between updates: {size(held)} more memory on each rank.')
    ranks = adapter.data_parallel_group(), adapter.model_parallel_group()
    checkpoints = Checkpoints(stage.masters, *ranks, settings.call_timeout)
    parts = (adapter, settings, stage, comm, window, param_index, direct, accumulation, recorder, updater, grads)
    return Training(*parts, changes, join, outside_tools, fetcher, checkpoints, receivers)


def _with_sharers(adapter: EngineAdapter, zero_grad: Callable[[bool], None]) -> Callable[[bool], None]:
    """Extends `zero_grad` to the other engines that the optimizer serves."""

    def for_all(set_to_none: bool) -> None:
        zero_grad(set_to_none)
        for other in adapter.optimizer_sharers():
            other.zero_grad(set_to_none)

    return for_all
