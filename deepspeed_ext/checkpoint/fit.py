"""Says how a checkpoint's weights differ from the model's."""

from typing import Any

import torch

from ..errors import ArgumentError
from ..log import listing, printable, warn
from ..zero3.params import full_shape

_MISFIT = "the checkpoint does not fit the model"


def check_shapes(saved: dict[str, torch.Size], params: dict[str, Any], strict: bool) -> None:
    own = {name: full_shape(param) for name, param in params.items()}
    causes = [
        f"{name} has the shape {list(saved[name])} there and {list(shape)} in the model"
        for name, shape in own.items()
        if saved.get(name, shape) != shape
    ]
    if causes:
        raise ArgumentError(f"{_MISFIT}: {listing(causes, 3)}")
    if strict and (missing := [name for name, shape in own.items() if name not in saved and shape.numel()]):
        raise ArgumentError(f"{_MISFIT}: it lacks {listing(missing)}. To load the rest, pass load_module_strict=False")


def check_ties(saved: dict[str, str], model: torch.nn.Module, strict: bool) -> None:
    """Stage 3 saves a tied weight under its first name alone. `saved` gives that for each of its other names."""
    params = dict(model.named_parameters(remove_duplicate=False))
    untied = [
        f"{printable(name)} was tied to {printable(first)}"
        for name, first in saved.items()
        if name in params and first in params and params[name] is not params[first]
    ]
    if not untied:
        return
    message = (
        f"{_MISFIT}: in the model that saved, {listing(untied, 3)}, and here it is a weight of its own. If you did not "
        "tie it, that run had lost the weight and trained a wrong model: from_pretrained() at stage 3 ties weights "
        "that are empty, as they are in DeepSpeed and in deepspeed_ext up to 0.3.0. Train again from the pretrained "
        "model, or tie the weights to go on with that run"
    )
    if strict:
        raise ArgumentError(message)
    warn(f"{message}. It keeps its present value.")
