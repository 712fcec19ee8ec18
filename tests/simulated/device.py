"""Makes the device known to torch, DeepSpeed and our kernels, and tells what it has seen."""

import contextlib
import functools
import os
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch

from . import build

DEVICE = "sim"
BACKEND = "simulated"


class Entry(NamedTuple):
    """One thing that happened. Streams count their work in ticks, and stream -1 is the host.

    `kind` and `details` are: "kernel" or "host kernel", with the tensors' shapes; "upload" or "download", with whether
    the memory is pinned; "collective", with the group's size; "stream wait", with the stream and tick waited for;
    "host wait", for this entry's stream and tick, or with stream -1 for all; "allocate"; "free", with the streams and
    ticks that record_stream holds the block for; or what `mark` was given.
    """

    kind: str
    name: str
    stream: int
    tick: int
    bytes: int
    details: list[list[int]]
    where: str
    host_ns: int  # the program's CPU time so far, less the simulator's


@functools.cache
def install() -> ModuleType:
    """Call it before the program starts to use torch or DeepSpeed. It cannot be undone."""
    os.environ["DS_ACCELERATOR"] = "cpu"
    native = build.load()
    from . import in_torch

    in_torch.register(native)
    from . import in_deepspeed

    in_deepspeed.register()
    _run_our_kernels(native)
    return native


def _run_our_kernels(native: ModuleType) -> None:
    from deepspeed_ext.ops import kernels

    load = kernels._load

    @functools.cache
    def load_for_the_device_too() -> dict[str, str | None]:
        problems = load()
        native.adopt_operators("deepspeed_ext")
        return problems | {DEVICE: problems["cpu"]}

    kernels._load = load_for_the_device_too


def take_faults() -> list[str]:
    """The races, and the collectives that did not match, since the last call."""
    return install().take_faults()


def host_waits() -> int:
    """How often the host has waited for work on the device."""
    return install().host_waits()


def declare_access(name: str, read: Sequence[torch.Tensor] = (), written: Sequence[torch.Tensor] = ()) -> None:
    """Have the checks see code that is about to use these tensors through raw pointers."""
    install().declare_access(name, read, written)


def mark(kind: str, name: str = "", size: int = 0) -> None:
    """Add an entry to the recording, if there is one."""
    install().mark(kind, name, size)


@contextlib.contextmanager
def recording() -> Iterator[list[Entry]]:
    """The list is filled when the block ends."""
    entries: list[Any] = []
    install().start_recording()
    try:
        yield entries
    finally:
        entries += map(Entry._make, install().stop_recording())
