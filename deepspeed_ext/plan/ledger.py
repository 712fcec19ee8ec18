"""Gives hollow tensors their addresses, and keeps the order in which they come and go."""

import copy
import ctypes
import mmap
import sys
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.utils.dlpack import from_dlpack, to_dlpack

from ..training.memory import KINDS

# A page takes memory only once it is written, and the flag lets Linux map more than it has.
_FLAGS = mmap.MAP_PRIVATE | (0x4000 if sys.platform == "linux" else 0)
_DLPACK_DEVICE = {"host": 1, "device": 12}  # the CPU, and torch's device for other vendors
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def seen_on(place: str, tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, as a tensor of the host or the device."""
    capsule = to_dlpack(tensor)
    device = (ctypes.c_int32 * 2).from_address(_pointer_in(capsule, b"dltensor") + ctypes.sizeof(ctypes.c_void_p))
    device[:] = [_DLPACK_DEVICE[place], 0]
    return from_dlpack(capsule)


@dataclass(eq=False)
class Allocation:
    place: str
    size: int
    kind: str
    padding: int
    is_guess: bool  # whether its values were never computed, or come from such


class Ledger:
    """Owns the live allocations and their history. An allocation's kind may be corrected at any time."""

    def __init__(self) -> None:
        self.live: dict[int, Allocation] = {}
        self.kind = "buffers"  # of new allocations
        self._history: list[tuple[Allocation, int]] = []

    def allocate(
        self, place: str, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, is_pinned: bool = False
    ) -> torch.Tensor:
        """It reads as zeros."""
        if 0 in shape:
            return seen_on(place, torch.empty_strided(shape, strides, dtype=dtype, device="cpu"))
        size = dtype.itemsize * (1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True)))
        flat = torch.frombuffer(pages := mmap.mmap(-1, size, flags=_FLAGS), dtype=dtype)
        padding = (1 << (size - 1).bit_length()) - size if is_pinned else 0  # torch rounds those up to a power of two
        allocation = self.live[flat.data_ptr()] = Allocation(place, size, self.kind, padding, dtype.is_floating_point)
        self._history.append((allocation, 1))
        weakref.finalize(pages, self._free, flat.data_ptr(), allocation).atexit = False
        return seen_on(place, flat.as_strided(shape, strides))

    def find(self, tensor: torch.Tensor) -> Allocation | None:
        """Not through its storage: autograd does not add in place to one that Python has seen."""
        return self.live.get(tensor.data_ptr() - int(tensor.storage_offset()) * tensor.itemsize)

    def forget_history(self) -> None:
        self._history = [(allocation, 1) for allocation in self.live.values()]

    def peaks(self) -> dict[str, dict[str, int]]:
        """For the device and the host: the most bytes of each kind at one time, and of all together."""
        now = {place: dict.fromkeys([*KINDS, "activations", "peak"], 0) for place in ("device", "host")}
        most = copy.deepcopy(now)
        for each, sign in list(self._history):
            for key, size in (each.kind, each.size), ("buffers", each.padding), ("peak", each.size + each.padding):
                now[each.place][key] += sign * size
                most[each.place][key] = max(most[each.place][key], now[each.place][key])
        return most

    def _free(self, address: int, allocation: Allocation) -> None:
        del self.live[address]
        self._history.append((allocation, -1))


LEDGER = Ledger()
