"""torch's operators on hollow tensors: meta kernels give the shapes, and only what is small is computed.

Note [Hollow tensors]
torch's fake tensors take their shapes from the same meta kernels, but would not do here. They are a subclass, where
stage 3 needs plain parameters. They have no values, so Transformers takes its path for tracing, with other masks and
more copies. And under a dispatch mode autograd adds out of place. A hollow tensor is a plain tensor on a device of our
own, whose memory is mapped but not written. Masks, positions and indices hold their true values.
"""

import contextlib
import functools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch

from .. import _torch
from .._torch import TorchDispatchMode, tree_map_only
from .ledger import LEDGER, seen_on

aten = torch.ops.aten
# The most elements in any tensor of an operator that is computed.
_MOST_FLOATS, _MOST_INTEGERS, _MOST_FOR_A_SHAPE = 1 << 15, 1 << 22, 1 << 27
_ONLY_ALLOCATE = (aten.empty.memory_format, aten.empty_strided.default)
_LIBRARIES = (
    contextlib.__file__,
    *(f"{Path(file).parent}/" for file in (torch.__file__, deepspeed.__file__, _torch.__file__)),
)
guesses: list[str] = []  # the lines at which a forward pass has depended on weights or data


class _Shape(NamedTuple):
    size: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_shapes: dict[Any, Any] = {}


def run(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """The device's kernel for any operator."""
    if operator is aten.resize_.default and torch.Size(args[1]).numel() > args[0].numel():
        return args[0].set_(run(aten.new_empty.default, *args[:2]))
    if _changes_no_values(operator):
        return _torch.with_cpu_kernel(operator, args, kwargs)
    tensors = list(_tensors_in((*args, *kwargs.values())))
    place = "host" if _is_for_the_host(tensors, kwargs) else "device"
    writes, count = _torch.signature_of(operator)
    if written := [args[position] if position < len(args) else kwargs.get(name) for position, name in writes.items()]:
        _write(operator, args, kwargs, tensors, place, list(_tensors_in(written)))
        if count in (0, len(written)):
            return None if not count else written[0] if count == 1 else tuple(written)
    is_pinned = bool(kwargs.pop("pin_memory", False)) or operator is _torch.PIN.default
    operator, args = (aten.clone.default, args[:1]) if operator is _torch.PIN.default else (operator, args)
    values = None
    if (shapes := _shapes_of(operator, args, kwargs)) is None or (
        place == "host" and not all(t.is_cpu for t in tensors)
    ):
        _note_read(tensors)
    if shapes is None:  # they depend on the values
        if any(tensor.numel() > _MOST_FOR_A_SHAPE for tensor in tensors):
            raise NotImplementedError(f"{operator} needs the values of a large tensor")
        shapes = _describe(values := _compute(operator, args, kwargs))
    results = _allocate(shapes, place, is_pinned)
    fresh = list(_tensors_in([results]))
    if values is None and operator not in _ONLY_ALLOCATE and _is_cheap(tensors, fresh):
        with contextlib.suppress(RuntimeError, IndexError):  # as on values that were never computed
            values = _compute(operator, args, kwargs)
    for result, value in zip(fresh, _tensors_in([values]), strict=False):
        if value.shape == result.shape:
            _on_host(result).copy_(value)
    if operator is aten.topk.default:  # a router, which at its best spreads the tokens evenly
        choices = args[0].size(args[2] if len(args) > 2 else -1)
        _on_host(fresh[1]).copy_(torch.arange(fresh[1].numel(), device="cpu").view(fresh[1].shape) % choices)
    if tensors:
        _mark_guesses(fresh, tensors, values is not None)
    return results


class HollowHost(TorchDispatchMode):
    """Makes the host's tensors hollow too, since offloaded state would not fit on a laptop."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(_tensors_in((*args, *kwargs.values())))
        if any(type(tensor) in types and _torch.overrides_operators(tensor) for tensor in tensors):  # it goes first
            return NotImplemented
        is_ours = (
            operator.namespace == "aten" and not _changes_no_values(operator) and _is_for_the_host(tensors, kwargs)
        )
        return run(operator, *args, **kwargs) if is_ours else operator(*args, **kwargs)


@functools.cache
def _changes_no_values(operator: Any) -> bool:
    is_about_storage = operator.overloadpacket in (aten.set_, aten.is_set_to, aten.is_pinned)
    return bool(operator.is_view or is_about_storage or torch.Tag.inplace_view in operator.tags)


def _tensors_in(values: Any) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


def _is_for_the_host(tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
    device = kwargs.get("device")
    return all(tensor.is_cpu for tensor in tensors) if device is None else device.type == "cpu"


def _write(
    operator: Any, args: Any, kwargs: Any, tensors: list[torch.Tensor], place: str, written: list[torch.Tensor]
) -> None:
    if operator is aten.record_stream.default:
        return
    if any(out is each and not out.numel() for out in kwargs.values() for each in written):  # it has yet to be resized
        shapes = _describe(_on_meta(operator, args, kwargs))
        for out, made in zip(written, _tensors_in([_allocate(shapes, place)]), strict=False):
            out.set_(made)  # type: ignore[call-overload]
    if is_cheap := _is_cheap(tensors, written):
        with contextlib.suppress(RuntimeError, IndexError):
            _compute(operator, args, kwargs)
    _mark_guesses(written, [] if operator is aten.fill_.Scalar else tensors, is_cheap)


def _is_cheap(inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> bool:
    most = _MOST_FLOATS if any(output.is_floating_point() for output in outputs) else _MOST_INTEGERS
    return all(tensor.numel() <= most for tensor in inputs + outputs)


def _on_host(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.is_cpu else seen_on("host", tensor)


def _compute(operator: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map_only(torch.Tensor, _on_host, (args, kwargs))
    return operator(*args, **kwargs | {"device": torch.device("cpu")} if "device" in kwargs else kwargs)


def _on_meta(operator: Any, args: Any, kwargs: Any) -> Any:
    def like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    args, kwargs = tree_map_only(torch.Tensor, like, (args, kwargs))
    is_placed = any(argument.name == "device" for argument in _torch.operator_arguments(operator))
    return operator(*args, **kwargs | {"device": torch.device("meta")} if is_placed else kwargs)


def _describe(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _Shape(value.shape, value.stride(), value.dtype)
    return tuple(map(_describe, value)) if isinstance(value, list | tuple) else value


def _shapes_of(operator: Any, args: Any, kwargs: Any) -> Any:
    """None if the meta kernel cannot tell. A model's layers repeat, so few calls come as far as that."""
    key = operator, _describe(args), _describe(list(kwargs.items())), tuple(map(type, args))
    if key not in _shapes:
        try:
            _shapes[key] = _describe(_on_meta(operator, args, kwargs))
        except RuntimeError:
            if not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}.intersection(operator.tags):
                raise
            _shapes[key] = None
    return _shapes[key]


def _allocate(shapes: Any, place: str, is_pinned: bool = False) -> Any:
    if isinstance(shapes, _Shape):
        return LEDGER.allocate(place, *shapes, is_pinned)
    return tuple(_allocate(each, place) for each in shapes) if isinstance(shapes, tuple) else shapes


def _has_guesses(tensors: list[torch.Tensor]) -> bool:
    return any(found.is_guess if (found := LEDGER.find(t)) else t.is_floating_point() for t in tensors)


def _mark_guesses(outputs: list[torch.Tensor], inputs: list[torch.Tensor], is_computed: bool) -> None:
    for output in outputs:
        if found := LEDGER.find(output):
            found.is_guess = (output.is_floating_point() and not is_computed) or _has_guesses(inputs)


def _note_read(tensors: list[torch.Tensor]) -> None:
    is_in_forward = LEDGER.kind == "activations" and not _torch.inside_autograd()
    if is_in_forward and _has_guesses([t for t in tensors if not t.is_floating_point()] or tensors):
        guesses.append(models_line(traceback.extract_stack()))


def models_line(frames: list[traceback.FrameSummary]) -> str:
    """The innermost one that is not of torch, DeepSpeed or this package."""
    own = (each for each in reversed(frames) if not each.filename.startswith(_LIBRARIES))
    return next((f"{Path(each.filename).name}:{each.lineno}" for each in own), "")
