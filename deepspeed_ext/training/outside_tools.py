"""Other optimizers, which take gradients from `.grad`, where the engine may not have left them."""

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..comm.agreement import agree_on_call
from ..errors import UnsupportedError
from ..gradients.param_index import ParamIndex
from ..gradients.phase import Phase
from ..gradients.window import Contents, Window
from ..patching import Patches
from ..zero3.params import has_partition
from .adapter import EngineAdapter


class OutsideTools:
    """Owns the optimizers that have been found right."""

    def __init__(self, adapter: EngineAdapter, window: Window, param_index: ParamIndex, patches: Patches) -> None:
        self._adapter, self._window, self._param_index = adapter, window, param_index
        self._trusted: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        this = weakref.ref(self)  # the hook belongs to the whole process

        def before_step(optimizer: torch.optim.Optimizer, *unused: Any) -> None:
            if not torch.compiler.is_compiling() and (tools := this()) is not None:
                tools.check_optimizer(optimizer)

        patches.add_hook(register_optimizer_step_pre_hook(before_step))

    def check_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer in self._trusted or not self._window.phases.owns_grad() or not self._adapter.is_alive():
            return
        for engine in [self._adapter, *self._adapter.others()]:
            if optimizer is engine.basic_optimizer or (engine.window and Phase.UPDATING in engine.window.phases):
                return
        held = {id(param) for group in optimizer.param_groups for param in group["params"]}
        params = {name: p for name, p in self._param_index.params.items() if id(p) in held and p.requires_grad}
        if params and (problem := self._problem(params)):
            raise UnsupportedError(
                f"An optimizer that the engine does not own holds {next(iter(params))}, {problem}. Give that layer a "
                "parameter group in the engine's optimizer, or an engine of its own."
            )
        self._trusted.add(optimizer)

    def _problem(self, params: dict[str, torch.Tensor]) -> str:
        window, adapter = self._window, self._adapter
        grads = [param.grad for param in params.values() if param.grad is not None]
        if not window.is_open and not adapter.updates():
            return ""
        if any(map(has_partition, params.values())):
            return "which ZeRO-3 has partitioned"
        if not grads:
            return "whose gradient the engine has taken out of .grad"
        if not window.is_open and all(id(param) in window.layout_of for param in params.values()):
            return ""  # the program has gone on without the engine
        if window.storage.loss_scale() != 1:
            return "whose gradient still has the engine's loss scale"
        if not adapter.zero_stage and window.contents is Contents.REDUCED:
            return ""
        own = [float(torch.linalg.vector_norm(grad.to_dense(), dtype=torch.float64)) for grad in grads]
        _, norms = agree_on_call(
            window.comm.rank_sync, window.comm.call_timeout, "a second optimizer's step", lambda: (None, "", repr(own))
        )
        return "whose gradient has not been reduced over the ranks" if len(set(norms)) > 1 else ""
