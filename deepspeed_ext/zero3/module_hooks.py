"""Connects a model's modules to the fetcher.

Most modules inside a block get no hooks: they are called faster, and `torch.compile` sees the block as one graph. If
the program calls one by itself, its weights are lazy.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import nn

from .._torch import base_of, inside_autograd, inside_func_transform, next_node_number, node_number
from ..gradients.outputs import leaves_of
from ..lazy import threads
from .blocks import Block, find_blocks
from .fetcher import Fetcher
from .units import Call, Unit
from .zero_param import ZeroParam, mask_of


class _BeforeBackward(torch.autograd.Function):
    """A tensor hook would be lost if the output is a view that is then changed in place."""

    @staticmethod
    def forward(ctx: Any, output: torch.Tensor, callback: Callable[[], None]) -> torch.Tensor:
        ctx.callback = callback
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        ctx.callback()
        return grad, None


class ModuleHooks:
    """Owns the hooks. It stands in DeepSpeed's list of handles, so it has their `remove`."""

    def __init__(self, model: nn.Module, fetcher: Fetcher) -> None:
        self._model, self._fetcher = model, fetcher
        self._handles: list[Any] = []
        blocks = find_blocks(model, fetcher.limits.live)
        outer = {block.module for block in blocks}
        inner = dict.fromkeys(module for block in blocks for module in block.inner if module not in outer)
        for module in filter(self._needs_hooks, inner):
            self._attach(Block(module, []))
        for block in reversed(blocks):  # so that a tied weight counts with its first block
            self._attach(block)
            mask = mask_of(params := self._ours(block.parameters()))
            for each in params:
                each.block = mask

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _needs_hooks(self, module: nn.Module) -> bool:
        """Our `F.linear` sees to it that a linear layer's weight is whole in backward, however that gets there."""
        own = self._ours(Block(module, []).parameters())
        if self._externals(module) or not all(each.weight.is_lazy or not each.numel for each in own):
            return True
        return type(module) is not nn.Linear and not all(each.is_persistent for each in own)

    def _ours(self, params: Iterable[torch.Tensor]) -> list[ZeroParam]:
        return [each for param in params if (each := self._fetcher.gatherer.of.get(param))]

    def _externals(self, module: nn.Module) -> int:
        externals = vars(module).get("_external_params")
        return mask_of(self._ours(externals.values())) & self._fetcher.gatherer.fetched if externals else 0

    def _attach(self, block: Block) -> None:
        module, fetcher, own = block.module, self._fetcher, self._ours(block.parameters())
        if module is not self._model and not self._ours(module.parameters()) and not self._externals(module):
            return
        persistent, calls = [each for each in own if each.is_persistent], fetcher.calls
        unit = Unit(module, mask_of(own) & fetcher.gatherer.fetched, mask_of(persistent), module is self._model)
        emptied = [each for each in persistent if not each.weight.is_lazy]  # by the end of a `GatheredParameters` block

        @torch.compiler.disable
        def before_forward(called: nn.Module, args: Any) -> None:
            if called is not module:
                return
            threads.claim()
            if emptied and not all(each.is_whole for each in emptied):
                fetcher.persistent.restore()
            fetcher.begin_forward(unit, unit.mask | self._externals(module))

        @torch.compiler.disable
        def after_forward(called: nn.Module, args: Any, output: Any) -> Any:
            if called is not module or not calls or (call := calls[-1]).unit is not unit or not threads.has_claim():
                return None  # an earlier hook raised, so `before_forward` never ran
            try:
                if externals := self._externals(module):  # forward may have registered more
                    fetcher.keep_for(call, externals)
                return _watch_output(output, call, fetcher) if call.mask or unit.is_root else None
            finally:
                fetcher.end_forward()

        before = module.register_forward_pre_hook(before_forward, prepend=True)  # other hooks may use the weights
        after = module.register_forward_hook(after_forward, always_call=True)
        self._handles += [before, after]


def _watch_output(output: Any, call: Call, fetcher: Fetcher) -> Any:
    """Sees to it that the fetcher hears of the call's backward in time."""
    if inside_func_transform():
        return fetcher.pin(call.mask) if torch.is_grad_enabled() else None
    if type(output) is torch.Tensor and _is_last_result(output, call):
        output.grad_fn.register_prehook(call.announce)  # type: ignore[union-attr]
        return None
    return _watch_all(output, call, fetcher)


def _is_last_result(tensor: torch.Tensor, call: Call) -> bool:
    """Backward then comes to its node before any other of the call's, whatever is done to the tensor in place."""
    if (node := tensor.grad_fn) is None or base_of(tensor) is not None or tensor.__dict__:
        return False
    return call.first_node <= node_number(node) == next_node_number() - 1


def _watch_all(output: Any, call: Call, fetcher: Fetcher) -> Any:
    announce, first_node = call.announce, call.first_node

    def watch(tensor: torch.Tensor) -> torch.Tensor:
        param = tensor if hasattr(tensor, "ds_id") else getattr(tensor, "ds_param_alias", None)
        if tensor.requires_grad and torch.is_grad_enabled():
            tensor = _BeforeBackward.apply(tensor, announce)
        elif param is not None:
            tensor = tensor.detach()  # a returned weight must outlive its release
        if param is not None:
            tensor.ds_param_alias = param  # type: ignore[attr-defined]
            _hand_to_caller(param, fetcher)
        return tensor

    is_plain = type(output) is torch.Tensor and output.requires_grad
    if not is_plain and torch.is_grad_enabled() and (output is not None or not inside_autograd()):
        visible, leaves = {id(leaf) for leaf in leaves_of(output)}, list(leaves_of(output, objects_deep=3))
        for leaf in leaves:
            if id(leaf) not in visible and (node := getattr(leaf, "grad_fn", None)) and node_number(node) >= first_node:
                leaf.register_hook(announce)
        if _may_hide_backward(leaves, fetcher.gatherer.sets.of(call.mask).params):
            fetcher.pin(call.mask)
    elif type(output) is torch.Tensor:
        return watch(output)
    return apply_to_tensors_only(watch, output)


def _may_hide_backward(leaves: list[Any], params: list[ZeroParam]) -> bool:
    """Whether backward may come without warning: through a closure, or a result that the module has put elsewhere."""
    others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor | nn.Module) and not inspect.isclass(leaf)]
    if any(callable(leaf) or getattr(leaf, "__dict__", None) for leaf in others):
        return True
    has_no_graph = not any(getattr(leaf, "requires_grad", False) for leaf in leaves)
    return has_no_graph and any(each.param.requires_grad for each in params)


def _hand_to_caller(param: Any, fetcher: Fetcher) -> None:
    """A module returns a parameter, as Megatron's layers do their bias. As in DeepSpeed, the caller gets it too."""
    *callers, returning = fetcher.calls
    if (each := fetcher.gatherer.of.get(param)) is None or each.is_persistent:
        return
    if not callers:
        return fetcher.pin(each.bit)
    if not any(id(param) in vars(call.unit.module).get("_external_params", ()) for call in callers):
        register_external_parameter(callers[-1].unit.module, param)
        vars(returning.unit.module).get("_external_params", {}).pop(id(param), None)
    fetcher.keep_for(callers[-1], each.bit)
