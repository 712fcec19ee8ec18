"""What a stage tells the rest of the package: where its gradients and weights live."""

import contextlib
from collections.abc import Sequence

import torch

from ..errors import ArgumentError
from ..reduction.slot import Slot


class Storage:
    owns_grads = True  # whatever turns up in `.grad` between backward passes belongs to this window
    shows_local = False  # `.grad` holds this rank's unreduced gradient between backward passes
    shows_store = False  # `.grad` is where the optimizer finds the reduced gradient

    def allocate(self) -> None:
        """Give the slots their stores, if they have none."""

    def publish(self) -> None:
        """All stores are filled: let whoever else reads them know."""

    def release(self) -> None:
        """The window is over."""

    def loss_scale(self) -> float:
        return 1.0

    def own_weights(self, slot: Slot) -> torch.Tensor:
        return slot.param.data.reshape(-1)[slot.start : slot.stop]

    def whole_params(self, params: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


def full_shape(param: torch.Tensor) -> torch.Size:
    """A parameter's true shape, also while ZeRO-3 has it partitioned. No communication."""
    if not isinstance(param, torch.Tensor):
        raise ArgumentError(f"full_shape() takes a parameter, not a {type(param).__name__}.")
    return torch.Size(getattr(param, "ds_shape", param.shape))
