"""Where the engine sends backward and step: to training, or to a probe while one is open."""

from typing import Any, Protocol

import torch

from .window import Window


class Receiver(Protocol):
    window: Window

    def see_outputs(self, outputs: Any) -> None:
        """The engine's forward is about to return them."""

    def scale(self, loss: torch.Tensor) -> torch.Tensor: ...
    def backward(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool) -> torch.Tensor: ...
    def reach_output(self) -> None:
        """A backward pass has reached an output of the engine. If the program started it, this is the first news."""

    def zero_grad(self, set_to_none: bool) -> None: ...
    def step(self, lr_kwargs: dict[str, Any] | None) -> None: ...
