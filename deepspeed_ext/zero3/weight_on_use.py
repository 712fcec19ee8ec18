"""A partitioned weight under "gather_on_use".

Note [Covering]
A *covered* parameter has a class that hands each torch function a lazy tensor in its place. While it is partitioned,
its data is a placeholder of the true shape. Inside a pass, a `GatheredParameters` block or DeepSpeed's own code, a
whole parameter is a plain one, so those pay nothing.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from .. import _torch
from ..comm.group import CommGroup, Run
from ..comm.ops import Kind, Op, Vote
from ..comm.rank_sync import RankSync
from ..comm.shard_server import ServedShards
from ..comm.streams import Streams
from ..comm.world import name_world, one_per_world
from ..errors import UnsupportedError
from ..lazy import Call, LazyTensor, Source
from ..patching import Patches
from ..reduction.gather import read_alone
from ..reduction.layout import ShardLayout
from . import disk
from .params import AVAILABLE, NOT_AVAILABLE, has_partition, is_gathered_by_user, placeholder_of
from .partitioned_use import is_plain_parameter

WEIGHT = "weight_on_use"  # the parameter's attribute


class Provider(Protocol):
    def whole(self, weight: "WeightOnUse") -> torch.Tensor: ...
    def note_write(self) -> None: ...


class WeightOnUse(Source):
    """Owns the parameter's class and placeholder. See Note [Covering]."""

    def __init__(self, param: Any, name: str) -> None:
        """All ranks must come to it."""
        self.param, self.name, self.shape, self.is_active = param, name, torch.Size(param.ds_shape), True
        self.group, self.device = CommGroup.of(param.ds_process_group), torch.empty(0, device=param.device).device
        self.placeholder = placeholder_of(param)
        self.provider: Provider = _Unowned.of(self)
        self.references = 0  # when the program last gathered it
        self.lent: torch.Tensor | None = None
        self._patches = Patches()
        self._patches.set(param, WEIGHT, self)
        for method in ("all_gather", "all_gather_coalesced", "partition"):
            self._patches.set(param, method, functools.partial(_in_deepspeed, param, getattr(param, method)))
        self.cover()

    @staticmethod
    def is_possible(param: Any) -> bool:
        """Quantized weights stay empty."""
        is_plain = is_plain_parameter(param) and has_partition(param)
        return is_plain and (param.nvme_swapper if disk.is_on_disk(param) else param.ds_tensor).dtype == param.dtype

    def cover(self) -> bool:
        """Returns whether it has."""
        param = self.param
        if self.is_active and param.ds_status is NOT_AVAILABLE:
            param.__class__ = nn.Parameter
            param.data = self.placeholder.data
        elif not self.is_active or param.ds_status is not AVAILABLE or is_gathered_by_user(param):
            return False
        param.__class__ = Covered
        return True

    def uncover(self) -> None:
        self.param.__class__ = nn.Parameter

    def suspend(self) -> None:
        """Leaves the parameter as it is without the key."""
        self.is_active = False
        self.uncover()
        if self.param.ds_status is NOT_AVAILABLE:
            self.param.data = self.placeholder.data.new_empty(0)

    def resume(self) -> None:
        self.is_active = weight_of(self.param) is self
        if self.placeholder.data.dtype != self.param.dtype:
            self.placeholder = placeholder_of(self.param)
        self.cover()

    def remove(self) -> None:
        self.suspend()
        self._patches.undo()

    def alias(self) -> LazyTensor:
        """Autograd takes it for a view of the parameter."""
        with _torch.without_subclass_functions():
            lazy: Any = self.param.as_subclass(LazyTensor)
        lazy.source, lazy.geometry = self, self.placeholder.geometry
        _torch.DATA.__set__(lazy, self.placeholder.data)  # or it would keep a whole parameter's memory
        return lazy

    def read(self) -> torch.Tensor:
        with _torch.without_subclass_functions():
            return self.param.data.contiguous() if self.param.ds_status is AVAILABLE else self.provider.whole(self)

    def lend(self, to: LazyTensor) -> torch.Tensor:
        """All views get addresses in one copy, which lasts until the next pass or write."""
        if self.lent is None:
            self.lent = self.read().clone()
            vars(self.lent)["checksum"] = _checksum(self.lent)
            _lenders.add(self)
        return self.lent

    def take_back_loan(self) -> None:
        lent, self.lent = self.lent, None
        if lent is not None and not _checksum(lent).equal(vars(lent)["checksum"]):
            raise self.cannot("a write through data_ptr()")

    @contextlib.contextmanager
    def editing(self, call: Call, needs_values: bool) -> Iterator[torch.Tensor]:
        """The first rank's result counts, as it does when a model is built."""
        param = self.param
        self.take_back_loan()
        RankSync.of(self.group).require_all(Op(Kind.WRITE_TO, self.name, param.ds_id))
        with torch.inference_mode(False):
            whole = (
                self.read()
                if needs_values or param.ds_status is AVAILABLE
                else self.placeholder.data.new_empty(self.shape)
            )
        yield whole
        self.group.all_gather(whole.view(-1), [Run(0, 0, whole.numel())])()
        disk.write_back(param, whole)
        torch.autograd.graph.increment_version(param.ds_tensor)  # so that the master weights follow
        param.ds_secondary_tensor = None
        self.provider.note_write()

    def assign(self, value: torch.Tensor) -> None:
        """Carries out `param.data = value`."""
        if isinstance(value, Covered):
            value = value.data
        if (value.shape, value.dtype) != (self.shape, self.placeholder.data.dtype):
            raise UnsupportedError(
                f"{self.name} is partitioned as {self.placeholder.data.dtype} of shape {tuple(self.shape)}, and cannot "
                f"become {value.dtype} of shape {tuple(value.shape)}. Cast or resize it before it is partitioned."
            )
        if not (lazy := LazyTensor.of(self, self.placeholder)).is_same(value):
            lazy.copy_(value.detach().clone() if isinstance(value, LazyTensor) else value.detach())  # it may be a view


_lenders: "weakref.WeakSet[WeightOnUse]" = weakref.WeakSet()


def take_back_loans() -> None:
    while _lenders:
        _lenders.pop().take_back_loan()


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(-1).view({1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)).sum()


def weight_of(param: Any) -> WeightOnUse | None:
    return param.__dict__.get(WEIGHT)


def weights_in(params: Iterable[Any]) -> list[WeightOnUse]:
    return list(filter(None, map(weight_of, params)))


def remove_weights(model: nn.Module) -> None:
    """Those of `zero.Init` or of another engine, for the engine that takes charge of the model."""
    for weight in weights_in(model.parameters()):
        weight.remove()


@contextlib.contextmanager
def updating(params: Iterable[Any]) -> Iterator[None]:
    """Around any engine's update, because another engine on its model may have the key."""
    take_back_loans()
    weights = weights_in(params)
    for weight in weights:
        weight.param.__class__ = nn.Parameter
    try:
        yield
    finally:
        for weight in weights:
            if weight.is_active and not is_gathered_by_user(weight.param):
                weight.param.__class__ = Covered


@contextlib.contextmanager
def emptied(params: Iterable[Any]) -> Iterator[None]:
    """A block in which partitioned weights are empty, as DeepSpeed's checkpoints expect."""
    take_back_loans()
    active = [weight for weight in weights_in(params) if weight.is_active]
    for weight in active:
        weight.suspend()
    try:
        yield
    finally:
        for weight in active:
            weight.resume()


def _in_deepspeed(first: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around a method of DeepSpeed's that gathers or partitions the listed parameters, or else its own."""
    listed = args[0] if args else kwargs.get("param_list", kwargs.get("params"))
    weights = weights_in([first] if listed is None else listed)
    for weight in weights:
        weight.uncover()
    try:
        return method(*args, **kwargs)
    finally:
        for weight in weights:
            if weight.param.ds_status is NOT_AVAILABLE:
                weight.cover()


_OF_THE_PARAMETER = {
    *(
        getattr(torch.Tensor, name)
        for name in """size dim numel nelement element_size is_floating_point is_complex get_device
        register_hook register_post_accumulate_grad_hook requires_grad_ retain_grad detach_ __len__ __dir__""".split()
    ),
    torch.autograd.grad,
    torch.autograd.backward,
    _torch.can_share_data,
}
_PROPERTIES_WITH_VALUES = {"T", "H", "mT", "mH", "real", "imag", "__cuda_array_interface__"}
_NOT_OPERATORS = {
    getattr(torch.Tensor, name)
    for name in "data_ptr numpy tolist __format__ __dlpack__ stride is_contiguous contiguous".split()
}


class Covered(nn.Parameter):
    """See Note [Covering]."""

    weight_on_use: WeightOnUse

    def __new__(cls, data: Any = None, requires_grad: bool = True, **attributes: Any) -> Any:
        """Libraries make a parameter like another with `type(param)(...)`."""
        return nn.Parameter(data, requires_grad)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_property = getattr(func, "__name__", "") in ("__get__", "__set__", "__delete__")
        if func.__self__.__name__ not in _PROPERTIES_WITH_VALUES if is_property else func in _OF_THE_PARAMETER:
            with _torch.without_subclass_functions():
                return func(*args, **(kwargs or {}))
        params: dict[int, tuple[LazyTensor, Covered]] = {}

        def alias(param: Covered) -> LazyTensor:
            lazy = param.weight_on_use.alias()
            params[id(lazy)] = lazy, param
            return lazy

        if func in (torch.Tensor.view_as, torch.Tensor.expand_as) and args[0] is args[-1]:
            return alias(args[0])  # the way to find a parameter's node in autograd's graph
        args, kwargs = _torch.tree_map_only(Covered, alias, (args, kwargs or {}))
        if not params:
            raise UnsupportedError(
                f'"gather_on_use" cannot find the weight among the arguments of {func}. Pass a list.'
            )
        result = (getattr(LazyTensor, func.__name__) if func in _NOT_OPERATORS else func)(*args, **kwargs)
        return params[id(result)][1] if id(result) in params else result

    @property
    def data(self) -> torch.Tensor:
        if not _torch.has_subclass_functions():
            return _torch.DATA.__get__(self)
        with torch.inference_mode(False):
            return LazyTensor.of(self.weight_on_use, self.weight_on_use.placeholder).data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.weight_on_use.assign(value) if _torch.has_subclass_functions() else _torch.DATA.__set__(self, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.weight_on_use.read(), self.requires_grad))

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.data.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.data.to("cpu", copy=True), self.requires_grad).__reduce_ex__(protocol)


class _Unowned:
    """Provides the weights that no engine has. Serves their shards to ranks that read alone."""

    def __init__(self, group: CommGroup, device: torch.device) -> None:
        self._rank_sync = RankSync.of(group)
        self._weights: weakref.WeakValueDictionary[int, WeightOnUse] = weakref.WeakValueDictionary()
        self._served = ServedShards("weights", Streams(device), self._look_up, None)
        self._rank_sync.presence.shard_server.add(self._served, device)
        self._rank_sync.check(Op(Kind.START))  # from here on, the ranks can ask each other

    @staticmethod
    def of(weight: WeightOnUse) -> "_Unowned":
        name_world(weight.device)
        unowned = one_per_world((_Unowned, weight.group), lambda: _Unowned(weight.group, weight.device))
        unowned._weights[weight.param.ds_id] = weight
        unowned.note_write()
        return unowned

    def whole(self, weight: WeightOnUse) -> torch.Tensor:
        param, number = weight.param, weight.param.ds_id
        with torch.inference_mode(False), torch.no_grad():
            own = disk.partition_of(param).to(weight.device)
            if Vote.ALONE not in self._rank_sync.check(Op(Kind.GATHER, number), Vote.OPTIONAL | Vote.READS).votes:
                return weight.group.stack(own).view(-1)[: param.ds_numel].view(weight.shape)
            layouts = {number: ShardLayout(param, weight.shape, weight.group, own.dtype)}
            return read_alone(layouts, [own], self._served, self._rank_sync, weight.device, None)[0]

    def note_write(self) -> None:
        self._served.publish()

    def _look_up(self, number: int) -> torch.Tensor | None:
        return None if (weight := self._weights.get(number)) is None else disk.peek(weight.param)
