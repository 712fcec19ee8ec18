"""`param.grad` between backward passes.

On stages 0 and 1 programs read and edit `.grad`, and the stage-0 optimizer takes it from there. So the window shows
its tensors in `.grad`, and on every stage takes back whatever it finds there.
"""

from collections.abc import Iterable

import torch

from .._torch import version_of
from ..comm.ops import Op, Vote
from ..errors import WindowError
from ..log import warn
from ..reduction.layout import ShardLayout
from ..reduction.reducer import Reducer
from .storage import InGrad


class ParamGradView:
    """Owns what is shown in `.grad`."""

    def __init__(self, reducer: Reducer, in_grad: InGrad) -> None:
        self._layouts, self._local, self._reduced = reducer.layouts, reducer.local, reducer.reduced
        self._in_grad = in_grad
        self._shown: dict[ShardLayout, torch.Tensor] = {}
        self._versions: dict[ShardLayout, int] = {}
        self._withheld: set[ShardLayout] = set()  # set to None by the user, so the optimizer must skip them
        self._warned_of: ShardLayout | None = None

    def show(self, layouts: Iterable[ShardLayout] | None = None) -> None:
        if self._in_grad not in (InGrad.LOCAL, InGrad.ALL):
            return
        for layout in self._layouts if layouts is None else layouts:
            is_reduced = self._in_grad is InGrad.ALL and self._reduced.is_used(layout)
            tensor = self._reduced.get(layout) if is_reduced else None
            tensor = self._local.get(layout) if tensor is None else tensor
            if tensor is not None and layout.param.grad_dtype in (tensor.dtype, None) and layout not in self._withheld:
                layout.param.grad = self._shown[layout] = tensor
                self._versions[layout] = version_of(tensor)

    def withdraw(self) -> None:
        for layout in list(self._shown):
            self.step_aside(layout)

    def step_aside(self, layout: ShardLayout) -> None:
        if self._shown.pop(layout, None) is not None:
            layout.param.grad = None

    def begin_sync(self, op: Op) -> Vote:
        self.withdraw()
        return Vote.NONE

    def end_sync(self, votes: Vote) -> None:
        self.show()

    def start_afresh(self) -> None:
        self.withdraw()
        self._withheld.clear()

    def retire(self) -> None:
        """The optimizer is about to take the gradients, or the window to be dropped."""

    def withheld(self) -> set[int]:
        """The layouts that the update must leave alone."""
        return {layout.index for layout in self._withheld}

    def shows(self, layout: ShardLayout) -> bool:
        return layout in self._shown

    def note_edit(self, layouts: Iterable[ShardLayout]) -> None:
        self._withheld.difference_update(layouts)

    def note_clipping(self) -> None:
        """Where the program holds the stores themselves, it must see that at once."""
        if self._in_grad is InGrad.ALL:
            self._reduced.apply_factor()

    def warn_if_zeroed(self) -> None:
        """Another backward pass begins, so whatever has cleared `.grad` did it in the middle of the window."""
        if self._warned_of is not None:
            return
        for layout in self._withheld:
            self._warn_of_loss(layout)
        for layout, shown in self._shown.items():
            if layout.param.grad is None or (version_of(shown) != self._versions[layout] and not shown.any()):
                self._warn_of_loss(layout)

    def take_back(self, layouts: Iterable[ShardLayout]) -> bool:
        """Adopt changes to `.grad`. Returns whether there were any; new local gradients are left as arrivals."""
        if self._in_grad is InGrad.FOREIGN:
            return False
        changed = [layout for layout in layouts if layout.param.grad is not self._shown.get(layout)]
        for layout in changed:
            shown, grad = self._shown.pop(layout, None), layout.param.grad
            if self._reduced.is_in(layout, shown):
                layout.param.grad = None
                self._reduced.put(layout, None if grad is None else grad.detach().to_dense())
                if grad is None:
                    self._withheld.add(layout)
                continue
            if shown is not None:
                self._local.release([layout], layout.bit)
            if grad is None:
                self._warn_of_loss(layout)
            else:
                self._withheld.discard(layout)
                self._local.note_arrival(layout)
        return bool(changed)

    def note_stray_gradient(self, layout: ShardLayout) -> None:
        """Autograd added to `.grad` outside the engine. A reduced gradient there is now part local again."""
        if not self._reduced.is_in(layout, self._shown.get(layout)):
            return
        if layout.divisor != layout.group.size:
            raise WindowError(
                f"A backward pass outside the engine added to the reduced gradient of {layout.name}. "
                "Use engine.backward."
            )
        del self._shown[layout]
        self._reduced.put(layout, None)

    def _warn_of_loss(self, layout: ShardLayout) -> None:
        if self._warned_of is None:
            self._warned_of = layout
            warn(
                f"{layout.name}.grad was cleared in the middle of an accumulation window, so its earlier "
                "micro-batches are lost. engine.zero_grad() and model.zero_grad() would have kept them."
            )
