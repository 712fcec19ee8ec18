"""The state of one ZeRO-3 parameter on this rank, whichever engine has it.

Note [Writes to whole weights]
A whole weight is a plain parameter, so that a pass pays nothing for laziness. Its storage is marked copy-on-write,
which costs no copy. torch takes that mark off whenever it hands the memory out for writing, also by way of `.data` or
`data_ptr()`. Before a weight without the mark stops being whole, this rank's shard goes back into its partition.
"""

import contextlib
import enum
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from deepspeed.runtime.torch_autocast import get_comm_dtype, has_comm_dtype
from torch import nn

from .. import _torch
from ..comm.group import CommGroup
from ..errors import UnsupportedError
from ..lazy import LazyTensor, Placeholder, Source, end_loans
from ..ops.rebind import IN_PYTHON
from ..patching import Patches
from ..reduction.layout import ShardLayout
from . import disk
from .params import AVAILABLE, NOT_AVAILABLE, is_gathered_by_user

WEIGHT = "zero_weight"  # the parameter's attribute


class State(enum.Enum):
    PARTITIONED = enum.auto()  # the parameter is lazy, or else empty as in DeepSpeed
    WHOLE = enum.auto()  # it is a plain parameter: persistent, in a pass, or in a `GatheredParameters` block
    CACHED = enum.auto()  # it is lazy, and this rank has the values at hand. The program cannot tell that.


PARTITIONED, WHOLE, CACHED = State


class Access(Protocol):
    """How the program gets at a weight that is not whole."""

    name: str
    engines_provider: Any

    def prepare(self) -> None: ...
    def storage(self) -> Source: ...
    def leave_storage(self) -> None: ...
    def assign(self, value: torch.Tensor) -> None: ...


class LazyParameter(LazyTensor, nn.Parameter):
    zero_weight: "Weight"

    def __new__(cls, data: Any = None, requires_grad: bool = True, **attributes: Any) -> Any:
        """Libraries make a parameter like another with `type(param)(...)`."""
        return nn.Parameter(data, requires_grad)

    @property
    def source(self) -> Source:
        return self.zero_weight.access.storage()

    @LazyTensor.data.setter  # type: ignore[attr-defined]
    @torch.overrides.wrap_torch_function(lambda self, value: (value,))  # modes see it, as they see torch's own
    def data(self, value: torch.Tensor) -> None:
        if not self.is_same(value):
            self.zero_weight.access.assign(value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(nn.Parameter(self.gathered(), self.requires_grad))

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        return memo.setdefault(id(self), nn.Parameter(self.gathered().clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return nn.Parameter(self.gathered().to("cpu", copy=True), self.requires_grad).__reduce_ex__(protocol)


_torch.allow_foreach(LazyParameter)


class Weight:
    """Owns the parameter's state, and with it its class, its data and DeepSpeed's `ds_status`."""

    __slots__ = """state whole param is_lazy is_its_partition _is_watched _is_converted calls hollow shape layout home
        dtype device empty access _no_swapping __weakref__""".split()

    def __init__(self, param: Any, make_access: Callable[["Weight"], Access]) -> None:
        self.param, self.shape = param, torch.Size(param.ds_shape)
        self.state = PARTITIONED if param.ds_status is NOT_AVAILABLE else WHOLE
        self.is_lazy = self.is_its_partition = False
        self.whole: Any = None if self.state is PARTITIONED else param.data
        # `whole` is our own copy. None until it is first shown. See Note [Writes to whole weights].
        self._is_watched: bool | None = False
        self._no_swapping = weakref.ref(param)  # `swap_tensors` refuses it then, rather than take its state away
        self.calls = IN_PYTHON  # an engine's kernels have quicker ones
        self.hollow: Any = None  # what a lazy parameter shows
        self.layout = ShardLayout(param, self.shape, CommGroup.of(param.ds_process_group), param.dtype)
        self.home = _torch.new_empty(param.dtype, param.device).device  # where the ranks gather it
        self._take_form(param.dtype, self.home)
        self.access = make_access(self)
        vars(param)[WEIGHT] = self
        for method in ("all_gather", "all_gather_coalesced", "partition"):
            vars(param)[method] = functools.partial(_in_deepspeed, param, getattr(param, method))

    @property
    def stored_dtype(self) -> torch.dtype:
        return (self.param.nvme_swapper if disk.is_on_disk(self.param) else self.param.ds_tensor).dtype

    @property
    def is_quantized(self) -> bool:
        return self.stored_dtype != self.dtype and not self.stored_dtype.is_floating_point

    # Transitions

    def install(self, whole: torch.Tensor, is_copy: bool = True) -> None:
        """From partitioned to whole. Unless it `is_copy`, `whole` lies in the partition."""
        self.cache(whole, is_copy)
        if self.state is CACHED:
            self.uncover()

    def cache(self, whole: torch.Tensor, is_copy: bool = True) -> None:
        """From partitioned to cached, or to whole if it is not lazy."""
        assert self.state is PARTITIONED
        if self._is_converted:
            whole, is_copy = whole.to(self.device, self.dtype), True
        self.state, self.whole = CACHED, whole
        self.is_its_partition, self._is_watched = not is_copy, None if is_copy else False
        if not self.is_lazy:
            self.uncover()

    def unwatch(self) -> torch.Tensor:
        """Returns `whole`. An allocator does not know its own memory while that is copy-on-write."""
        self.whole.data_ptr()
        return self.whole

    def uncover(self) -> None:
        """From cached to whole."""
        assert self.state is CACHED
        param = self.param
        if self._is_watched is None:
            self._is_watched = self.calls.watch_writes(self.whole)
        if self.is_lazy:
            self.calls.rebind([param], [self.whole], nn.Parameter, False, False)
        else:
            param.data = self.whole
        param.ds_status, self.state = AVAILABLE, WHOLE

    def cover(self) -> None:
        """From whole to cached, if it is lazy."""
        assert self.state is WHOLE
        if self.is_lazy:
            self.keep_writes()
            self.state = CACHED
            self._show_partitioned()

    def free(self) -> None:
        """From whole or cached to partitioned. Whatever was written since `keep_writes` is dropped."""
        state, self.state, self.whole, self.is_its_partition = self.state, PARTITIONED, None, False
        if state is WHOLE:
            self._show_partitioned()

    def _show_partitioned(self) -> None:
        param = self.param
        param.ds_status = NOT_AVAILABLE
        if self.is_lazy:
            self.calls.rebind([param], [self.hollow], LazyParameter, True, False)
        else:
            param.data = self.empty

    # Writes

    def is_unwritten(self) -> bool:
        return bool(self._is_watched) and self.calls.is_unwritten(self.param, self.whole)

    def keep_writes(self) -> None:
        """For a whole weight. See Note [Writes to whole weights]."""
        param = self.param
        if self._is_watched and self.calls.is_unwritten(param, self.whole):
            return
        if self.is_its_partition and param.is_set_to(self.whole) and _torch.shares_storage(param, param.ds_tensor):
            return
        if param.ds_status is not AVAILABLE or not self._can_be_lazy():
            return
        if is_gathered_by_user(param):  # the block's end decides what becomes of a write
            return
        self.check_shape(param)
        with torch.inference_mode(False), torch.no_grad(), _torch.outside_func_transforms():
            if not param.is_set_to(self.whole):
                param.data = param.data.contiguous()
                self.whole, self._is_watched, self.is_its_partition = param.data, False, False
            if not _torch.shares_storage(self.whole, param.ds_tensor):
                self.store(self.whole)
            self.watch_again()

    def watch_again(self) -> None:
        """The partition and the whole weight are alike. An array of numpy's would write unseen."""
        if self._is_watched:
            self._is_watched = self.whole.untyped_storage().resizable() and self.calls.watch_writes(self.whole)

    def store(self, whole: torch.Tensor, span: slice = slice(0, None)) -> None:
        """Copies this rank's shard of the flattened `whole` into the partition, as far as it lies in `span`."""
        param, layout = self.param, self.layout
        start, stop = max(span.start, layout.start), min(layout.stop if span.stop is None else span.stop, layout.stop)
        param.ds_secondary_tensor = None
        if start >= stop:
            return
        with disk.editing(param) as partition:
            own, values = partition[start - layout.start : stop - layout.start], whole.detach().view(-1)[start:stop]
            if (travels_as := get_comm_dtype(param) if has_comm_dtype(param) else whole.dtype) != own.dtype:
                values = values.to(own.device)  # what has only lost digits on its way keeps them
                values = torch.where(values == own.to(travels_as).to(values.dtype), own, values.to(own.dtype))
            own.copy_(values)

    def check_shape(self, value: torch.Tensor) -> None:
        if value.shape != self.shape:
            raise UnsupportedError(
                f"{self.access.name} is partitioned with shape {tuple(self.shape)}, and cannot become "
                f"{tuple(value.shape)}. Resize it before it is partitioned, or put a new parameter in its place."
            )

    # Lazy or empty

    def make_lazy(self) -> None:
        """All ranks must come to the first call."""
        param = self.param
        if not self.shape.numel():
            param.data = self.empty
        if self.is_lazy or not self._can_be_lazy():
            return
        _follow_casts()
        vars(param).pop("item", None)  # DeepSpeed's leaves the weight whole on this rank
        self.access.prepare()
        self.is_lazy = True
        if self.hollow is None:
            self.hollow = Placeholder.of(self.shape, self.dtype, self.device).data
        if self.state is PARTITIONED:
            self._show_partitioned()

    def _can_be_lazy(self) -> bool:
        """Quantized weights, and other classes of parameters, stay empty."""
        return type(self.param) is nn.Parameter and self.layout.numel > 0 and not self.is_quantized

    def make_empty(self) -> None:
        """Leaves the parameter as DeepSpeed has it."""
        if self.is_lazy and self.state is not WHOLE:
            self.free()
            _torch.make_plain(self.param, nn.Parameter)
            self.param.data = self.empty
        self.is_lazy = False

    def follow(self) -> None:
        """Takes the state and the form from the parameter, after code that is not ours has had it, empty."""
        param = self.param
        if param.ds_status is NOT_AVAILABLE:
            self.state, self.whole, self.is_its_partition = PARTITIONED, None, False
            if not self.shape.numel():  # it is never lazy, and DeepSpeed has left it with shape (0,)
                param.data = self.empty
        elif self.state is PARTITIONED or not param.is_set_to(self.whole):
            self.state, self.whole, self._is_watched, self.is_its_partition = WHOLE, param.data, False, False
        if (param.dtype, param.device) != (self.dtype, self.device):
            self.convert(param.dtype, param.device)

    def note_gathered(self) -> None:
        """DeepSpeed's code has just made it whole."""
        self.follow()
        self._is_watched = self.layout.group.size > 1 and self.calls.watch_writes(self.whole)

    def move_home(self, device: torch.device) -> None:
        """To the device of an engine. Lightning moves a model to the CPU after each of its loops."""
        if (self.home, self.device) != (device, device):
            self.home = device
            self.free()
            self.convert(self.dtype, device)

    def convert(self, dtype: torch.dtype, device: torch.device) -> None:
        """As in DeepSpeed, the partition stays as it is, and each gather converts."""
        self.access.leave_storage()
        self._take_form(dtype, device)
        if self.state is not WHOLE:
            is_lazy = self.is_lazy
            self.make_empty()
            self.param.data = self.empty
            self.make_lazy() if is_lazy else None

    def _take_form(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype, self.device = dtype, device
        self.empty = _torch.new_empty(dtype, device, [0] if self.shape.numel() else self.shape)
        self._is_converted = (dtype != self.stored_dtype and not self.is_quantized) or device != self.home
        self.hollow = Placeholder.of(self.shape, dtype, device).data if self.is_lazy else None


def weights_in(params: Iterable[Any]) -> list[Weight]:
    return [weight for param in params if param is not None and (weight := vars(param).get(WEIGHT))]


def make_empty(params: Iterable[Any]) -> list[Weight]:
    """Returns the weights that were lazy."""
    end_loans()
    lazy = [weight for weight in weights_in(params) if weight.is_lazy]
    for weight in lazy:
        weight.make_empty()
    return lazy


@contextlib.contextmanager
def emptied(params: Iterable[Any]) -> Iterator[None]:
    """A block in which partitioned weights are empty, as DeepSpeed's code expects them."""
    lazy = make_empty(params := list(params))
    try:
        yield
    finally:
        for weight in weights_in(params):
            weight.follow()
        for weight in lazy:
            weight.make_lazy()


@contextlib.contextmanager
def handed_over(params: Iterable[Any]) -> Iterator[None]:
    """Around the building of an engine, which DeepSpeed does on empty weights. They stay so unless it takes charge."""
    for weight in weights_in(params := list(params)):
        if weight.state is WHOLE:
            weight.keep_writes()
    lazy = make_empty(params)
    try:
        yield
    except BaseException:
        for weight in lazy:
            weight.follow()
            weight.make_lazy()
        raise


def _in_deepspeed(first: Any, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Around a method of DeepSpeed's that gathers or partitions the listed parameters, or else its own."""
    listed = args[0] if args else kwargs.get("param_list", kwargs.get("params"))
    with emptied([first] if listed is None else listed):
        return method(*args, **kwargs)


@functools.cache
def _follow_casts() -> Patches:
    """`module.float()` and `.cpu()` then gather nothing."""
    patches, stock = Patches(), getattr(*_torch.APPLY)

    def apply(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not (weights := weights_in(module.parameters(recurse=False))):
            return stock(module, *args, **kwargs)
        for weight in weights:
            if weight.state is WHOLE:
                weight.keep_writes()
        with emptied(weight.param for weight in weights):
            return stock(module, *args, **kwargs)

    patches.set(*_torch.APPLY, apply)
    return patches
