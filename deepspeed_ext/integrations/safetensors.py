"""Lets safetensors' `save_model` and `load_model` take weights that lie in a flat buffer, as on stages 1 and 2.

They look for tied weights by storage, and refuse any tensor that is only a part of its own.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch

from ..patching import Patches

_models: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()  # whose weights stay flat after `destroy()` too


def accept_flat_weights(model: torch.nn.Module) -> None:
    _models.add(model)
    with contextlib.suppress(ImportError, AttributeError):  # training does not depend on it
        _patch()


@functools.cache
def _patch() -> None:
    import safetensors.torch

    find_ties = safetensors.torch._remove_duplicate_names

    def find_ties_among_weights(state_dict: dict[str, Any], **options: Any) -> Any:
        """It only returns names, so each weight's place can go to a small tensor with a storage of its own."""
        weights = {_place(param) for model in _models for param in model.parameters()} - {None}
        proxies = {place: torch.empty(1, device="cpu") for place in weights}
        return find_ties({name: proxies.get(_place(value), value) for name, value in state_dict.items()}, **options)

    Patches().set(safetensors.torch, "_remove_duplicate_names", find_ties_among_weights)


def _place(tensor: Any) -> tuple[Any, ...] | None:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return (tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride()) if is_plain else None
