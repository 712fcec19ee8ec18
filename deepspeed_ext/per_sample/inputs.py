"""Which of a model's inputs hold the samples."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch


def row_inputs(model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The main input, and those that are as long. One that is left out counts as shared, which is slower but right."""
    names = [getattr(model, "main_input_name", None), "input_ids", "inputs_embeds"]
    tensors = list(_tensors([[kwargs[name] for name in names if name in kwargs], args, kwargs], depth=5))
    main = next((tensor for tensor in tensors if tensor.shape[0] != 1), tensors[0] if tensors else None)
    if tensors and (args or any(kwargs.get(name) is not None for name in names if name)):
        main = tensors[0]
    if main is None:
        return []
    return list({id(tensor): tensor for tensor in [main, *tensors] if _has_rows_of(tensor, main)}.values())


def _has_rows_of(tensor: torch.Tensor, main: torch.Tensor) -> bool:
    if tensor.shape[0] != main.shape[0]:
        return False
    if main.shape[0] not in main.shape[1:] or tensor.ndim > 2:
        return True
    # With as many tokens as samples, this may be positions or a causal mask.
    return (tensor.shape, tensor.dtype) == (main.shape, main.dtype)


def _tensors(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested and value.ndim and value.shape[0] and not isinstance(value, torch.nn.Parameter):
            yield value
    elif depth and not callable(value):
        if not isinstance(value, Mapping | list | tuple):
            value = getattr(value, "__dict__", ())
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item, depth - 1)
