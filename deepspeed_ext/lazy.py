"""Tensors that have a shape but no values, and get those from the ranks whenever an operator needs them.

Note [Lazy tensors]
Operators are caught below autograd. So backward keeps the lazy tensor rather than its values, and each operator's
schema says what it writes to. A view is lazy too, and a meta tensor says where it lies in its source. Its own memory is
one NaN with strides of 0, whose address torch refuses to hand out. So code that we cannot see raises, or gets NaN.
"""

import abc
import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from . import _torch
from .errors import UnsupportedError

aten = torch.ops.aten
_NEED_NO_VALUES = {
    getattr(aten, name)
    for name in """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_zeros
    new_ones new_full new_empty_strided is_same_size is_pinned record_stream""".split()
}
_OVERWRITE = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_UNMAPPED = 1 << 62  # no memory lies beyond this address


class Source(abc.ABC):
    """One whole tensor, of which each rank keeps a part."""

    name: str
    shape: torch.Size

    @abc.abstractmethod
    def read(self) -> torch.Tensor:
        """Contiguous, and not to be written to."""

    @abc.abstractmethod
    def editing(self, call: "Call", needs_values: bool) -> contextlib.AbstractContextManager[torch.Tensor]:
        """On all ranks. Yields the whole tensor, and keeps what is written to it."""

    def lend(self, to: "LazyTensor") -> torch.Tensor:
        """As `read`, for a caller that keeps only the address."""
        return vars(to).setdefault("lent", self.read())

    def shortcut(self, call: "Call") -> Any:
        """Runs a call whose first tensor is this one's without gathering, or returns `NotImplemented`."""
        return NotImplemented

    def rebind(self, lazy: "LazyTensor", value: torch.Tensor) -> None:
        """Carries out `lazy.data = value`."""
        raise self.cannot("assigning to the `.data` of a view")

    def cannot(self, what: str) -> UnsupportedError:
        return UnsupportedError(
            f'"gather_on_use" cannot follow {what} on {self.name}. Work on a clone(), and copy_() it back.'
        )


class Placeholder(NamedTuple):
    """See Note [Lazy tensors]."""

    data: torch.Tensor
    geometry: torch.Tensor

    @classmethod
    @torch.inference_mode(False)
    def of(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "Placeholder":
        # Not with `torch.empty`, whose dtype and device `zero.Init` overrides.
        nan = torch.empty_strided([8], [1], dtype=torch.uint8, device=device).fill_(255)
        _torch.refuse_address(nan)
        geometry = torch.empty_strided([0], [1], dtype=dtype, device="meta").new_empty(shape)
        # Savers tell tied weights by the address, and split files by the size.
        facts = {"data_ptr": _UNMAPPED + id(storage := nan.untyped_storage()), "nbytes": geometry.nbytes}
        vars(storage).update({name: functools.partial(int, value) for name, value in facts.items()})
        return cls(_spread(nan, geometry), geometry)


def _spread(nan: torch.Tensor, geometry: torch.Tensor) -> torch.Tensor:
    if nan.dtype != geometry.dtype:
        nan = nan.as_strided([8 // nan.itemsize], [1], 0).view(geometry.dtype)
    return nan.as_strided(geometry.shape, [0] * geometry.ndim, 0).data


class Call:
    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        values = (*args, *kwargs.values())  # an operator's lists do not nest
        self._leaves = [leaf for value in values for leaf in (value if isinstance(value, list | tuple) else [value])]
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.lazy = [tensor for tensor in self.tensors if isinstance(tensor, LazyTensor)]

    def written(self) -> list["LazyTensor"]:
        arguments = enumerate(_torch.operator_arguments(self.op))
        outputs = [
            (position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write
        ]
        values = [self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in outputs]
        return [leaf for leaf in _torch.tree_leaves(values) if isinstance(leaf, LazyTensor)]

    def one_by_one(self) -> Iterator["Call"]:
        """For a `_foreach` operator."""
        count = len(self.args[0])
        names = [each.name for each in _torch.operator_arguments(self.op)]

        def item(name: str, value: Any, index: int) -> Any:
            return value[index : index + 1] if isinstance(value, list) or name == "scalars" else value

        for index in range(count):
            args = tuple(item(name, value, index) for name, value in zip(names, self.args, strict=False))
            yield Call(self.op, args, {name: item(name, value, index) for name, value in self.kwargs.items()})

    def __str__(self) -> str:
        numbers = [leaf for leaf in self._leaves if isinstance(leaf, int | float)]
        return f"{self.op.overloadpacket.__name__}({', '.join(f'{number:.6g}' for number in numbers[:8])})"


class LazyTensor(torch.Tensor):
    """See Note [Lazy tensors]."""

    source: Source
    geometry: torch.Tensor
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(source: Source, placeholder: Placeholder) -> "LazyTensor":
        lazy = _torch.as_instance_of(LazyTensor, placeholder.data)
        lazy.source, lazy.geometry = source, placeholder.geometry
        return lazy

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if (result := op.decompose(*args, **kwargs)) is not NotImplemented:  # as autograd would, in inference mode
            return result
        if op.is_view:
            return args[0]._view_by(op, args[1:], kwargs)
        if op.overloadpacket not in _NEED_NO_VALUES:
            return _run(Call(op, args, kwargs))
        with _torch.without_dispatch():
            return op(*args, **kwargs)

    def _view_by(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket is aten.as_strided:  # its gradient would follow the strides of 0
            raise self.source.cannot(str(op))
        if op.overloadpacket is _torch.reshape_alias:  # its strides were worked out from those of 0
            if not _torch.shares_storage(result := self.geometry.reshape(args[0]), self.geometry):
                return self.gathered().reshape(args[0])
        else:
            result = op(self.geometry, *args, **kwargs)

        def lazy(geometry: torch.Tensor) -> LazyTensor:
            with _torch.without_dispatch(), torch.inference_mode(False), torch.no_grad():  # a view is like its base
                return self.of(self.source, Placeholder(_spread(self, geometry), geometry))

        return _torch.tree_map_only(torch.Tensor, lazy, result)

    @functools.cached_property
    def is_all(self) -> bool:
        """It has each element of its source, in their order."""
        geometry = self.geometry
        has_all_bytes = geometry.nbytes == geometry.untyped_storage().nbytes() and geometry.is_contiguous()
        return has_all_bytes and geometry.numel() == self.source.shape.numel()

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.view(-1).view(self.dtype)
        return flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())

    def gathered(self) -> torch.Tensor:
        return self.within(self.source.read())

    # What does not go through an operator

    @property
    def data(self) -> torch.Tensor:
        return _torch.DATA.__get__(self)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not self.is_same(value):  # as it is after `lazy.data += 1`
            self.source.rebind(self, value)

    def is_same(self, other: torch.Tensor) -> bool:
        def place(lazy: LazyTensor) -> object:
            return lazy.source, lazy.dtype, lazy.shape, lazy.stride(), lazy.storage_offset()

        return isinstance(other, LazyTensor) and place(other) == place(self)

    def stride(self, *args: Any, **kwargs: Any) -> Any:
        return self.geometry.stride(*args, **kwargs)

    def storage_offset(self) -> Any:
        return self.geometry.storage_offset()

    def is_contiguous(self, *args: Any, **kwargs: Any) -> bool:
        return self.geometry.is_contiguous(*args, **kwargs)

    def contiguous(self, memory_format: Any = torch.contiguous_format) -> torch.Tensor:
        return self if self.is_contiguous(memory_format=memory_format) else self.clone(memory_format=memory_format)

    def data_ptr(self) -> int:
        return self.within(self.source.lend(self)).data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        array = self.clone().numpy(force=force)
        array.flags.writeable = False  # a write would be lost
        return array

    def tolist(self) -> Any:
        return self.gathered().tolist()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise self.source.cannot("an export through DLPack")

    def __repr__(self, **unused: Any) -> str:  # type: ignore[override]
        return repr(self.gathered())

    def __format__(self, specification: str) -> str:
        return format(self.gathered(), specification)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.gathered().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """On the host, because pickle keeps every tensor until it is through."""
        return self.gathered().to("cpu", copy=True).__reduce_ex__(protocol)


_torch.allow_foreach(LazyTensor)


def _run(call: Call) -> Any:
    op = call.op
    if not call.lazy:
        return op(*call.args, **call.kwargs)
    source = call.lazy[0].source
    if op.namespace == "c10d" or torch.Tag.inplace_view in op.tags or op.overloadpacket is aten.is_set_to:
        raise source.cannot(str(op))
    if (result := source.shortcut(call)) is not NotImplemented:
        return result
    if _torch.is_foreach(op) and len(call.args[0]) > 1:
        results = list(map(_run, call.one_by_one()))
        return None if results[0] is None else [each for (each,) in results]
    with contextlib.ExitStack() as write_back:
        wholes: dict[Source, torch.Tensor] = {}
        for lazy in call.written():
            if lazy.source not in wholes:
                is_alone = sum(other.source is lazy.source for other in call.lazy) == 1
                needs_values = not (op.overloadpacket in _OVERWRITE and lazy.is_all and is_alone)
                wholes[lazy.source] = write_back.enter_context(lazy.source.editing(call, needs_values))
        wholes |= {each: each.read() for each in dict.fromkeys(lazy.source for lazy in call.lazy) if each not in wholes}
        plain = {id(lazy): lazy.within(wholes[lazy.source]) for lazy in call.lazy}
        if op.overloadpacket in _torch.FACTORIZE_BY_STRIDES and id(call.args[0]) in plain:
            plain[id(call.args[0])] = (
                plain[id(call.args[0])].mT.contiguous().mT
            )  # backward sees no contiguous one either
        args, kwargs = _torch.tree_map_only(LazyTensor, lambda lazy: plain[id(lazy)], (call.args, call.kwargs))
        result = op(*args, **kwargs)
        if any(plain[id(lazy)].shape != lazy.shape for lazy in call.lazy):
            raise source.cannot(f"the resizing by {op}")
    lazy_of = {id(plain[id(lazy)]): lazy for lazy in call.lazy}
    return _torch.tree_map_only(torch.Tensor, lambda tensor: lazy_of.get(id(tensor), tensor), result)
