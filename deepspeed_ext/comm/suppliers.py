"""The engines' gatherers, by numbers that all ranks share. A rank can then take part in any engine's gather."""

import weakref
from typing import Protocol

from .hosts import Hosts
from .ops import Op
from .schedule import Launcher


class Supplier(Protocol):
    op: Op
    launcher: Launcher
    want_bits: int  # the width of a rank's wants

    def choose(self, wants: int, is_unanimous: bool) -> int:
        """What to gather now, given the union of the ranks' wants. 0 if those in need must read alone."""


class Suppliers:
    """Owns each supplier's place in one long bit set. All ranks must add them in the same order."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._by_offset: weakref.WeakValueDictionary[int, Supplier] = weakref.WeakValueDictionary()
        self._first_bits = self._bits = 0

    def add(self, supplier: Supplier) -> None:
        self._by_offset[self._bits] = supplier
        self._first_bits |= 1 << self._bits
        self._bits += 1 + supplier.want_bits

    def pool(self, own: Supplier | None, wants: int, purpose: object) -> list[tuple[Supplier, int]]:
        """What each supplier is to gather. One that some rank no longer has, as its first bit says, gathers nothing."""
        alive = dict(sorted(self._by_offset.items()))
        bits = self._first_bits & ~sum(1 << offset for offset in alive)
        bits |= sum(wants << offset + 1 for offset, supplier in alive.items() if supplier is own)
        union, chosen = self._hosts.union(bits, -(-self._bits // 8), purpose), []
        for offset, supplier in alive.items():
            wanted = union >> offset + 1 & (1 << supplier.want_bits) - 1
            if wanted and not union >> offset & 1 and (members := supplier.choose(wanted, is_unanimous=False)):
                chosen.append((supplier, members))
        return chosen
