"""DeepSpeed's manager of ZeRO-3 parameters, with our fetcher behind it."""

import weakref
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from ...reduction.reducer import Wiring
from . import module_hooks
from .fetcher import Fetcher, Limits
from .linear import spare_residents
from .pool import Pool

_managers: "weakref.WeakKeyDictionary[ParameterOffload, None]" = weakref.WeakKeyDictionary()  # oldest first


class ParameterOffload(DeepSpeedZeRoOffload):
    fetcher: Fetcher

    @classmethod
    def adopt(cls, stock: Any, wiring: Wiring) -> "ParameterOffload":
        stock.__class__ = cls
        for manager in [stock, *_managers]:  # an earlier engine may have wrapped the same model
            if manager.module is stock.module:
                manager._remove_module_hooks()
        _managers[stock] = None
        pool = Pool([param for param in stock.module.parameters() if hasattr(param, "ds_id")], wiring)
        limits = Limits(
            stock._prefetch_bucket_sz, stock._max_reuse_distance_in_numel, stock._max_available_parameters_in_numel
        )
        stock.fetcher = Fetcher(pool, wiring.agreement, limits)
        stock.forward_hooks, stock.backward_hooks = [], []
        stock._register_deepspeed_module(stock.module)
        for param in pool.params:
            param.ds_call_timeout = wiring.call_timeout
        spare_residents(pool.residents)
        pool.request([param for param in pool.missing_residents() if param.ds_numel == 0])
        return stock

    def destroy(self) -> None:
        super().destroy()
        peers = [manager for manager in _managers if manager.module is self.module]
        _managers.pop(self, None)
        if len(peers) > 1 and peers[-1] is self:  # the engine that this one took the model from gets it back
            self.fetcher.release_all()
            peers[-2].fetcher.release_all()
            peers[-2]._register_deepspeed_module(self.module)

    def _register_deepspeed_module(self, module: torch.nn.Module, count: Any = None) -> None:
        """Generation helpers take the hooks off, and call this to get them back."""
        for handle in self.forward_hooks:
            handle.remove()
        self.forward_hooks: list[Any] = module_hooks.attach(module, self.fetcher)

    def partition_all_parameters(self) -> None:
        self.fetcher.release_all()
        for param in self.fetcher.pool.residents:
            if param.ds_numel:
                param.partition()

    def release_backward_leftovers(self) -> None:
        """The fetcher has released what it can."""
