"""The lazy tensor, and how an operator runs on one.

Note [Lazy tensors]
Operators are caught by the dispatcher, below autograd. So C++ and `torch.func` are caught too, backward keeps the lazy
tensor rather than its values, and each operator's schema says what it writes to. A lazy tensor has true sizes and
strides over a storage without memory, so torch itself works out its views. They are lazy too, and share its source.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _torch
from ..patching import Patches
from . import threads
from .source import Address, Source

aten = torch.ops.aten
_NEED_NO_VALUES = {
    getattr(aten, name)
    for name in """empty_like zeros_like ones_like full_like rand_like randn_like randint_like new_empty new_zeros
    new_ones new_full new_empty_strided is_same_size is_pinned record_stream is_set_to""".split()
}
_RESHAPE_IN_PLACE = {aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.as_strided_}
_OVERWRITE = {aten.copy_, aten.fill_, aten.zero_, aten.normal_, aten.uniform_}
_UNMAPPED = 1 << 62  # no memory lies beyond this address


class Placeholder(NamedTuple):
    """A plain tensor over a storage without memory. Only a lazy tensor may show it."""

    data: torch.Tensor

    @classmethod
    @torch.inference_mode(False)
    def of(cls, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "Placeholder":
        _guard_ways_round_the_dispatcher()
        data = _torch.without_memory(LazyTensor, shape, dtype=dtype, device=device)
        _torch.make_plain(data, torch.Tensor)
        _torch.refuse_address(data)
        storage = data.untyped_storage()
        vars(storage)["data_ptr"] = functools.partial(int, _UNMAPPED + (id(storage) << 14))  # savers tell ties by it
        return cls(data)


class Call:
    """An operator with its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs
        self._leaves = _leaves([*args, *kwargs.values()])
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, torch.Tensor)]
        self.lazy = [tensor for tensor in self.tensors if isinstance(tensor, LazyTensor)]
        self.sources = [lazy.source for lazy in self.lazy]  # a read in a pass can turn a parameter into a plain one

    def written(self) -> list["LazyTensor"]:
        outputs = _outputs_of(self.op)
        values = [self.args[at] if at < len(self.args) else self.kwargs.get(name) for at, name in outputs]
        return [leaf for leaf in _leaves(values) if isinstance(leaf, LazyTensor)]

    def span(self, source: Source) -> slice:
        """The elements of the flattened source between the first and the last that are written."""
        size, views = source.shape.numel(), [each for each in self.written() if each.source is source]
        if len(views) != 1 or (view := views[0]).untyped_storage().nbytes() != size * view.itemsize:
            return slice(0, size)
        extent = 1 + sum((length - 1) * stride for length, stride in zip(view.shape, view.stride(), strict=True))
        return slice(view.storage_offset(), view.storage_offset() + (extent if view.numel() else 0))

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


def _leaves(values: Any) -> list[Any]:
    return [leaf for value in values for leaf in (_leaves(value) if isinstance(value, list | tuple) else [value])]


@functools.cache
def _outputs_of(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(_torch.operator_arguments(op))
    return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]


class LazyTensor(torch.Tensor):
    """See Note [Lazy tensors]."""

    first_source: Source
    __torch_function__ = _torch.no_torch_function

    @staticmethod
    def of(source: Source, placeholder: Placeholder) -> "LazyTensor":
        lazy = _torch.as_instance_of(LazyTensor, placeholder.data)
        lazy.first_source = source
        return lazy

    @property
    def source(self) -> Source:
        source = self.first_source
        while source.successor is not None:
            source = source.successor
        return source

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _handler_of(op)(op, args, kwargs or {})

    @property
    def is_all(self) -> bool:
        """Whether it has each element of its source, in their order."""
        has_all_bytes = self.nbytes == self.untyped_storage().nbytes()
        return has_all_bytes and self.is_contiguous() and self.numel() == self.source.shape.numel()

    def is_same(self, other: torch.Tensor) -> bool:
        def place(lazy: LazyTensor) -> object:
            return lazy.source, lazy.dtype, lazy.shape, lazy.stride(), lazy.storage_offset()

        return isinstance(other, LazyTensor) and place(other) == place(self)

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.view(-1).view(self.dtype).to(self.device)
        view = flat.as_strided(self.shape, self.stride(), flat.storage_offset() + self.storage_offset())
        return view.conj() if self.is_conj() else view

    def gathered(self) -> torch.Tensor:
        """Returns its values, not to be written to."""
        threads.claim()
        return LazyTensor.within(self, source.read() if (source := self.source).loan is None else source.loan)

    def become(self, value: torch.Tensor) -> None:
        """Leaves its source for the storage of `value`, as an assignment to `.data` has it."""
        self.source.disown(self)
        with _torch.without_dispatch():
            _torch.DATA.__set__(self, value)
        if isinstance(value, LazyTensor):
            self.first_source = value.source
        else:
            del self.first_source
            _torch.make_plain(self, torch.Tensor)

    # What does not go through an operator

    @property
    def data(self) -> torch.Tensor:
        with _torch.without_dispatch():
            return _adopt(_torch.DATA.__get__(self), self.source)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not self.is_same(value):  # as it is after `lazy.data += 1`
            self.source.rebind(self, value)

    def data_ptr(self) -> int:
        threads.claim()
        offset = int(self.storage_offset()) * self.itemsize
        source, place = self.source, self.untyped_storage().data_ptr() + offset
        return Address.of(source.lend().data_ptr() + offset, source, place)

    const_data_ptr = data_ptr

    def _typed_storage(self) -> Any:
        """What `torch.multiprocessing` sends."""
        threads.claim()
        return _torch.typed_storage(self.source.read().view(-1).view(self.dtype).clone())

    def as_subclass(self, cls: Any) -> Any:
        return self.clone().as_subclass(cls)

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


def _adopt(view: Any, source: Source) -> Any:
    view.first_source = source
    _torch.make_dispatching(view, LazyTensor)
    return view


@functools.cache
def _handler_of(op: Any) -> Any:
    if _torch.is_composite(op):  # autograd would have taken it apart, but inference mode has none
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if op.is_view:
        return _view
    if op.overloadpacket in _NEED_NO_VALUES:
        return _without_values
    if torch.Tag.inplace_view in op.tags:
        return _change_geometry
    return lambda op, args, kwargs: (_communicate if op.namespace == "c10d" else _run)(Call(op, args, kwargs))


def _without_values(op: Any, args: Any, kwargs: Any) -> Any:
    with _torch.without_dispatch():
        return op(*args, **kwargs)


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    result, source = _without_values(op, args, kwargs), args[0].source
    return _adopt(result, source) if isinstance(result, torch.Tensor) else [_adopt(each, source) for each in result]


def _change_geometry(op: Any, args: Any, kwargs: Any) -> Any:
    first = args[0]
    if op is aten.set_.source_Tensor:
        first.data = args[1]
        return first
    if op.overloadpacket not in _RESHAPE_IN_PLACE or isinstance(first, nn.Parameter):
        raise Call(op, args, kwargs).lazy[0].source.cannot(str(op))
    first.source.disown(first)
    return _without_values(op, args, kwargs)


def _run(call: Call) -> Any:
    op = call.op
    if not call.lazy:
        return op(*call.args, **call.kwargs)
    threads.claim()
    written = dict.fromkeys(lazy.source for lazy in call.written())
    sources = dict.fromkeys(call.sources)
    for source in sources:
        if source.loan is not None:
            source.end_loan() if source in written else source.keep(source.loan)
    if (result := call.lazy[0].source.shortcut(call)) is not NotImplemented:
        return result
    if _torch.is_foreach(op) and len(call.args[0]) > 1:
        results = list(map(_run, call.one_by_one()))
        return None if results[0] is None else [each for (each,) in results]
    # The reads come first, since a rank may make one alone. In a write, all ranks go the same way.
    wholes = {source: source.read() for source in sources if source not in written}
    with contextlib.ExitStack() as write_back:
        for source in written:
            first, *others = (lazy for lazy, own in zip(call.lazy, call.sources, strict=True) if own is source)
            needs_values = bool(others) or op.overloadpacket not in _OVERWRITE or not first.is_all
            wholes[source] = write_back.enter_context(source.editing(call, needs_values))
        return _run_on(call, wholes)


def _communicate(call: Call) -> Any:
    """A collective of the program's. Its schema does not say what it writes, and only some ranks may come to it."""
    threads.claim()
    wholes = {source: source.lend() for source in call.sources}
    result = _run_on(call, wholes)
    _torch.await_work(result[-1] if isinstance(result, tuple) else result)
    for source in wholes:
        source.end_loan()
    return result


def _run_on(call: Call, wholes: dict[Source, torch.Tensor]) -> Any:
    pairs = list(zip(call.lazy, call.sources, strict=True))
    plain = {id(lazy): LazyTensor.within(lazy, wholes[source]) for lazy, source in pairs}
    args, kwargs = _torch.tree_map_only(torch.Tensor, lambda each: plain.get(id(each), each), (call.args, call.kwargs))
    result = call.op(*args, **kwargs)
    for lazy, source in pairs:
        if plain[id(lazy)].shape != lazy.shape:
            raise source.cannot(f"the resizing by {call.op}")
    lazy_of = {id(plain[id(lazy)]): lazy for lazy in call.lazy}
    return _torch.tree_map_only(torch.Tensor, lambda tensor: lazy_of.get(id(tensor), tensor), result)


@functools.cache
def _guard_ways_round_the_dispatcher() -> object:
    """Three calls give a tensor the storage of another without an operator. Of a lazy one, they get a whole copy."""
    patches, new_parameter = Patches(), nn.Parameter.__new__

    def plain(data: Any) -> Any:
        return data.gathered().clone() if isinstance(data, LazyTensor) else data

    def make_subclass(cls: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
        return _torch.as_instance_of(cls, plain(data), *args, **kwargs)

    def make_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        return new_parameter(cls, plain(data), requires_grad)

    def before_set_data(target: torch.Tensor, value: torch.Tensor) -> None:
        if isinstance(value, LazyTensor) and not isinstance(target, LazyTensor):
            threads.claim()
            copy = value.within(value.source.read().clone())
            with _torch.without_dispatch():
                _torch.DATA.__set__(value, copy)

    def mark_static(builder: Any, value: torch.Tensor, guard: bool) -> None:
        if not isinstance(value, LazyTensor):  # which stays outside the compiler's graphs
            stock_mark(builder, value, guard)

    stock_mark = getattr(*_torch.static_marking())
    patches.set(*_torch.static_marking(), mark_static)
    patches.set(*_torch.MAKE_SUBCLASS, staticmethod(make_subclass))
    patches.set(nn.Parameter, "__new__", staticmethod(make_parameter))
    return patches, _torch.on_set_data(before_set_data)
