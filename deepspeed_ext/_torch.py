"""Every private name of torch's that the package uses. `check` looks for them all when an engine starts."""

import contextlib
import ctypes
import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils import _foreach_utils
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from .errors import UnsupportedError

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map_only"]

F = TypeVar("F", bound=Callable[..., Any])

PRIVATE_NAMES = """
    autograd.profiler._is_profiler_enabled
    _C._are_functorch_transforms_active _C._current_autograd_node _C._current_graph_task_id _C._nn.linear
    _C._storage_Use_Count _C._will_engine_execute_node Tensor._version UntypedStorage._cdata
    autograd._is_checkpoint_valid autograd.Variable._execution_engine utils._pytree
    distributed.distributed_c10d._get_default_store distributed.distributed_c10d._set_pg_timeout
    distributed.ProcessGroup._allgather_base distributed.ProcessGroup._reduce_scatter_base
    distributed.ProcessGroup._device_types distributed.ProcessGroup._get_backend
    distributed.ProcessGroup._register_backend distributed.ProcessGroup._set_default_backend
    distributed.ProcessGroup._get_sequence_number_for_group distributed.distributed_c10d._world
    distributed.ProcessGroupGloo._Options._devices distributed.ProcessGroupGloo._Options._timeout
    _C._is_fwd_grad_enabled
    _C._functions.MmBackward0._saved_mat2 _C._functions.AddmmBackward0._saved_mat2
    _chunk_cat _foreach_add_ _foreach_copy_ _foreach_mul_ _foreach_norm _foreach_zero_
    _C._DisableFuncTorch _C._functorch.get_unwrapped _C._functorch.is_functorch_wrapped_tensor Tensor._backward_hooks
    _C._DisableAutocast _C._autograd._get_current_graph_task_keep_graph _C._autograd._top_saved_tensors_default_hooks
    _C._functions.AccumulateGrad _C._is_alias_of _C._is_torch_function_mode_enabled Tensor._base
    autograd._get_sequence_nr _C._FunctionBase._sequence_nr ops.aten.mm.default._schema utils._device
    _C._DisableTorchDispatch _C._disabled_torch_function_impl Tensor._make_subclass
    Tensor._make_wrapper_subclass Tensor._typed_storage Tensor._cdata Tensor._lazy_clone _C._is_cow_tensor
    ops.aten._has_compatible_shallow_copy_type _has_compatible_shallow_copy_type
    _C._dynamo.guards._empty_strided_cpu _C._dynamo.guards._empty_strided_cuda _C._dynamo.guards._reinterpret_tensor
    _dynamo Tensor._use_count _C._dispatch_keys nn.Module._apply distributed.Work.unbox
    nn.Module._load_from_state_dict
    _C._dispatch_has_kernel_for_dispatch_key _C._set_throw_on_mutable_data_ptr
    utils._foreach_utils._foreach_supported_types ops.aten._foreach_norm ops.aten._foreach_mul_ ops.aten._foreach_div_
    overrides._get_current_function_mode_stack overrides._pop_mode overrides._push_mode utils._python_dispatch
""".split()
FOR_THE_PLAN = """
    utils.backend_registration._setup_privateuseone_for_python_backend _register_device_module
    _C._distributed_c10d.FakeProcessGroup._create_internal ops.aten._pin_memory
    ops.aten._scaled_dot_product_flash_attention ops.aten._scaled_dot_product_efficient_attention
    _C._distributed_c10d.FakeWork ops.aten._to_copy ops.aten._grouped_mm
    _C._acc.DeviceGuard _C._autograd.DeviceType
""".split()
OF_MODULES = ["_buffers", "_parameters", "_forward_hooks", "_forward_pre_hooks", "_load_state_dict_pre_hooks"]
OF_SCHEDULERS = ["_last_lr", "_schedulers", "optimizer.step._wrapped_by_lr_sched", "optimizer._opt_called"]


def check(names: list[str] = PRIVATE_NAMES) -> None:
    optimizer = torch.optim.SGD([torch.empty(0, device="cpu")])
    schedulers = torch.optim.lr_scheduler
    scheduler = schedulers.ChainedScheduler([schedulers.ConstantLR(optimizer)])
    note_step(optimizer)
    for owner, own in ((torch, names), (torch.nn.Module(), OF_MODULES), (scheduler, OF_SCHEDULERS)):
        require_names(owner, own, f"torch {torch.__version__}", "docs/support.md lists the versions that are tested.")


def loads_plainly(module: torch.nn.Module) -> bool:
    """Whether loading a state dict only copies its own tensors."""
    method = getattr(module._load_from_state_dict, "__func__", None)
    return method is torch.nn.Module._load_from_state_dict and not module._load_state_dict_pre_hooks


def require_names(owner: Any, names: list[str], release: str, remedy: str) -> None:
    for name in names:
        try:
            operator.attrgetter(name)(owner)
        except AttributeError:
            raise UnsupportedError(f"deepspeed_ext relies on {name}, which {release} does not have. {remedy}") from None


def profiled(name: str) -> Callable[[F], F]:
    """Names a function's calls for torch's profiler. While that is off, it only reads a flag."""
    profiler = torch.autograd.profiler

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not profiler._is_profiler_enabled:
                return function(*args, **kwargs)
            with profiler.record_function(f"deepspeed_ext: {name}"):
                return function(*args, **kwargs)

        return cast(F, call)

    return decorate


# The number of the backward pass that this thread is running, or -1.
graph_task: Callable[[], int] = torch._C._current_graph_task_id


def inside_autograd() -> bool:
    return graph_task() != -1


def current_node() -> Any:
    return torch._C._current_autograd_node()


def after_this_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_reaches_all_leaves() -> bool:
    """False in `autograd.grad` and in `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def backward_reaches(param: torch.Tensor) -> bool:
    with contextlib.suppress(RuntimeError):  # raised for the inputs of `autograd.grad`
        return bool(torch._C._will_engine_execute_node(torch.autograd.graph.get_gradient_edge(param).node))
    return False


inside_func_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active


def keeps_graph() -> bool:
    """Inside autograd: `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr


def node_number(node: Any) -> int:
    """Each thread numbers its autograd nodes in the order in which it makes them."""
    return int(node._sequence_nr())


# The pack and unpack functions in force, or None.
saved_tensors_hooks: Callable[[], Any] = functools.partial(torch._C._autograd._top_saved_tensors_default_hooks, False)


has_function_mode: Callable[[], bool] = torch._C._is_torch_function_mode_enabled


def push_function_mode(mode: Any) -> None:
    torch.overrides._push_mode(mode)


def change_function_modes(change: Callable[[list[Any]], list[Any]]) -> None:
    """The list begins with the lowest, which a default device insists on being."""
    modes = [torch.overrides._pop_mode() for _ in torch.overrides._get_current_function_mode_stack()][::-1]
    for mode in sorted(change(modes), key=lambda mode: not isinstance(mode, DeviceContext)):
        push_function_mode(mode)


def operator_arguments(overload: Any) -> list[Any]:
    return list(overload._schema.arguments)


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor beneath the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def gradient_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    return tensor._backward_hooks or {}


def overrides_operators(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


# What a tensor is a view of.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
# False in the `forward` of an `autograd.Function`, and in a backward pass that it starts. Seldom elsewhere.
outside_function_forward: Callable[[], bool] = torch._C._is_fwd_grad_enabled


def outside_func_transforms() -> Any:
    """A block whose new tensors `torch.func` does not wrap. A wrapped one in `param.data` crashes the process."""
    return torch._C._DisableFuncTorch()


def without_graph(function: F) -> F:
    """As `no_grad` outside inference mode, but cheaper where that holds already, as it does in backward."""
    guarded = torch.inference_mode(False)(torch.no_grad()(function))

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        is_needed = torch.is_grad_enabled() or torch.is_inference_mode_enabled()
        return (guarded if is_needed else function)(*args, **kwargs)

    return cast(F, run)


# Rises with each write in place, unless that goes through `.data`.
version_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")


def is_sole_owner(tensor: torch.Tensor) -> bool:
    """Autograd can hand two parameters views of one gradient; writing to either would change both."""
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2)


AccumulateGrad = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
without_autocast, without_function_modes = torch._C._DisableAutocast, torch._C.DisableTorchFunction
add_each, copy_each, multiply_each = torch._foreach_add_, torch._foreach_copy_, torch._foreach_mul_
norm_each, zero_each = torch._foreach_norm, torch._foreach_zero_
builtin_linear, chunk_cat = torch._C._nn.linear, torch._chunk_cat
PARAMETER_TABLE = "_parameters"
DATA: Any = torch.Tensor.data
without_dispatch = torch._C._DisableTorchDispatch
no_torch_function: Any = torch._C._disabled_torch_function_impl
as_instance_of: Any = torch.Tensor._make_subclass
without_memory: Any = torch.Tensor._make_wrapper_subclass
can_share_data, typed_storage = torch._has_compatible_shallow_copy_type, torch.Tensor._typed_storage
is_unwritten: Callable[[torch.Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
# Counts a tensor's Python object, and any references from C++.
references_to = torch.Tensor._use_count  # type: ignore[attr-defined]
refuse_address = torch._C._set_throw_on_mutable_data_ptr
MAKE_SUBCLASS, APPLY = (torch.Tensor, "_make_subclass"), (torch.nn.Module, "_apply")
HOOK_TABLES = "_forward_pre_hooks", "_forward_hooks"


def static_marking() -> tuple[type, str]:
    """What the compiler calls for each parameter of a module that it meets."""
    from torch._dynamo.variables.builder import VariableBuilder  # which takes a second

    return VariableBuilder, "mark_static_input"


def new_empty(dtype: torch.dtype, device: torch.device, shape: Any = (0,)) -> torch.Tensor:
    """Not with `torch.empty`, whose dtype and device `zero.Init` overrides."""
    with torch.inference_mode(False):
        return torch.empty_strided([0], [1], dtype=dtype, device=device).new_empty(shape, dtype=dtype)


_INDUCTORS: Any = torch._C._dynamo.guards
_CPU = torch.device("cpu")


def empty_each(forms: Any, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """`forms` has the shapes and the strides, as tuples. Inductor's allocator takes a third of the usual time."""
    if device == _CPU:
        return list(map(_INDUCTORS._empty_strided_cpu, *forms, itertools.repeat(dtype)))
    if device.type == "cuda" and device.index == torch.cuda.current_device():
        return list(map(_INDUCTORS._empty_strided_cuda, *forms, itertools.repeat(dtype)))
    return [torch.empty_strided(*form, dtype=dtype, device=device) for form in zip(*forms, strict=True)]


def stretch_of(flat: torch.Tensor, start: int, length: int) -> torch.Tensor:
    """As `narrow` of a contiguous tensor, in a third of the time. It checks no bounds, and is no view to autograd."""
    if flat.is_cpu or flat.is_cuda:
        return _INDUCTORS._reinterpret_tensor(flat, (length,), (1,), start)
    return flat.narrow(0, start, length)


def watch_writes(tensor: torch.Tensor) -> bool:
    """Marks its storage as copy-on-write, so that `is_unwritten` holds until a write. Some allocators rule that out."""
    try:
        tensor._lazy_clone()
    except RuntimeError:
        return False
    return True


# With these dispatch keys, a tensor's operators go to the `__torch_dispatch__` of its class. torch sets them only when
# it makes a tensor, so we find them in its `TensorImpl` and switch them there.
_KEY: Any = torch.DispatchKey
PYTHON_KEYS: int = (torch._C.DispatchKeySet(_KEY.Python) | torch._C.DispatchKeySet(_KEY.PythonTLSSnapshot)).raw_repr()
NO_PYTHON_KEYS = ~PYTHON_KEYS
_LARGEST_TENSOR_IMPL = 208  # bytes, as torch asserts


@functools.cache
def _offset_of_keys() -> int:
    probe = torch.empty_strided([0], [1], device="cpu")
    keys = torch._C._dispatch_keys(probe).raw_repr()
    for offset in range(0, _LARGEST_TENSOR_IMPL, 8):  # they come last, at a place that differs between releases
        if ctypes.c_uint64.from_address(probe._cdata + offset).value == keys:
            return offset
    raise UnsupportedError(f"deepspeed_ext cannot find the dispatch keys of a tensor in torch {torch.__version__}.")


def key_set_of(tensor: torch.Tensor) -> ctypes.c_uint64:
    """Valid for as long as the tensor lives, unless `torch.utils.swap_tensors` gets it."""
    return ctypes.c_uint64.from_address(tensor._cdata + _offset_of_keys())


def make_dispatching(tensor: Any, subclass: type) -> None:
    tensor.__class__ = subclass
    key_set_of(tensor).value |= PYTHON_KEYS


def make_plain(tensor: Any, plain_class: type) -> None:
    key_set_of(tensor).value &= NO_PYTHON_KEYS
    tensor.__class__ = plain_class


def is_composite(operator: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return operator.namespace == "aten" and has_kernel(operator.name(), _KEY.CompositeImplicitAutograd)


def on_set_data(callback: Callable[[torch.Tensor, torch.Tensor], None]) -> object:
    """Before `target.data = value`, if either has `PYTHON_KEYS`. It lasts as long as the result."""
    is_compatible = torch.ops.aten._has_compatible_shallow_copy_type.default

    def check(target: torch.Tensor, value: torch.Tensor) -> bool:
        callback(target, value)
        with without_dispatch():
            return bool(is_compatible(target, value))

    library = torch.library.Library("aten", "IMPL")
    library.impl(is_compatible, check, "PythonTLSSnapshot")
    return library


def await_work(boxed: Any) -> None:
    """For what an operator of `c10d` returns."""
    if isinstance(boxed, torch.ScriptObject) and (work := dist.Work.unbox(boxed)) is not None:
        work.wait()


def allow_foreach(subclass: Any) -> None:
    """`clip_grad_norm_` then takes all its instances in one call."""
    _foreach_utils._foreach_supported_types.append(subclass)


def foreach_operator(name: str) -> Any:
    return getattr(torch.ops.aten, f"_foreach_{name}")


def is_foreach(operator: Any) -> bool:
    return bool(operator.__name__.startswith("_foreach_"))


_PRODUCTS = torch._C._functions.MmBackward0, torch._C._functions.AddmmBackward0  # type: ignore[attr-defined]


def saved_second_matrix(output: torch.Tensor) -> Any:
    """The very view that autograd keeps of a linear layer's weight, or None if torch has made a batched product."""
    node: Any = output.grad_fn
    if type(node) not in _PRODUCTS:  # a view follows it
        node = node.next_functions[0][0]
    return node._saved_mat2 if type(node) in _PRODUCTS else None


def buffer_table(module: torch.nn.Module) -> dict[str, torch.Tensor | None]:
    return module._buffers


def per_group_lists(scheduler: Any) -> Iterator[tuple[Any, str]]:
    """Where a scheduler, or one inside it, may keep a list with an item for each of the optimizer's groups."""
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from per_group_lists(inner)
    for name in ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"):
        yield scheduler, name


def is_schedulers_wrapper(step: Any) -> bool:
    """A scheduler wraps its optimizer's `step`, to warn if it is stepped first."""
    return hasattr(step, "_wrapped_by_lr_sched")


def note_step(optimizer: Any) -> None:
    optimizer._opt_called = True


def start_all_gather(group: Any, output: torch.Tensor, own: torch.Tensor) -> Any:
    """torch's public function takes as long again for its checks and logging."""
    return group._allgather_base(output, own)


def start_reduce_scatter(group: Any, own: torch.Tensor, summand: torch.Tensor) -> Any:
    return group._reduce_scatter_base(own, summand)


def default_store() -> dist.Store:
    return distributed_c10d._get_default_store()


def process_groups() -> list[dist.ProcessGroup]:
    return [group for group in list(distributed_c10d._world.pg_map) if isinstance(group, dist.ProcessGroup)]


def collectives_started(group: Any) -> int | None:
    """None if its backend does not count them."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def timeouts_of(group: Any) -> list[timedelta]:
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return [timeout for option in options if (timeout := getattr(option, "_timeout", None))]


def set_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    distributed_c10d._set_pg_timeout(timeout, group)


def gloo_group(store: dist.Store, rank: int, size: int, device: Any, timeout: timedelta) -> dist.ProcessGroup:
    """Assembled by hand, because `new_group` would need the ranks outside the group to call it too."""
    backend: Any = dist.ProcessGroupGloo
    options = backend._Options()
    options._devices, options._timeout = [device], timeout
    group = dist.ProcessGroup(store, rank, size)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
    group._register_backend(
        torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend(store, rank, size, options)
    )
    return group


# For the plan's hollow device


def add_python_device(name: str, module: Any, on_use: Callable[[], None]) -> None:
    """torch calls `on_use` whenever it asks for the device's type."""

    class Guard(torch._C._acc.DeviceGuard):
        def type_(self) -> Any:
            on_use()
            return torch._C._autograd.DeviceType.PrivateUse1

    vars(module).update(_initialized=True, _is_in_bad_fork=lambda: False, guard=Guard())
    torch.utils.backend_registration._setup_privateuseone_for_python_backend(name, module, device_guard=module.guard)


def fake_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    return torch._C._distributed_c10d.FakeProcessGroup._create_internal(rank, size)


def finished_work() -> Any:
    return torch._C._distributed_c10d.FakeWork().boxed()


def with_cpu_kernel(overload: Any, args: Any, kwargs: Any) -> Any:
    return overload.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)


@functools.cache
def signature_of(overload: Any) -> tuple[dict[int, str], int]:
    """The positions and names of the arguments that it writes, and the number of its results."""
    arguments = enumerate(overload._schema.arguments)
    return {n: x.name for n, x in arguments if x.alias_info and x.alias_info.is_write}, len(overload._schema.returns)


PIN, TO_COPY, GROUPED_MM = torch.ops.aten._pin_memory, torch.ops.aten._to_copy, torch.ops.aten._grouped_mm
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
