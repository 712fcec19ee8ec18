"""What stands behind a lazy tensor, and the whole copies that it lends to code which works on addresses."""

import abc
import collections
import contextlib
import operator
from collections.abc import Callable
from typing import Any

import torch

from ..errors import UnsupportedError

_lenders: dict["Source", None] = {}
_just_returned: collections.deque[torch.Tensor] = collections.deque(maxlen=2)  # their addresses may still be in use


class Source(abc.ABC):
    """The storage of one whole tensor, of which each rank keeps a shard.

    Its methods get a `Call`, or a `LazyTensor`.
    """

    name: str
    shape: torch.Size
    successor: "Source | None" = None  # has taken over the values, because others have come in their place
    loan: torch.Tensor | None = None

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """Returns the whole tensor, contiguous, and not to be written to."""

    @abc.abstractmethod
    def editing(self, call: Any, needs_values: bool) -> contextlib.AbstractContextManager[torch.Tensor]:
        """On all ranks. Yields the whole tensor, and keeps what is written to it."""

    def keep(self, whole: torch.Tensor) -> None:
        """Takes this rank's shard from `whole`, without the other ranks."""
        if not whole.equal(self.read()):
            raise self.cannot("a write through data_ptr() or by a collective")

    def shortcut(self, call: Any) -> Any:
        """Runs a call whose first tensor is this one's without gathering, or returns `NotImplemented`."""
        return NotImplemented

    def rebind(self, lazy: Any, value: torch.Tensor) -> None:
        """Carries out `lazy.data = value`."""
        raise self.cannot("an assignment to the `.data`")

    def disown(self, lazy: Any) -> None:
        """It is about to change its shape or its storage in place."""
        return

    def cannot(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f"Each rank keeps a shard of {self.name}, which rules out {what}. Work on a clone(), and copy_() it back."
        )

    def lend(self) -> torch.Tensor:
        """Returns a whole copy that may be written to. It lasts until the next pass, update or other write."""
        if self.loan is None:
            with torch.inference_mode(False):
                self.loan, _lenders[self] = self.read().clone(), None
        return self.loan

    def end_loan(self) -> None:
        if (loan := self.loan) is not None:
            self.loan = _lenders.pop(self)
            _just_returned.append(loan)
            self.keep(loan)


def end_loans() -> None:
    while _lenders:
        next(iter(_lenders)).end_loan()
    _just_returned.clear()


def _by_place(compare: Callable[[int, int], bool]) -> Any:
    def method(self: "Address", other: Any) -> bool:
        if not isinstance(other, Address):
            return compare(self.place if other == self.place else int(self), other)
        self.source.end_loan()
        other.source.end_loan()
        return compare(self.place, other.place)

    return method


class Address(int):
    """What `data_ptr()` returns. Its value is an address in a loan, but it compares by its `place` in the source.

    A program that compares or hashes addresses wants to tell tensors apart. It needs no loans, so that ends them.
    """

    source: Source
    place: int

    @classmethod
    def of(cls, value: int, source: Source, place: int) -> "Address":
        address = cls(value)
        address.source, address.place = source, place
        return address

    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = (
        _by_place(getattr(operator, name)) for name in ("eq", "ne", "lt", "le", "gt", "ge")
    )

    def __hash__(self) -> int:
        self.source.end_loan()
        return hash(self.place)

    def __add__(self, offset: Any) -> Any:
        return self.of(int(self) + offset, self.source, self.place + offset)

    def __sub__(self, other: Any) -> Any:
        return self.place - other.place if isinstance(other, Address) else self + -other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (self.place,)
