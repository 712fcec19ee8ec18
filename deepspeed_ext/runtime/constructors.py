"""What the constructors of modules compute under `zero.Init` is what they compute in one process."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from deepspeed.runtime.zero import partition_parameters
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._torch import tree_leaves, tree_map_only

_FACTORIES = frozenset("tensor empty zeros ones full arange eye randn".split())  # whose dtype DeepSpeed overrides
_CASTS = frozenset("float double half bfloat16 type".split())


class LateRounding(TorchFunctionMode):
    """Gives new tensors `dtype` only once the constructor is done with them.

    DeepSpeed rounds each at once, so a table of `torch.arange(0.0, 2048).sin()` would be made of rounded positions.
    This mode follows which tensors would have `dtype` there, so that they end up with it here too, and no others do.
    """

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype, self._pending, self._factories = dtype, WeakIdKeyDictionary(), _FACTORIES

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        wrap = partition_parameters.zero_wrapper_for_fp_tensor_constructor
        if wrap(torch.arange, self._dtype, target_device=None)(0.0).dtype != self._dtype:
            self._factories = _FACTORIES - {"arange"}  # which transformers exempts
        with self, torch.nn.modules.module.register_module_parameter_registration_hook(self._round_parameter):
            yield
        self.round(list(self._pending))

    def round(self, tensors: Collection[torch.Tensor]) -> None:
        for tensor in tensors:
            if self._pending.pop(tensor, False):
                tensor.data = tensor.data.to(self._dtype)

    def _round_parameter(self, module: torch.nn.Module, name: str, param: torch.Tensor) -> None:
        if param.is_floating_point() and not hasattr(param, "ds_id"):
            self._pending[param] = True
            self.round([param])

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        name, leaves = getattr(func, "__name__", ""), tree_leaves((args, kwargs := kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if not any(tensor in self._pending for tensor in tensors) and name not in self._factories:
            return func(*args, **kwargs)
        others = {t.dtype for t in tensors if t not in self._pending and t.is_floating_point() and t.dim()}
        if self._dtype in others:  # such as a weight: many operators take only one dtype
            target = tensors[0] if re.fullmatch(r"__set(item)?__|\w*[^_]_", name) else kwargs.get("out")
            args, kwargs = tree_map_only(
                torch.Tensor,
                lambda t: t.to(self._dtype) if t in self._pending and t is not target else t,
                (args, kwargs),
            )
        result = func(*args, **kwargs)
        if name in _CASTS or any(isinstance(leaf, torch.dtype) for leaf in leaves):
            return result.clone() if isinstance(result, torch.Tensor) and result in self._pending else result
        for new in tree_leaves(result) if not others else ():
            is_new = isinstance(new, torch.Tensor) and not any(new is tensor for tensor in tensors)
            if is_new and new.is_floating_point() and new.dtype != self._dtype:
                self._pending[new] = True
        return result


def also_from_data(new: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """DeepSpeed's `torch.Tensor(...)` takes every argument for a size, also a list of values."""

    def new_tensor(cls: type, *args: Any, **kwargs: Any) -> torch.Tensor:
        is_data = len(args) == 1 and hasattr(args[0], "__len__") and not isinstance(args[0], torch.Size)
        return new(cls, **kwargs).new_tensor(args[0]) if is_data else new(cls, *args, **kwargs)

    return new_tensor
