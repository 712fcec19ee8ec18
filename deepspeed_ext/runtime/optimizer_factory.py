"""Builds an optimizer from a callable under `zero.Init`, where every parameter says that its shape is `(0,)`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch


def build(make: Callable[[Any], Any], model: Any, wants_whole: Callable[[Any], bool], parameters: Any) -> Any:
    """One for the flat layout is built as DeepSpeed builds it, so that its groups stay as they have always been."""
    partitioned = [param for param in model.parameters() if param.shape != getattr(param, "ds_shape", param.shape)]
    if not partitioned:
        return make(parameters)
    first = None
    with contextlib.suppress(Exception):  # as torch's Muon raises for a vector
        first = make(_copied(parameters))
    if first is not None and all(group["params"] for group in first.param_groups) and not wants_whole(first):
        return first
    with _showing_true_shapes(partitioned):
        second = make(_copied(parameters))
    # Always the latest, because the callable may have kept it, or made a scheduler for it.
    return second if first is None or wants_whole(second) else make(parameters)


def _copied(parameters: Any) -> Any:
    """A constructor writes its defaults into the groups that it is given."""
    if not isinstance(parameters, list):
        return parameters
    for group in (item for item in parameters if isinstance(item, dict) and isinstance(item["params"], Iterator)):
        group["params"] = list(group["params"])
    return [dict(item) if isinstance(item, dict) else item for item in parameters]


@contextlib.contextmanager
def _showing_true_shapes(params: list[Any]) -> Iterator[None]:
    """With no memory. The values are NaN, which shows if a constructor has kept them."""
    partitioned = [param.data for param in params]
    for param in params:
        param.data = param.new_full((), torch.nan if param.is_floating_point() else 0).expand(param.ds_shape)
    try:
        yield
    finally:
        for param, data in zip(params, partitioned, strict=True):
            param.data = data
