"""Connects a model's modules to the fetcher.

The hooks are closures, because `copy.deepcopy` of a module would copy whatever a bound method belongs to. The copy
shares them, so they do nothing for any module but their own.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from deepspeed.runtime.zero.parameter_offload import ZeROOrderedDict
from deepspeed.runtime.zero.partition_parameters import register_external_parameter
from deepspeed.runtime.zero.utils import apply_to_tensors_only
from deepspeed.utils import z3_leaf_module
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import PARAMETER_TABLE, inside_autograd, inside_func_transform, next_node_number, node_number, version_of
from ..gradients.outputs import leaves_of
from ..patching import Patches
from .fetcher import Fetcher
from .gatherer import is_persistent
from .params import NOT_AVAILABLE
from .units import Call, Unit

_version_when_taken_out = WeakIdKeyDictionary()
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_USE_THEIR_INPUT_ONCE = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Conv1d, nn.Conv2d, nn.GELU, nn.ReLU, nn.SiLU)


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


class _WatchedParameters(ZeROOrderedDict):
    """A module's `_parameters`, which notices when another module's forward reads one."""

    on_read: Callable[[str, Any], None]

    def __getitem__(self, key: str) -> Any:
        param: Any = dict.__getitem__(self, key)
        if not torch.compiler.is_compiling():
            self.on_read(key, param)
        return param

    def __delitem__(self, key: str) -> None:
        if (param := dict.get(self, key)) is not None:
            _version_when_taken_out[param] = version_of(param)
        super().__delitem__(key)


def was_only_parametrized(param: torch.Tensor, since: int) -> bool:
    """torch sets such a weight to itself, which counts as one write, and then takes it out of its module."""
    return _version_when_taken_out.get(param) == version_of(param) == since + 1


def _is_fetched(param: Any) -> bool:
    return hasattr(param, "ds_id") and not is_persistent(param)


def attach(model: nn.Module, fetcher: Fetcher) -> list[Any]:
    """Returns the hooks' handles."""
    handles = []
    for name, module, caller in _hooked_modules("", model, "", set()):
        own = list(module.parameters(recurse=z3_leaf_module(module)))
        externals = getattr(module, "_external_params", {})
        if module is model or any(map(_is_fetched, [*module.parameters(), *externals.values()])):
            label = f"module {name!r} (inside {caller})" if name else "the model"
            handles += _attach_unit(Unit.of(module, label, list(filter(_is_fetched, own)), module is model), fetcher)
        if persistent := [param for param in own if hasattr(param, "ds_id") and is_persistent(param)]:
            handles.append(_attach_persistence_check(module, persistent, fetcher))
        if type(module) not in _USE_THEIR_INPUT_ONCE:
            handles.append(module.register_forward_pre_hook(_separate_inputs))
    return handles


def _separate_inputs(module: nn.Module, args: tuple[Any, ...]) -> Any:
    """DeepSpeed puts a node on each input, so a module's gradients for it are summed before any others are added.

    Floating-point sums depend on that grouping. A view gives the same, and so the same bits, for far less.
    """
    if len(args) == 1 and type(args[0]) is torch.Tensor:
        return _alias(args[0]) if args[0].requires_grad else None
    return apply_to_tensors_only(_alias, args)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[...] if tensor.layout == torch.strided and not tensor.is_nested else tensor


def _hooked_modules(name: str, module: nn.Module, caller: str, seen: set[int]) -> Iterator[tuple[str, nn.Module, str]]:
    """All but those inside leaves, each with a description of the module that would be its leaf."""
    if id(module) in seen:
        return
    seen.add(id(module))
    yield name, module, caller
    if not isinstance(module, _CONTAINERS):
        caller = f"{type(module).__name__} {name!r}" if name else f"the model, a {type(module).__name__}"
    if not z3_leaf_module(module):
        for key, child in module.named_children():
            yield from _hooked_modules(f"{name}.{key}" if name else key, child, caller, seen)


def watch_parameters(model: nn.Module, fetcher: Fetcher, patches: Patches) -> None:
    for name, module in model.named_modules():
        stock = getattr(module, PARAMETER_TABLE)
        patches.set(module, PARAMETER_TABLE, table := _watched_table(name, module, dict(stock.items()), fetcher))
        patches.on_undo(functools.partial(_copy_table, table, stock))


def _copy_table(source: dict[str, Any], target: dict[str, Any]) -> None:
    """The program may have added or replaced parameters since."""
    target.clear()
    target.update(source.items())


def _watched_table(name: str, module: nn.Module, params: dict[str, Any], fetcher: Fetcher) -> dict[str, Any]:
    fetched = {id(param) for param in params.values() if _is_fetched(param)}
    if not fetched:
        return params

    def on_read(key: str, param: Any) -> None:
        if fetcher.calls and id(param) in fetched:
            fetcher.reach_for(param, f"{name}.{key}" if name else key)

    watched = _WatchedParameters(module, params)
    watched.on_read = on_read
    return watched


def _attach_persistence_check(module: nn.Module, persistent: list[Any], fetcher: Fetcher) -> Any:
    """For when the program calls a submodule directly, after something has partitioned the persistent parameters."""

    def check(called: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or called is not module:
            return
        for param in persistent:
            if param.ds_status is NOT_AVAILABLE:
                fetcher.restore_persistent()

    return module.register_forward_pre_hook(check, prepend=True)


def _attach_unit(unit: Unit, fetcher: Fetcher) -> list[Any]:
    first_nodes: list[int] = []  # autograd's count at the start of each call under way

    @torch.compiler.disable
    def before_forward(module: nn.Module, args: Any) -> None:
        if module is unit.module:
            first_nodes.append(next_node_number())
            fetcher.begin_forward(unit, unit.params + _externals(module))

    @torch.compiler.disable
    def after_forward(module: nn.Module, args: Any, output: Any) -> Any:
        if module is not unit.module or not fetcher.calls or fetcher.calls[-1].unit is not unit:
            return None  # an earlier hook raised, so `before_forward` never ran
        call, first_node = fetcher.calls[-1], first_nodes.pop()
        try:
            if externals := _externals(module):  # forward may have registered more
                fetcher.keep_for(call, externals)
            return _watch_output(output, call, first_node, fetcher) if call.params or unit.is_root else None
        finally:
            fetcher.end_forward()

    return [
        unit.module.register_forward_pre_hook(before_forward, prepend=True),  # other hooks may use the weights
        unit.module.register_forward_hook(after_forward, always_call=True),
    ]


def _externals(module: nn.Module) -> list[Any]:
    externals = vars(module).get("_external_params")
    return list(filter(_is_fetched, externals.values())) if externals else []


def _watch_output(output: Any, call: Call, first_node: int, fetcher: Fetcher) -> Any:
    """Sees to it that the fetcher hears of the call's backward in time."""
    if inside_func_transform():
        return fetcher.pin(call.params) if torch.is_grad_enabled() else None

    def announce(*unused: Any) -> None:
        fetcher.begin_backward(call)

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
        if _may_hide_backward(leaves, call.params):
            fetcher.pin(call.params)
    elif type(output) is torch.Tensor:
        return watch(output)
    return apply_to_tensors_only(watch, output)


def _may_hide_backward(leaves: list[Any], params: list[Any]) -> bool:
    """Whether backward may come without warning: through a closure, or a result that the module has put elsewhere."""
    others = [leaf for leaf in leaves if not isinstance(leaf, torch.Tensor | nn.Module) and not inspect.isclass(leaf)]
    if any(callable(leaf) or getattr(leaf, "__dict__", None) for leaf in others):
        return True
    return not any(getattr(leaf, "requires_grad", False) for leaf in leaves) and any(p.requires_grad for p in params)


def _hand_to_caller(param: Any, fetcher: Fetcher) -> None:
    """A module returns a parameter, as Megatron's layers do their bias. As in DeepSpeed, the caller gets it too."""
    *callers, returning = fetcher.calls
    if not _is_fetched(param):
        return
    if not callers:
        return fetcher.pin([param])
    if not any(id(param) in vars(call.unit.module).get("_external_params", ()) for call in callers):
        register_external_parameter(callers[-1].unit.module, param)
        vars(returning.unit.module).get("_external_params", {}).pop(id(param), None)
    fetcher.keep_for(callers[-1], [param])
