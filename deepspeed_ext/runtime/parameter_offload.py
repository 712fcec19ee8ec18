"""DeepSpeed's manager of ZeRO-3 parameters, with our fetcher behind it."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ..comm.context import CommContext
from ..compat.names import check_instance
from ..gradients.window import Window
from ..patching import Patches
from ..reduction.gather import worth_a_collective
from ..training.adapter import EngineAdapter, live_engines
from ..zero3 import module_hooks
from ..zero3.fetcher import Fetcher
from ..zero3.frozen import FrozenPartitions
from ..zero3.gatherer import ParamGatherer
from ..zero3.linear import spare_persistent
from ..zero3.trace import Limits

# Several engines may wrap one model. This is the fetcher that its hooks lead to.
_in_charge: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Fetcher]]" = weakref.WeakKeyDictionary()


class ParameterOffload(DeepSpeedZeRoOffload):
    fetcher: Fetcher
    patches: Patches

    def _register_deepspeed_module(self, module: torch.nn.Module, count: Any = None) -> None:
        """Generation helpers take the hooks off, and call this to get them back."""
        for handle in self.forward_hooks:
            handle.remove()
        self.forward_hooks: list[Any] = module_hooks.attach(module, self.fetcher)

    def partition_all_parameters(self) -> None:
        self.fetcher.release_all()
        for param in self.fetcher.gatherer.persistent:
            if param.ds_numel:
                param.partition()

    def release_backward_leftovers(self) -> None:
        """The fetcher has released what it can."""


def take_over_parameters(
    adapter: EngineAdapter, comm: CommContext, window: Callable[[], Window], patches: Patches
) -> Fetcher | None:
    if (offload := adapter.parameter_offload) is None:
        return None
    check_instance(offload)
    model = offload.module
    limits = _limits_of(offload, comm)
    gatherer = ParamGatherer([param for param in model.parameters() if hasattr(param, "ds_id")], comm, limits.batch)
    fetcher = Fetcher(gatherer, FrozenPartitions(gatherer.persistent, patches), comm, limits, window)
    _in_charge[model] = weakref.ref(fetcher)
    for manager in [offload, *_managers_of(model)]:  # an earlier engine may have wrapped the same model
        manager._remove_module_hooks()
    fetcher.release_all()  # what that one has left whole
    for param in gatherer.persistent:
        if param.device.type != comm.device.type:  # Lightning moves a model to the CPU after each of its loops
            gatherer.evict(param)
    patches.set(offload, "__class__", ParameterOffload)
    patches.set(offload, "fetcher", fetcher)
    patches.set(offload, "patches", patches)
    offload.forward_hooks, offload.backward_hooks = [], []
    offload._register_deepspeed_module(model)
    module_hooks.watch_parameters(model, fetcher, patches)
    for param in gatherer.params:
        patches.set(param, "zero_call_timeout", comm.call_timeout)
    spare_persistent(gatherer.persistent, patches)
    gatherer.request([param for param in gatherer.missing_persistent() if param.ds_numel == 0])
    patches.on_undo(lambda: _hand_back(model, fetcher))
    return fetcher


def _limits_of(offload: Any, comm: CommContext) -> Limits:
    prefetch, live = offload._prefetch_bucket_sz, offload._max_available_parameters_in_numel
    if not comm.streams.exist:  # a CPU gains nothing from a deep look-ahead, since it does the gathering itself
        return Limits(prefetch, offload._max_reuse_distance_in_numel, live, prefetch, comm.bucket_size)
    batch = max(min(2 * worth_a_collective(comm.group.size, comm.device), live // 4), min(comm.bucket_size, live // 8))
    return Limits(prefetch, offload._max_reuse_distance_in_numel, live, live, max(batch, 1))


def _managers_of(model: torch.nn.Module) -> list[ParameterOffload]:
    managers = (adapter.parameter_offload for adapter in live_engines())
    return [manager for manager in managers if isinstance(manager, ParameterOffload) and manager.module is model]


def _hand_back(model: torch.nn.Module, fetcher: Fetcher) -> None:
    """The latest engine that is left on the model has it now."""
    if model not in _in_charge or _in_charge[model]() is not fetcher:
        return  # the garbage collector ends such an engine at any time, and on each rank at another
    for manager in _managers_of(model)[-1:]:
        fetcher.release_all()
        manager.fetcher.release_all()
        manager._register_deepspeed_module(model)
        module_hooks.watch_parameters(model, manager.fetcher, manager.patches)
        _in_charge[model] = weakref.ref(manager.fetcher)
