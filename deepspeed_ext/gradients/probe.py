"""A forward and backward whose gradients go to a window of their own."""

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from .._torch import after_this_backward, backward_reaches_all_leaves, current_node, tree_leaves, tree_map_only
from ..comm.context import CommContext
from ..errors import ArgumentError, WindowError
from ..reduction.layout import ShardLayout
from .against import Against
from .outputs import graph_outputs
from .param_index import Named, ParamIndex, Select
from .phase import Phase
from .reader import GradientReader
from .storage import InGrad, Storage
from .values import Request
from .window import Window

_MARK = "deepspeed_ext probe"


class _ProbeStorage(Storage):
    in_grad = InGrad.FOREIGN
    is_short_lived = True

    def __init__(self, layouts: list[ShardLayout], training: Window) -> None:
        super().__init__()
        self._layouts, self._training = layouts, training

    def allocate(self) -> None:
        for layout in self._layouts[len(self.stores) :]:
            numel = layout.chunk if layout.placement is None else layout.stop - layout.start
            self.stores[layout] = torch.empty(numel, dtype=layout.accum_dtype, device=self._training.comm.device)

    def is_final(self, param: torch.Tensor) -> bool:
        return self._training.storage.is_final(param)

    @contextlib.contextmanager
    def gathered_params(self, params: Sequence[torch.Tensor]) -> Iterator[None]:
        with self._training.borrow_grads(), self._training.storage.gathered_params(params):
            yield


class ProbeReader(GradientReader):
    def __init__(self, window: Window, param_index: ParamIndex, selected: Named) -> None:
        super().__init__(window, param_index, "probe.grads")
        self._selected = {id(param) for param in selected.values()}

    def as_against(self, param_index: ParamIndex, busy: Window, choose: Callable[[], Named]) -> tuple[Named, Against]:
        """For `engine.per_sample`: the parameters that `choose` gives, and a way to these gradients of them."""
        call, selected = "engine.per_sample", {}

        def common() -> Named:
            if param_index is not self._param_index:
                raise ArgumentError("`against` is from a probe of another engine.")
            if busy is self._window:
                raise ArgumentError("`against` must be from a probe that has ended. This one's gradients still change.")
            selected.update(choose())
            if not (params := {name: param for name, param in selected.items() if self._has_gradient(param)}):
                raise ArgumentError("`against` has no gradient for any of the selection. Name it in engine.probe().")
            return params

        is_sharded = any(layout.group.size > 1 for layout in self._window.layouts)
        request = (
            self._request("", common, call=call, needs_all=True) if is_sharded else self._own_request(call, common())
        )
        batches = [
            {name: request.layouts[name] for name in batch if name in request.layouts}
            for batch in self._grad_values.batches(request)
        ]
        gather = functools.partial(self._grad_values.gather, unsynced=False, reader_among=lambda ranks: None)
        return selected, Against(batches, gather, self._comm.rank_sync if is_sharded else None)

    def _own_request(self, call: str, params: Named) -> Request:
        self._check_readable(f"{call}(against=...)")
        return Request(params, self._layouts_for(params), False, [])

    def _has_gradient(self, param: torch.Tensor) -> bool:
        return id(param) in self._selected

    def _select(self, select: Select) -> Named:
        if not self._selected:
            raise ArgumentError("The probe kept no weight's gradient. Name the weights in engine.probe(select).")
        return super()._select(select)

    def _layouts_for(self, params: Named) -> dict[str, ShardLayout]:
        for name, param in params.items():
            if id(param) not in self._selected:
                raise ArgumentError(f"The probe kept no gradient for {name}. Name it in engine.probe(select).")
        return super()._layouts_for(params)

    def _no_window(self, call: str) -> Exception:
        return WindowError(f"{call} found no gradients: no backward pass has run in this probe.")


class Probe(NamedTuple):
    """What `engine.probe()` yields. `grads` reads the selected parameters' gradients, also after the block."""

    grads: GradientReader


class ProbeReceiver:
    """Owns a probe's window. While it is `active`, autograd computes weight gradients for the selection only."""

    def __init__(
        self, selected: Named, layouts: list[ShardLayout], param_index: ParamIndex, comm: CommContext, training: Window
    ) -> None:
        self._selected = {id(param) for param in selected.values()}
        self._training = training
        self.trainable = {param for param in param_index.params.values() if param.requires_grad}
        self._in_graph: Counter[torch.Tensor] = Counter()
        self._frozen = [name for name, param in selected.items() if not param.requires_grad]
        self._mark: object | None = object()  # on the graphs that are built inside, for as long as the probe lasts
        self.window = Window(comm, _ProbeStorage(layouts, training))
        self.window.on_stray_gradient = lambda layout: self._join_backward()
        self.window.add(layouts)
        self.probe = Probe(ProbeReader(self.window, param_index, selected))

    def has_selected(self, param: torch.Tensor) -> bool:
        return id(param) in self._selected

    @contextlib.contextmanager
    def in_graph(self, params: list[torch.Tensor]) -> Iterator[None]:
        """A block in which these are not spared their gradients, though only the selection's are kept."""
        self._in_graph.update(params)
        for param in params:
            param.requires_grad_()
        try:
            yield
        finally:
            self._in_graph.subtract(params)

    def see_outputs(self, outputs: Any) -> None:
        for output in graph_outputs(outputs) if self._frozen else ():
            node: Any = output.grad_fn
            node.metadata[_MARK] = self._mark

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss

    def backward(self, loss: torch.Tensor, retain_graph: bool, scale_wrt_gas: bool) -> torch.Tensor:
        if not loss.requires_grad:
            raise ArgumentError("The loss has no graph. Under torch.no_grad(), run the probe in torch.enable_grad().")
        self.window.begin_backward(sync=True)
        loss.backward(retain_graph=retain_graph)
        self.window.end_backward()
        return loss

    def reach_output(self) -> None:
        node = current_node()
        if not self._frozen or node is None or hasattr(node, "variable"):  # that is a leaf, which the model returned
            return
        if node.metadata.get(_MARK) is not self._mark:
            raise WindowError(
                f"This forward pass ran before the probe, while {self._frozen[0]} was frozen, so its graph has no "
                "way to that weight. Run the forward pass inside the probe."
            )

    def zero_grad(self, set_to_none: bool) -> None:
        self.window.close()

    def step(self, lr_kwargs: dict[str, Any] | None) -> None:
        """Nothing, so that a training loop's body can run in a probe."""

    @contextlib.contextmanager
    def active(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            undo.enter_context(self._training.borrow_grads(Phase.PROBING))
            undo.callback(self._end)
            for param in model.parameters():
                undo.callback(_restore, param, param.requires_grad, param.grad)
                param.grad = None
            spared = {param for param in model.parameters() if param.requires_grad and id(param) not in self._selected}
            for param in model.parameters():
                param.requires_grad_(param in spared or id(param) in self._selected)
                if param.requires_grad and id(param) not in self.window.layout_of:
                    undo.enter_context(param.register_post_accumulate_grad_hook(_drop_gradient))
            _spare_gradients(model, spared, self._in_graph, undo)
            undo.enter_context(model.register_forward_hook(self._watch_outputs))
            yield

    def _join_backward(self) -> None:
        """For a backward pass that the program starts itself."""
        if not self.window.phases.has_pass():
            self.window.begin_backward(sync=True)
            after_this_backward(self.window.end_backward)

    def _watch_outputs(self, model: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        # A rank that gets no gradient for the selection must still attend the others' rounds.
        def on_gradient(grad: torch.Tensor) -> None:
            if self._mark is not None and self.window.will_get_gradients():
                self._join_backward()
            if self._mark is None and (backward_reaches_all_leaves() or self._training.will_get_gradients()):
                raise WindowError(
                    "This forward pass ran in a probe that has ended, so its graph lacks most weights. Run it again, "
                    "or call backward inside that probe."
                )

        for output in tree_leaves(outputs):
            if isinstance(output, torch.Tensor) and output.grad_fn is not None:
                output.register_hook(on_gradient)

    def _end(self) -> None:
        self._mark = None
        if self.window.phases.has_pass():
            self.window.close()
        self.window.reducer.local.clear()
        self.window.detach()


def _spare_gradients(
    model: torch.nn.Module, spared: set[torch.nn.Parameter], but: Counter[torch.Tensor], undo: contextlib.ExitStack
) -> None:
    """Freezes a layer's weights for its own forward only, where its output can be kept in the graph.

    A weight that is read anywhere else may be all that ties a reentrant checkpoint into the graph.
    """

    def switch(params: list[torch.nn.Parameter], on: bool) -> Callable[..., None]:
        def hook(*unused: Any) -> None:
            for param in params:
                param.requires_grad_(on or but[param] > 0)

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
