"""Chooses the address at which the other hosts can reach this one.

gloo would take it from the host's name, which in containers often resolves to loopback.
"""

import contextlib
import ipaddress
import os
import socket

import psutil
import torch.distributed as dist

from .. import _torch
from ..errors import ConfigError


def own_address(store: dist.Store, size: int) -> str:
    """All `size` ranks must call it."""
    routed = _routed_address(store, size)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        known = psutil.net_if_addrs().get(interface, [])
        for family in (socket.AF_INET, socket.AF_INET6):
            if address := next((each.address for each in known if each.family == family), None):
                return str(address)
        raise ConfigError(f"GLOO_SOCKET_IFNAME names {interface}, but this host has no address on such an interface.")
    return routed or socket.gethostname()


def _routed_address(store: dist.Store, size: int) -> str | None:
    address = _route_to(_rendezvous_host())
    is_loopback = address is not None and ipaddress.ip_address(address).is_loopback
    if address is not None and not is_loopback:
        store.set("remote", address)
    if store.add("routed", 1) == size:
        store.set("all routed", "")
    if not is_loopback:
        return address
    # This is the rendezvous host. Only another host's address shows which interface leads to the others.
    store.wait(["all routed"])
    return _route_to(store.get("remote").decode()) if store.check(["remote"]) else address


def _rendezvous_host() -> str | None:
    store = _torch.default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return getattr(store, "host", None) or os.environ.get("MASTER_ADDR")


def _route_to(host: str | None) -> str | None:
    """The local address that the kernel would send from. Connecting a datagram socket sends nothing."""
    for family in (socket.AF_INET, socket.AF_INET6) if host else ():
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as route:
            route.connect((host, 1))
            return str(route.getsockname()[0])
    return None
