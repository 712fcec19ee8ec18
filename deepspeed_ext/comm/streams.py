"""The streams of one engine. On a CPU there are none, and all of this does nothing."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .group import Wait


class Streams:
    """Owns every stream that the package works on, and the ordering between them.

    Memory is allocated and freed on the stream that computes. So whoever hands a tensor to a side stream keeps it
    alive until the computing stream has waited for that work; otherwise the allocator could give it out again too soon.
    The exception is scratch memory that one piece of work allocates and drops on its own stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.exist = device.type != "cpu"
        self._backward: Any = None

    def next_gather(self) -> Any:
        """Uploads the partitions of a gather and copies its result out. Two take turns, so that gathers overlap."""
        return next(self._gather_turns)

    @functools.cached_property
    def _gather_turns(self) -> Iterator[Any]:
        return itertools.cycle([torch.Stream(self._device) if self.exist else None for _ in range(2)])

    @functools.cached_property
    def pack(self) -> Any:
        """Flattens a bucket, or measures a gradient that is reduced where it lies."""
        return torch.Stream(self._device) if self.exist else None

    @functools.cached_property
    def reduce(self) -> Any:
        """Waits for reductions, and copies them into the stores."""
        return torch.Stream(self._device) if self.exist else None

    @functools.cached_property
    def _so_far(self) -> Any:
        """A wait takes an event as it is at that moment, so one serves for all."""
        return torch.Event(self._device)

    def run_beside(self, stream: Any, work: Callable[[], object]) -> Wait:
        """After all that is queued so far. The result makes the then current stream wait for it, but not the host."""
        if not self.exist:
            work()
            return _nothing
        self._so_far.record()
        stream.wait_event(self._so_far)
        with stream:
            work()
            return self.record().wait

    def current(self) -> Any:
        return torch.accelerator.current_stream() if self.exist else None

    def record(self) -> Any:
        event = torch.Event(self._device)
        event.record()  # on the current stream, which would take longer to look up
        return event

    def begin_backward(self) -> None:
        if self.exist:
            self._backward = torch.accelerator.current_stream()

    def is_on_backward_stream(self) -> bool:
        return self._backward is None or self._backward == torch.accelerator.current_stream()

    def on_backward_stream(self, tensor: torch.Tensor | None = None) -> contextlib.AbstractContextManager[object]:
        """Autograd replays each operation on its forward stream. The reducer keeps to the one where backward began."""
        if self.is_on_backward_stream():
            return contextlib.nullcontext()
        self._backward.wait_stream(torch.accelerator.current_stream())
        if tensor is not None:
            tensor.record_stream(self._backward)
        return self._backward


def _nothing() -> None:
    pass
