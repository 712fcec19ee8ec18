"""Optimizer groups with nothing to train: all their parameters are frozen or empty.

DeepSpeed's flat optimizers fail on such a group, while schedulers count on finding it in its place. So it is hidden
for as long as DeepSpeed's code is looking. Checkpoints are then those of an optimizer without it.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from ..compat.releases import is_optimized_parameter

IdleGroups = dict[int, dict[str, Any]]  # by their position


def find_idle_groups(optimizer: Any) -> IdleGroups:
    groups = enumerate(optimizer.param_groups if optimizer is not None else ())
    return {position: group for position, group in groups if not any(map(is_optimized_parameter, group["params"]))}


@contextlib.contextmanager
def hidden(idle: IdleGroups, optimizer: Any) -> Iterator[None]:
    showing = [group for group in optimizer.param_groups if all(group is not other for other in idle.values())]
    if len(showing) == len(optimizer.param_groups):
        yield
        return
    optimizer.param_groups[:] = showing
    try:
        yield
    finally:
        for position, group in idle.items():
            optimizer.param_groups.insert(position, group)
