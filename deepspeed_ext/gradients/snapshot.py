"""Puts back what a forward pass changes, apart from gradients."""

import contextlib
import random
from collections.abc import Iterator

import numpy
import torch

from .._torch import buffer_table


@contextlib.contextmanager
def preserved(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Random generators, train or eval mode, and buffers."""
    modules = list(model.modules())
    modes = [module.training for module in modules]
    tables = [dict(buffer_table(module)) for module in modules]  # a forward pass may replace a buffer, too
    buffers = [(buffer, buffer.data, buffer.detach().clone()) for buffer in model.buffers()]
    # Plain attributes may say what a buffer holds, as the cached length of a rotary embedding does.
    labels = [_plain_attributes(module) if buffer_table(module) else {} for module in modules]
    python_state, numpy_state = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(python_state)
        numpy.random.set_state(numpy_state)
        for module, mode, table, attributes in zip(modules, modes, tables, labels, strict=True):
            vars(module).update(attributes, training=mode)
            buffer_table(module).update(table)
        for buffer, data, values in buffers:
            # By way of `.data`, so that a training graph which has saved the buffer still accepts it.
            is_expanded = data.layout == torch.strided and 0 in data.stride()
            buffer.data = data if is_expanded else data.copy_(values)


def _plain_attributes(module: torch.nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if isinstance(value, int | float | torch.Tensor | None)}
