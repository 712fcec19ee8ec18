"""The timeout that the program gave to `init_distributed`."""

from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import constants, distributed_c10d


def _timeouts(group: Any) -> list[timedelta]:
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return [timeout for option in options if (timeout := getattr(option, "_timeout", None))]


def world_timeout() -> timedelta:
    return min(_timeouts(dist.group.WORLD), default=constants.default_pg_timeout)


def inherit_world_timeout(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """`new_group` does not pass the timeout on. A group that was given its own keeps it."""
    defaults = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
    for group in groups:
        if isinstance(group, dist.ProcessGroup) and any(timeout in defaults for timeout in _timeouts(group)):
            distributed_c10d._set_pg_timeout(world_timeout(), group)
