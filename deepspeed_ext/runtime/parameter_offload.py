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
from ..training.adapter import live_engines
from ..training.renorm import renormalizing
from ..zero3 import disk, gathered_parameters
from ..zero3.fetcher import Fetcher
from ..zero3.gatherer import ParamGatherer
from ..zero3.linear import use_torchs_own
from ..zero3.module_hooks import ModuleHooks
from ..zero3.persistent import PersistentWeights
from ..zero3.trace import Limits
from ..zero3.watched_parameters import watch_parameters
from .communication import merged_size

# Several engines may wrap one model. This is the fetcher that its hooks lead to.
_in_charge: "weakref.WeakKeyDictionary[torch.nn.Module, weakref.ref[Fetcher]]" = weakref.WeakKeyDictionary()


class ParameterOffload(DeepSpeedZeRoOffload):
    fetcher: Fetcher
    take_charge: Callable[[], None]

    def _register_deepspeed_module(self, module: torch.nn.Module, count: Any = None) -> None:
        """Generation helpers take the hooks off, and call this to get them back."""
        for handle in self.forward_hooks:
            handle.remove()
        self.forward_hooks: list[Any] = [ModuleHooks(module, self.fetcher)]

    def partition_all_parameters(self) -> None:
        """Outside its checkpoints, the persistent ones stay whole."""
        self.fetcher.release_all()
        self.fetcher.keep_writes()
        for each in self.fetcher.gatherer.persistent:
            if each.numel and not each.weight.is_lazy:
                each.param.partition()

    def release_backward_leftovers(self) -> None:
        """The fetcher has released what it can."""


def take_over_parameters(
    offload: Any, comm: CommContext, window: Callable[[], Window], is_lazy: bool, patches: Patches
) -> Fetcher:
    check_instance(offload)
    model, limits = offload.module, _limits_of(offload, comm)
    for embedding in renormalizing(model):  # a shard may end in the middle of a row
        embedding.weight.ds_persist = True
    gatherer = ParamGatherer([param for param in model.parameters() if hasattr(param, "ds_id")], comm, limits.batch)
    fetcher = Fetcher(gatherer, PersistentWeights(gatherer, patches), comm, limits, window)
    _in_charge[model] = weakref.ref(fetcher)
    for manager in [offload, *_managers_of(model)]:  # an earlier engine may have wrapped the same model
        manager._remove_module_hooks()
    fetcher.release_all()  # what that one has left whole
    for param in filter(disk.is_on_disk, gatherer.of):
        disk.release(param)
    names = {param: name for name, param in model.named_parameters()}

    def take_charge() -> None:
        fetcher.take_charge(names, is_lazy)
        offload._register_deepspeed_module(model)
        watch_parameters(model, fetcher, patches)

    patches.set(offload, "__class__", ParameterOffload)
    patches.set(offload, "fetcher", fetcher)
    patches.set(offload, "take_charge", take_charge)
    offload.forward_hooks, offload.backward_hooks = [], []
    patches.on_undo(fetcher.give_up)
    patches.on_undo(lambda: _hand_back(model, fetcher))  # once the parameters have the earlier engine's methods again
    gathered_parameters.redirect(fetcher, comm.rank_sync, patches)
    use_torchs_own(patches)
    take_charge()
    return fetcher


def _limits_of(offload: Any, comm: CommContext) -> Limits:
    prefetch, live = offload._prefetch_bucket_sz, offload._max_available_parameters_in_numel
    if not comm.streams.exist:  # a CPU gains nothing from a deep look-ahead, since it does the gathering itself
        batch = merged_size(comm.bucket_size, offload.module, comm.group, comm.device, with_frozen=True)
        return Limits(prefetch, offload._max_reuse_distance_in_numel, live, prefetch, batch)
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
        manager.take_charge()
        _in_charge[model] = weakref.ref(manager.fetcher)
