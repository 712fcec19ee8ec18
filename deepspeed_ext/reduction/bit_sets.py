"""Sets of parameters are integers, in which each has the bit of its index."""

from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


def set_bits(bits: int) -> Iterator[int]:
    digits = bin(bits)[:1:-1]
    index = digits.find("1")
    while index >= 0:
        yield index
        index = digits.find("1", index + 1)


class BySet(dict[int, T]):
    """What has been worked out for the sets that have come up lately. A hit is much quicker than `lru_cache`'s."""

    __slots__ = "_most", "_work_out"

    def __init__(self, work_out: Callable[[int], T], most: int) -> None:
        self._work_out, self._most = work_out, most

    def __missing__(self, bits: int) -> T:
        if len(self) >= self._most:  # paths change from step to step
            self.clear()
        return self.setdefault(bits, self._work_out(bits))
