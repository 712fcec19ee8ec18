"""What a stage tells the rest of the package: where its gradients and weights live."""

import contextlib
import enum
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from ..comm.context import CommContext
from ..reduction.layout import ShardLayout
from ..reduction.reduced_grads import Stores
from .statistics import measure


class InGrad(enum.Enum):
    """What `.grad` holds between backward passes."""

    FOREIGN = enum.auto()  # nothing that concerns this window
    NOTHING = enum.auto()  # but whatever turns up there belongs to this window
    LOCAL = enum.auto()  # this rank's unreduced gradient
    ALL = enum.auto()  # also the reduced one, and the optimizer takes it from there


class Place(NamedTuple):
    """Where this rank's elements of a weight lie in `updated_weights(holder)`, as the optimizer has them."""

    holder: Hashable
    offset: int
    numel: int
    share: float  # one over the number of ranks that have the same


class Storage(Stores):
    in_grad = InGrad.NOTHING

    def publish(self) -> None:
        """All stores are filled: let whoever else reads them know."""

    def release(self) -> None:
        """The window is over."""

    def is_offloaded(self) -> bool:
        """The stores are out of reach until `reload_states`."""
        return False

    def loss_scale(self) -> float:
        return 1.0

    def is_final(self, param: torch.Tensor) -> bool:
        """Of a gradient that autograd has just added to: no more of it is known to be coming."""
        return True

    def own_weights(self, layout: ShardLayout) -> torch.Tensor:
        return layout.param.data.reshape(-1)[layout.start : layout.stop]

    def place_of(self, layout: ShardLayout) -> Place:
        return Place(layout, 0, layout.stop - layout.start, 1.0)

    def updated_weights(self, holder: Any) -> torch.Tensor:
        """In one dimension. Do not keep it: `offload_states` moves it, and a partition may come from disk."""
        return self.own_weights(holder)

    def measure_weights(self, layouts: Sequence[ShardLayout | None], comm: CommContext) -> torch.Tensor:
        """A row for each, with the sum of squares of this rank's part. It is 0 for None."""
        nothing = torch.empty(0, device=comm.device)
        return measure([self.own_weights(layout) if layout else nothing for layout in layouts], comm, detailed=False)

    def gathered_params(self, params: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()
