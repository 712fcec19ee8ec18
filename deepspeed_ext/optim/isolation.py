"""Keeps the trial of an optimizer from reaching the other ranks."""

from typing import Any

import torch

from .._torch import TorchDispatchMode


class Communicates(BaseException):
    """Passes the handlers that take an exception for a finding."""


class Isolation(TorchDispatchMode):
    """Stops collectives. Makes noise constant, since which parameter gets which draw is no coupling."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operator.namespace:
            raise Communicates
        result = operator(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in operator.tags and isinstance(result, torch.Tensor):
            is_noise = result.is_floating_point() or "randint" in operator.name() or "random" in operator.name()
            return result.fill_(0.5) if is_noise else result
        return result
