"""Connects a model's modules to the fetcher.

Every module has hooks, because the program may call any of them. While a block runs, those of the modules inside it
are taken off: a module without hooks is called faster, and `torch.compile` then sees the block as one graph.

The hooks are closures, because `copy.deepcopy` of a module would copy whatever a bound method belongs to. The copy
shares them, so they do nothing for any module but their own.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from torch import nn

from .._torch import forward_hook_tables, inside_autograd, inside_func_transform, next_node_number, node_number
from ..gradients.outputs import leaves_of
from ..lazy import threads
from .blocks import Block, find_blocks
from .fetcher import Fetcher
from .units import Call, Unit
from .weight import WHOLE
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


class _Hooks(NamedTuple):
    """One module's pair, and the tables that it lies in."""

    attributes: dict[str, Any]
    before_table: Any
    before_key: int
    before: Callable[..., Any]
    after_table: Any
    after_key: int
    after: Callable[..., Any]


def _take_off(inner: list[_Hooks]) -> list[_Hooks]:
    """Not where the program has hooks too, which may hand it an output to start backward from."""
    taken = []
    for hooks in inner:
        attributes, before_table, before_key, _, after_table, after_key, _ = hooks
        is_only_ours = len(after_table) == 1 and after_key in after_table and before_key in before_table
        if is_only_ours and not attributes.get("_external_params"):
            del before_table[before_key], after_table[after_key]
            taken.append(hooks)
    return taken


def _put_back(taken: list[_Hooks]) -> None:
    for _, before_table, before_key, before, after_table, after_key, after in taken:
        before_table[before_key], after_table[after_key] = before, after
        before_table.move_to_end(before_key, last=False)


class ModuleHooks:
    """Owns the hooks. It stands in DeepSpeed's list of handles, so it has their `remove`."""

    def __init__(self, model: nn.Module, fetcher: Fetcher) -> None:
        self._model, self._fetcher = model, fetcher
        self._handles: list[Any] = []
        self._taken_off: list[list[_Hooks]] = []  # by each call under way
        blocks = find_blocks(model, fetcher.limits.live)
        outer = {block.module for block in blocks}
        inner = dict.fromkeys(module for block in blocks for module in block.inner if module not in outer)
        removable = {module: hooks for module in inner if (hooks := self._attach(Block(module, []), []))}
        for block in reversed(blocks):  # so that a tied weight counts with its first block
            self._attach(block, [removable[m] for m in block.inner if m in removable and self._needs_no_hooks(m)])
            mask = mask_of(params := self._ours(block.parameters()))
            for each in params:
                each.block = mask

    def remove(self) -> None:
        self.put_all_back()
        while self._handles:
            self._handles.pop().remove()

    def put_all_back(self) -> None:
        """A `KeyboardInterrupt` skips the hooks that would."""
        while self._taken_off:
            _put_back(self._taken_off.pop())

    def _needs_no_hooks(self, module: nn.Module) -> bool:
        """Our `F.linear` sees to it that a linear layer's weight is whole in backward, however that gets there."""
        return type(module) is nn.Linear or not self._fetched(Block(module, []).parameters())

    def _ours(self, params: Iterable[torch.Tensor]) -> list[ZeroParam]:
        return [each for param in params if (each := self._fetcher.gatherer.of.get(param))]

    def _fetched(self, params: Iterable[torch.Tensor]) -> list[ZeroParam]:
        return [each for each in self._ours(params) if not each.is_persistent]

    def _externals(self, module: nn.Module) -> list[ZeroParam]:
        externals = vars(module).get("_external_params")
        return self._fetched(externals.values()) if externals else []

    def _attach(self, block: Block, inner: list[_Hooks]) -> _Hooks | None:
        module, fetcher, own = block.module, self._fetcher, self._ours(block.parameters())
        if module is not self._model and not self._ours(module.parameters()) and not self._externals(module):
            return None
        persistent = [each for each in own if each.is_persistent]
        unit = Unit(module, [each for each in own if not each.is_persistent], persistent, module is self._model)
        first_nodes: list[int] = []  # autograd's count at the start of each call under way

        @torch.compiler.disable
        def before_forward(called: nn.Module, args: Any) -> None:
            if called is not module:
                return
            threads.claim()
            if not fetcher.calls:
                self.put_all_back()
            if any(each.weight.state is not WHOLE for each in persistent):
                fetcher.persistent.restore()
            first_nodes.append(next_node_number())
            self._taken_off.append(_take_off(inner))
            fetcher.begin_forward(unit, unit.params + self._externals(module))

        @torch.compiler.disable
        def after_forward(called: nn.Module, args: Any, output: Any) -> Any:
            if (
                called is not module
                or not fetcher.calls
                or fetcher.calls[-1].unit is not unit
                or not threads.has_claim()
            ):
                return None  # an earlier hook raised, so `before_forward` never ran
            call, first_node = fetcher.calls[-1], first_nodes.pop()
            _put_back(self._taken_off.pop() if self._taken_off else [])
            try:
                if externals := self._externals(module):  # forward may have registered more
                    fetcher.keep_for(call, externals)
                return _watch_output(output, call, first_node, fetcher) if call.params or unit.is_root else None
            finally:
                fetcher.end_forward()

        before = module.register_forward_pre_hook(before_forward, prepend=True)  # other hooks may use the weights
        after = module.register_forward_hook(after_forward, always_call=True)
        self._handles += [before, after]
        before_table, after_table = forward_hook_tables(module)
        return _Hooks(vars(module), before_table, before.id, before_forward, after_table, after.id, after_forward)


def _watch_output(output: Any, call: Call, first_node: int, fetcher: Fetcher) -> Any:
    """Sees to it that the fetcher hears of the call's backward in time."""
    if inside_func_transform():
        return fetcher.pin(call.params) if torch.is_grad_enabled() else None
    announce = functools.partial(fetcher.begin_backward, call)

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
                leaf.register_hook(lambda grad: announce())
        if _may_hide_backward(leaves, call.params):
            fetcher.pin(call.params)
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
        return fetcher.pin([each])
    if not any(id(param) in vars(call.unit.module).get("_external_params", ()) for call in callers):
        register_external_parameter(callers[-1].unit.module, param)
        vars(returning.unit.module).get("_external_params", {}).pop(id(param), None)
    fetcher.keep_for(callers[-1], [each])
