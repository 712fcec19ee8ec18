"""A gloo group of our own among a group's hosts, for meetings and for plain sends."""

import contextlib
import hashlib
import os
from pathlib import Path

import torch
import torch.distributed as dist

from ..errors import DeepSpeedExtError
from .timeouts import world_timeout

_THREADS = Path("/proc/self/task")


def group_store(ranks: list[int], purpose: str) -> dist.Store:
    """A part of the rendezvous store that only these ranks use."""
    members = hashlib.sha1(repr(ranks).encode()).hexdigest()
    restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")  # torchrun's store outlives its workers
    return dist.PrefixStore(f"deepspeed_ext/{restart}/{purpose}/{members}", dist.distributed_c10d._get_default_store())


def connect_hosts(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """Assembled by hand, because `new_group` would need the ranks outside `group` to call it too."""
    if dist.get_backend(group) == "fake":
        return group
    store = group_store(dist.get_process_group_ranks(group), f"hosts/{group.group_name}")
    earlier_threads = set(_THREADS.glob("*"))
    try:
        backend = dist.ProcessGroupGloo(store, group.rank(), group.size(), world_timeout())
    except RuntimeError as error:
        raise DeepSpeedExtError(
            "The ranks' hosts could not connect over gloo. Unless a rank has died, set GLOO_SOCKET_IFNAME to the "
            "network interface that connects them."
        ) from error
    for thread in set(_THREADS.glob("*")) - earlier_threads:
        _stop_preempting(thread)
    hosts = dist.ProcessGroup(store, group.rank(), group.size())
    hosts._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    hosts._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    return hosts


def _stop_preempting(thread: Path) -> None:
    """gloo's socket thread spins on a lock that the sender holds. If it preempts the sender, a time slice is lost."""
    with contextlib.suppress(OSError):
        if (thread / "comm").read_text().startswith("gloo_tcp_loop"):
            os.sched_setscheduler(int(thread.name), os.SCHED_BATCH, os.sched_param(0))
