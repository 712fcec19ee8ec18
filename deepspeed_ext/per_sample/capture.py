"""Sees every torch function that runs in a `per_sample` block. See Note [Per-sample gradients]."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from .. import _torch
from ..patching import Patches
from . import problems
from .backward import Backward
from .calls import Call, describe, tensors_in, tensors_within
from .documents import Documents, find_documents
from .inputs import row_inputs
from .results import Findings
from .rows import Batch, Mixed, Owner, Rows, Scattered, mark, mark_input
from .tapping import Tapper
from .taps import MIXES, Edge, Source, anchor_of
from .tracking import Tracker

# They return no tensor, or none that a gradient or a sample could follow.
_INERT = frozenset(
    "shape size dim ndim numel stride dtype device layout is_contiguous is_floating_point is_nested is_cuda is_sparse "
    "is_leaf requires_grad grad grad_fn data set len bool item tolist element_size data_ptr untyped_storage "
    "storage_offset set_grad_enabled register_hook retain_grad record_stream hash repr format version base "
    "grad_dtype is_cpu is_meta is_inference itemsize nbytes output_nr".split()
)
_WATCHED = frozenset(["data_ptr", "register_hook"])
_describe = functools.lru_cache(4096)(describe)
_slots: dict[int, "Capture"] = {}  # the captures that are open
_eager = contextlib.ExitStack()


class Host(NamedTuple):
    """What a capture needs of the engine."""

    scale: Callable[[], float]  # by which the backward pass that is about to start has been scaled
    is_paused: Callable[[], bool] = lambda: False
    after_backward: Callable[[Findings], None] = lambda findings: None
    wants_documents: Callable[[dict[str, Any]], bool] = lambda inputs: False  # given the model's keyword arguments
    # A block around one backward pass, in which it gives each weight's whole gradient to multiply with.
    against: Callable[[], contextlib.AbstractContextManager[Callable[[str], torch.Tensor | None]]] | None = None


class Capture(TorchFunctionMode):
    """Owns the forward passes and the backward pass under way. `shapes` has the true shapes of the weights."""

    def __init__(self, findings: Findings, shapes: dict[str, torch.Size], host: Host) -> None:
        super().__init__()
        self._findings, self._host, self._is_paused = findings, host, host.is_paused
        self._weights = {id(findings.selected[name]): Source(name, shape) for name, shape in shapes.items()}
        self._slot = min(set(range(len(_slots) + 1)) - _slots.keys())
        self._tracker = Tracker(Owner(self._slot))
        self._tapper = Tapper(self._weights, self._tracker)
        self._batches: list[Batch] = []
        self._forwards: list[Batch | None] = []  # the model's calls under way
        self._backward: Backward | None = None
        self._pointed_to: list[torch.Tensor] = []  # by the kernel that is being launched

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        model = self._findings.model
        patches = Patches()
        with contextlib.ExitStack() as undo:
            undo.callback(patches.undo)
            patches.add_hook(model.register_forward_pre_hook(self._begin_forward, with_kwargs=True))
            patches.add_hook(model.register_forward_hook(self._end_forward, always_call=True))
            for name, param in self._findings.selected.items():
                if id(param) in self._weights:
                    hook = functools.partial(self._on_arrival, name)
                    patches.add_hook(param.register_post_accumulate_grad_hook(hook))
            if F.linear is not _torch.builtin_linear:  # ZeRO-3 has put an autograd function there
                patches.set(F, "linear", _visible(F.linear, "linear"))
            patches.set(torch.autograd, "backward", _visible(torch.autograd.backward, "backward"))  # for older torch
            undo.enter_context(_holding(self._slot, self))
            # Beneath the program's modes, so that their blocks need not nest with this one.
            _torch.change_function_modes(lambda modes: [self, *modes])
            undo.callback(_torch.change_function_modes, lambda modes: [mode for mode in modes if mode is not self])
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, in_place = _describe(func)
        if name in _INERT or self._is_paused():
            if name in _WATCHED and not self._is_paused():
                args = self._watch(name, *args)
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs = kwargs or {}
        self._pointed_to.clear()
        if name == "backward":
            return self._run_backward(Call(name, func, args, kwargs, False))
        if name == "multi_head_attention_forward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # its parts have rules
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        call = Call(name, func, args, kwargs, in_place or kwargs.get("inplace", False))
        operands = call.operands()
        if not self._tapper.has_source(operands):
            result = self._tracker.run(call, operands)
        elif torch.is_grad_enabled():
            result = self._tapper.run(call, operands)
            if name not in ("mul", "div", "truediv", "add", "sub"):  # a loss may well have a learned scale
                self._tracker.mixing += [each for each in operands if isinstance(self._tracker.layout(each), Mixed)]
        else:
            result = self._run_hidden(call, operands)
        if name in ("empty", "new_empty", "empty_strided") and self._tracker.in_model:
            vars(result.untyped_storage())["is_blank"] = True
        if self._tracker.mixing:
            self._note_mixing(call, operands, result)
        return result

    def _watch(self, name: str, tensor: torch.Tensor, *rest: Any) -> tuple[Any, ...]:
        """Returns the arguments for the call."""
        if name == "data_ptr":
            self._note_pointer(tensor)
        elif rest and not tensor.is_leaf and (source := self._tapper.source_of(tensor)):
            return tensor, self._watching(rest[0], source)
        return tensor, *rest

    def _note_pointer(self, tensor: torch.Tensor) -> None:
        """A kernel such as Triton's fills new tensors through pointers. It is taken to keep the leading dimensions."""
        if not self._tracker.in_model or tensor.layout != torch.strided:
            return
        self._pointed_to = [*self._pointed_to[-31:], tensor]
        rows = [(each, layout) for each in self._pointed_to if isinstance(layout := self._tracker.layout(each), Rows)]
        for blank in self._pointed_to:
            for each, layout in rows if vars(blank.untyped_storage()).get("is_blank") else ():
                if (
                    self._tracker.layout(blank) is None
                    and blank.shape[: layout.dim + 1] == each.shape[: layout.dim + 1]
                ):
                    mark(blank, layout)

    def _watching(self, hook: Callable[..., Any], source: Source) -> Callable[..., Any]:
        """Wraps a hook on a weight's gradient. What it changes in the sum cannot be told for each sample."""

        def watched(grad: torch.Tensor | None) -> Any:
            version, result = None if grad is None else _torch.version_of(grad), hook(grad)
            if self._backward is not None and grad is not None:
                is_same = result is None or result is grad or torch.equal(result, grad)
                if not is_same or version != _torch.version_of(grad):
                    self._backward.blame(source.key, problems.HOOKED)
            return result

        return watched

    def _run_hidden(self, call: Call, operands: list[torch.Tensor]) -> Any:
        """Under no_grad, which may be the inside of an autograd function."""
        result = self._tracker.run(call, operands)
        if call.name in ("detach", "view_as"):
            self._tapper.note_alias(result, operands[0])
        elif self._tracker.in_model and (outputs := call.outputs(result)):
            weights = [self._weights[key] for key in set(map(id, operands)) if key in self._weights]
            self._note_hidden_part([str(weight.key) for weight in weights] * len(outputs))
        return result

    def _note_hidden_part(self, names: list[str]) -> None:
        if self._backward is not None:
            self._backward.has_hidden_part = True
        elif self._forwards and (batch := self._forwards[0]) is not None:
            batch.has_hidden_part = True
            batch.hidden_uses.update(names)

    def _note_mixing(self, call: Call, operands: list[torch.Tensor], result: Any) -> None:
        """Only inside the model. A loss may relate the samples as it likes: each still has its own row."""
        mixing, self._tracker.mixing = self._tracker.mixing, []
        if not self._tracker.in_model:
            return
        if not torch.is_grad_enabled():
            return self._note_hidden_part([])
        if any(tensor.requires_grad for tensor in mixing):
            for output in map(_torch.unwrapped, call.outputs(result)):
                if output.grad_fn is not None:
                    (node, _), _ = anchor_of(output, True)
                    node.metadata[self._tracker.owner, MIXES] = _running_module(self._findings.model)

    def _check_outputs(self, output: Any) -> None:
        """They may combine the samples only as a loss does: into one number, or into one for each two of them."""
        for tensor in tensors_within(output):
            if tensor.grad_fn is None or tensor.numel() < 2:
                continue
            layout = self._tracker.layout(tensor)
            is_reordered = isinstance(layout, Scattered) and len(tensor) == layout.batch.size
            if is_reordered or (isinstance(layout, Mixed) and not layout.is_pairwise):
                (node, _), _ = anchor_of(tensor, not is_reordered)
                node.metadata[self._tracker.owner, MIXES] = f"what gives the model's output of shape {[*tensor.shape]}"

    def _begin_forward(self, model: torch.nn.Module, args: Any, kwargs: Any) -> Any:
        self._forwards.append(None)
        if len(self._forwards) > 1 or self._is_paused() or self._backward is not None or not torch.is_grad_enabled():
            return None
        with _torch.without_function_modes():
            inputs = row_inputs(model, args, kwargs)
        if not inputs:
            return None
        batch = Batch(inputs[0].shape[0], len(self._batches), self._tracker.owner)
        with _torch.without_function_modes():
            inputs = self._find_documents(batch, inputs, kwargs) or inputs
        self._batches.append(batch)
        self._tracker.known.clear()
        self._findings.last_forward = batch.number
        views = {id(tensor): self._take_in(tensor, batch) for tensor in inputs}
        self._forwards[0], self._tracker.in_model = batch, True
        batch.nodes = range(_torch.next_node_number(), sys.maxsize)
        if all(views[id(tensor)] is tensor for tensor in inputs):
            return None
        return tuple(views.get(id(arg), arg) for arg in args), {k: views.get(id(v), v) for k, v in kwargs.items()}

    def _find_documents(self, batch: Batch, inputs: list[torch.Tensor], kwargs: Any) -> list[torch.Tensor]:
        """If the rows are packed, makes `batch` their positions, and returns the inputs that have those."""
        main, positions = inputs[0], kwargs.get("position_ids")
        if not isinstance(positions, torch.Tensor) or main.shape[1:2] != positions.shape[-1:]:
            return []
        if not self._host.wants_documents(kwargs) or len(spans := find_documents(positions, len(main))) == len(main):
            return []
        batch.size = main.shape[1]
        batch.documents = Documents(batch, spans, main.device)
        return [main]

    def _take_in(self, tensor: torch.Tensor, batch: Batch) -> torch.Tensor:
        """An input that was made from selected weights, such as `inputs_embeds`, gets a tap for this pass."""
        is_source = self._tapper.has_source([tensor]) and tensor.requires_grad
        view, dim = tensor.view_as(tensor) if is_source else tensor, 1 if batch.documents else 0
        if dim and not view.is_contiguous():
            view = view.contiguous()
        with _torch.without_function_modes():
            if mark_input(view, batch, dim) and self._tapper.has_source([view]) and is_source:
                self._tapper.adopt(view, Rows(batch, dim, 1))
        return view

    def _end_forward(self, model: torch.nn.Module, args: Any, output: Any) -> None:
        if self._forwards and (batch := self._forwards.pop()) is not None:
            batch.nodes = range(batch.nodes.start, _torch.next_node_number())
            with _torch.without_function_modes():
                self._check_outputs(output)
            self._tracker.in_model = False

    def _run_backward(self, call: Call) -> Any:
        inputs = call.kwargs.get("inputs")
        wanted = tensors_in([list(inputs.values()) if isinstance(inputs, dict) else inputs])
        if inputs is not None and not any(id(tensor) in self._weights for tensor in wanted):
            return call.run()
        roots = _edges(call.args[0] if call.args else call.kwargs.get("tensors"))
        if self._backward is not None:
            self._backward.survey(roots)
            return call.run()
        if self._forwards or not _torch.outside_function_forward():  # its factor is not known yet: see `_on_arrival`
            return call.run()
        with contextlib.ExitStack() as undo:
            against = undo.enter_context(self._host.against()) if self._host.against else None
            scale = self._host.scale()
            backward = Backward(self._weights, self._tracker.owner, scale, against, self._watch_recomputation)
            undo.callback(backward.close)
            undo.callback(setattr, self, "_backward", None)
            undo.callback(setattr, self._tracker, "in_model", self._tracker.in_model)
            self._backward, self._tracker.in_model = backward, True
            undo.callback(setattr, self._tracker.owner, "recomputed", None)
            for param in self._findings.selected.values():
                for key, hook in list((hooks := _torch.gradient_hooks(param)).items()):
                    if id(param) in self._weights and not getattr(hook, "is_the_engines", False):
                        hooks[key] = self._watching(hook, self._weights[id(param)])
                        undo.callback(_put_back, hooks, key, hook)
            backward.survey(roots, self._batches)
            result = call.run()
            backward.finish()
        self._findings.passes += backward.passes.values()
        self._findings.problems = backward.problems | self._findings.problems
        self._host.after_backward(self._findings)
        return result

    def _watch_recomputation(self, node: Any) -> list[Any]:
        """Modes are off in backward. Autograd restores that after each node, also after one that raises."""
        owner, number = self._tracker.owner, _torch.node_number(node)
        batch = owner.recomputed or next((batch for batch in self._batches if number in batch.nodes), None)

        def enter(grads: Any) -> None:
            owner.recomputed = batch
            _torch.push_function_mode(self)

        return [node.register_prehook(enter)]

    def _on_arrival(self, name: str, param: torch.Tensor) -> None:
        if self._backward is not None:
            self._backward.note_arrival(name)
        elif not self._is_paused():
            self._findings.problems.setdefault(name, problems.UNSEEN)


def unwatched() -> contextlib.AbstractContextManager[None]:
    """For the engine's own work on each weight, in which a capture would only slow every attribute down."""
    return _set_aside() if _slots else contextlib.nullcontext()


@contextlib.contextmanager
def _set_aside() -> Iterator[None]:
    aside: list[Capture] = []

    def take_out(modes: list[Any]) -> list[Any]:
        aside.extend(mode for mode in modes if isinstance(mode, Capture))
        return [mode for mode in modes if not isinstance(mode, Capture)]

    _torch.change_function_modes(take_out)
    try:
        yield
    finally:
        _torch.change_function_modes(lambda modes: [*(each for each in aside if each in _slots.values()), *modes])


@contextlib.contextmanager
def _holding(slot: int, capture: Capture) -> Iterator[None]:
    """Compiled code runs eagerly while any capture is open. They may close in any order."""
    if not _slots:
        _eager.enter_context(torch.compiler.set_stance("force_eager"))
    _slots[slot] = capture
    try:
        yield
    finally:
        del _slots[slot]
        if not _slots:
            _eager.close()


def _put_back(hooks: dict[int, Any], key: int, hook: Any) -> None:
    if key in hooks:  # or it has removed itself
        hooks[key] = hook


def _edges(roots: Any) -> list[Edge]:
    is_one = isinstance(roots, torch.Tensor | torch.autograd.graph.GradientEdge)
    return [
        (root.grad_fn if isinstance(root, torch.Tensor) else root.node, root.output_nr)
        for root in ([roots] if is_one else roots)
    ]


def _running_module(model: torch.nn.Module) -> str:
    frame: Any = sys._getframe()
    while frame is not None and not isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
        frame = frame.f_back
    name = next((name for name, candidate in model.named_modules() if candidate is module), "")
    return f"{type(module).__name__} {name!r}" if name else "the model's forward"


def _visible(function: Any, name: str) -> Any:
    """A plain Python function that shows itself to torch function modes."""

    def visible(*args: Any, **kwargs: Any) -> Any:
        if _torch.has_function_mode():
            return torch.overrides.handle_torch_function(visible, (), *args, **kwargs)
        return function(*args, **kwargs)

    visible.__name__ = name
    return visible
