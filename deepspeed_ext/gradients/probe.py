"""A forward and backward whose gradients go to a window of their own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..errors import ArgumentError, WindowError
from ..reduction.reducer import Wiring
from ..reduction.slot import Slot
from .reader import GradientReader
from .selection import Catalog, Named, Select
from .storage import Storage
from .window import Window, after_this_backward


class _ProbeStorage(Storage):
    owns_grads = False

    def __init__(self, slots: list[Slot], training: Window) -> None:
        self._without_store, self._training = list(slots), training

    def allocate(self) -> None:
        while self._without_store:
            slot = self._without_store.pop()
            slot.store = torch.empty(slot.chunk, dtype=slot.accum_dtype, device=self._training.wiring.device)

    @contextlib.contextmanager
    def whole_params(self, params: Sequence[torch.Tensor]) -> Iterator[None]:
        with self._training.lend(), self._training.storage.whole_params(params):
            yield


class _ProbeReader(GradientReader):
    def __init__(self, window: Window, catalog: Catalog, selected: Named) -> None:
        super().__init__(window, catalog, "probe.grads")
        self._selected = {id(param) for param in selected.values()}

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return id(param) in self._selected

    def _select(self, select: Select) -> Named:
        if not self._selected:
            raise ArgumentError("The probe kept no weight's gradient. Name the weights in engine.probe(select).")
        return super()._select(select)

    def _slots_for(self, params: Named) -> dict[str, Slot]:
        for name, param in params.items():
            if id(param) not in self._selected:
                raise ArgumentError(f"The probe kept no gradient for {name}. Name it in engine.probe(select).")
        return super()._slots_for(params)

    def _no_window(self, call: str) -> Exception:
        return WindowError(f"{call} found no gradients: no backward pass has run in this probe.")


class Probe(NamedTuple):
    """What `engine.probe()` yields. `grads` reads the selected parameters' gradients, also after the block."""

    grads: GradientReader


class Diversion:
    """While it is `active`, autograd computes weight gradients for the selection only, and they go to `window`."""

    def __init__(self, selected: Named, slots: list[Slot], catalog: Catalog, wiring: Wiring, training: Window) -> None:
        self._selected = {id(param) for param in selected.values()}
        self._training = training
        self._frozen = [name for name, param in selected.items() if not param.requires_grad]
        self._first_node = torch.autograd._get_sequence_nr()
        self._has_ended = False
        self.window = Window(slots, wiring, _ProbeStorage(slots, training), lambda slot: self._join_backward())
        self.probe = Probe(_ProbeReader(self.window, catalog, selected))

    def backward(self, loss: torch.Tensor, retain_graph: bool) -> None:
        if not loss.requires_grad:
            raise ArgumentError("The loss has no graph. Under torch.no_grad(), run the probe in torch.enable_grad().")
        self._begin_backward()
        loss.backward(retain_graph=retain_graph)
        self.window.end_backward()

    def check_graph(self) -> None:
        """Backward has reached an output of the engine."""
        if self._frozen and (node := torch._C._current_autograd_node()) and node._sequence_nr() < self._first_node:
            raise WindowError(
                f"This forward pass ran before the probe, while {self._frozen[0]} was frozen, so its graph has no "
                "way to that weight. Run the forward pass inside the probe."
            )

    @contextlib.contextmanager
    def active(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._training.lend())
            undo.callback(self._end)
            for param in model.parameters():
                undo.callback(_restore, param, param.requires_grad, param.grad)
                param.grad = None
            spared = {param for param in model.parameters() if param.requires_grad and id(param) not in self._selected}
            for param in model.parameters():
                param.requires_grad_(param in spared or id(param) in self._selected)
                if param.requires_grad and id(param) not in self.window.slot_of:
                    undo.enter_context(param.register_post_accumulate_grad_hook(_drop_gradient))
            _spare_gradients(model, spared, undo)
            undo.enter_context(model.register_forward_hook(self._watch_outputs))
            yield

    def _begin_backward(self) -> None:
        self.window.check_not_lent("backward()")
        if self.window.in_backward:
            raise WindowError("A backward pass raised in this probe and left its gradients incomplete. Start another.")
        self.window.begin_backward(sync=True)

    def _join_backward(self) -> None:
        """For a backward pass that the program starts itself."""
        if not self.window.in_backward:
            self._begin_backward()
            after_this_backward(self.window.end_backward)

    def _watch_outputs(self, model: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        # A rank that gets no gradient for the selection must still attend the others' rounds.
        def on_gradient(grad: torch.Tensor) -> None:
            if not self._has_ended and self.window.will_get_gradients():
                self._join_backward()
            if self._has_ended and (torch.autograd._is_checkpoint_valid() or self._training.will_get_gradients()):
                raise WindowError(
                    "This forward pass ran in a probe that has ended, so its graph lacks most weights. Run it again, "
                    "or call backward inside that probe."
                )

        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(on_gradient)

    def _end(self) -> None:
        self._has_ended = True
        self.window.detach()
        if self.window.in_backward:
            self.window.close()
        self.window.reducer.ledger.clear()
        self.window.reducer.release_buffers()


def _spare_gradients(model: torch.nn.Module, spared: set[torch.nn.Parameter], undo: contextlib.ExitStack) -> None:
    """Freezes a layer's weights for its own forward only, where its output can be kept in the graph.

    A weight that is read anywhere else may be all that ties a reentrant checkpoint into the graph.
    """

    def switch(params: list[torch.nn.Parameter], on: bool) -> Callable[..., None]:
        def hook(*unused: Any) -> None:
            for param in params:
                param.requires_grad_(on)

        return hook

    of_layers = []
    for module in model.modules():
        if next(module.children(), None) is not None or not (params := list(module.parameters())):
            continue
        undo.enter_context(module.register_forward_hook(_keep_in_graph))
        if own := [param for param in params if param in spared]:
            undo.enter_context(module.register_forward_pre_hook(switch(own, False)))
            undo.enter_context(module.register_forward_hook(switch(own, True), always_call=True))
            of_layers += own
    switch(of_layers, False)()
    undo.enter_context(model.register_forward_pre_hook(switch(of_layers, True), prepend=True))


def _restore(param: torch.Tensor, requires_grad: bool, grad: torch.Tensor | None) -> None:
    param.requires_grad_(requires_grad)
    param.grad = None
    if grad is not None:  # by way of `.data`, because a partitioned parameter has another shape than its gradient
        param.grad = grad if grad.shape == param.shape else torch.empty_like(param)
        if param.grad is not grad:
            param.grad.data = grad


def _drop_gradient(param: torch.Tensor) -> None:
    param.grad = None


def _keep_in_graph(module: torch.nn.Module, inputs: Any, output: Any) -> Any:
    """With the weights frozen, activations would leave the graph: no `retain_grad`, no reentrant checkpoints."""
    if not torch.is_grad_enabled():
        return None

    def anchored(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.requires_grad or not tensor.is_floating_point():
            return tensor
        return tensor + tensor.new_zeros((), requires_grad=True)

    return tree_map_only(torch.Tensor, anchored, output)
