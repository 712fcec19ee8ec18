"""What lasts as long as torch's default process group: its timeout, and one set of our objects."""

import secrets
import weakref
from collections.abc import Callable, Hashable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import constants

from .. import _torch

T = TypeVar("T")
_objects: "weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]" = weakref.WeakKeyDictionary()


def one_per_world(key: Hashable, make: Callable[[], T]) -> T:
    """Neither `key` nor the result may hold a process group, or `destroy_process_group` could not free it."""
    objects = _objects.setdefault(dist.group.WORLD, {})
    if key not in objects:
        objects[key] = make()
    return objects[key]


def when_world_ends(callback: Callable[[], None]) -> None:
    weakref.finalize(dist.group.WORLD, callback).atexit = False


def name_world(device: torch.device) -> None:
    """Gives all ranks one random name for their keys in the rendezvous store, which outlives restarts by torchrun."""
    objects = _objects.setdefault(dist.group.WORLD, {})
    if "name" not in objects:
        name = torch.tensor([secrets.randbits(62)], device=device)
        dist.broadcast(name, src=0)
        objects["name"] = name.item()


def world_name() -> int:
    """0 until the first engine is built."""
    return int(_objects.get(dist.group.WORLD, {}).get("name", 0))


def world_timeout() -> timedelta:
    """The one that the program gave to `init_distributed`."""
    return min(_torch.timeouts_of(dist.group.WORLD), default=constants.default_pg_timeout)


def inherit_world_timeout(groups: Iterable[dist.ProcessGroup | None]) -> None:
    """`new_group` does not pass the timeout on. A group that was given its own keeps it."""
    defaults = (constants.default_pg_timeout, constants.default_pg_nccl_timeout)
    for group in groups:
        if isinstance(group, dist.ProcessGroup) and any(timeout in defaults for timeout in _torch.timeouts_of(group)):
            _torch.set_timeout(group, world_timeout())
