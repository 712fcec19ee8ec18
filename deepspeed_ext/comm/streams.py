"""The streams of one engine. On a CPU there are none, and all of this does nothing."""

import contextlib
from typing import Any

import torch


class Streams:
    """Owns every stream that the package works on, and the ordering between them."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._backward: Any = None

    def begin_backward(self) -> None:
        if self._device.type != "cpu":
            self._backward = torch.accelerator.current_stream()

    def on_backward_stream(self, tensor: torch.Tensor | None = None) -> contextlib.AbstractContextManager[object]:
        """Autograd replays each operation on its forward stream. The reducer keeps to the one where backward began."""
        if self._backward is None or self._backward == torch.accelerator.current_stream():
            return contextlib.nullcontext()
        self._backward.wait_stream(torch.accelerator.current_stream())
        if tensor is not None:
            tensor.record_stream(self._backward)  # or its own stream could reuse the memory too soon
        return self._backward
