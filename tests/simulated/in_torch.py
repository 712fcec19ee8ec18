"""The Python half of a torch device: `torch.sim`, the backend of collectives, autocast, and raw pointers."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map_only

from .device import BACKEND, DEVICE, declare_access

BARRIER_WARNING = "barrier.*using the device"  # asks which device is meant, and there is one
_AUTOCAST_DOWN = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention".split()
_AUTOCAST_UP = "layer_norm group_norm nll_loss mse_loss exp log rsqrt pow.Tensor_Scalar".split()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def register(native: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, _device_module())
    native.adopt_operators("aten")
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # `param.data = ...` may cross devices, as with CUDA
        aten.impl("_has_compatible_shallow_copy_type", lambda a, b: a.layout == b.layout, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_DOWN + _AUTOCAST_UP:
        aten.impl(name, _autocast(name), "AutocastPrivateUse1")
    _register_collectives(native)
    _watch_raw_pointers()


def stream_context(stream: torch.Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else stream


def default_stream(device: object = None) -> torch.Stream:
    return torch.Stream(stream_id=0, device_index=0, device_type=torch.accelerator.current_stream().device_type)


def _device_module() -> ModuleType:
    module = ModuleType(f"torch.{DEVICE}")
    vars(module).update(
        Stream=torch.Stream,
        Event=torch.Event,
        stream=stream_context,
        default_stream=default_stream,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        synchronize=torch.accelerator.synchronize,
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        set_device=lambda device: None,
        device=lambda device: contextlib.nullcontext(),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # The device draws from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
    )
    return module


def _autocast(name: str) -> Callable[..., Any]:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.aten, packet), overload or "default")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(DEVICE) if name in _AUTOCAST_DOWN else torch.float32

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
            return tensor.to(dtype) if eligible else tensor

        with torch.autocast(DEVICE, enabled=False):
            return operator(*tree_map_only(torch.Tensor, cast, args), **kwargs)

    return kernel


def _register_collectives(native: ModuleType) -> None:
    dist.Backend.register_backend(BACKEND, native.make_backend, devices=[DEVICE])
    warnings.filterwarnings("ignore", BARRIER_WARNING)
    # torch offers these three for its own backends alone.
    set_timeout, count = distributed_c10d._set_pg_timeout, dist.ProcessGroup._get_sequence_number_for_group

    def backend_of(group: dist.ProcessGroup) -> Any:
        return next((group._get_backend(device) for device in group._device_types if device.type == DEVICE), None)

    def set_timeout_here_too(timeout: timedelta, group: dist.ProcessGroup | None = None) -> None:
        backend = backend_of(group or dist.group.WORLD)
        return set_timeout(timeout, group) if backend is None else native.set_timeout(backend, timeout)

    def count_here_too(group: dist.ProcessGroup) -> int:
        return count(group) if (backend := backend_of(group)) is None else native.collectives_started(backend)

    distributed_c10d._set_pg_timeout = set_timeout_here_too
    dist.ProcessGroup._get_sequence_number_for_group = count_here_too
    torch._C._distributed_c10d.Backend.options = property(lambda own: SimpleNamespace(_timeout=native.timeout_of(own)))


def _watch_raw_pointers() -> None:
    def reading(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def read(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor.is_cpu:
                declare_access(method.__name__, read=[tensor])
            return method(tensor, *args, **kwargs)

        return read

    def before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
        if type(optimizer).__module__.startswith("deepspeed.ops."):
            params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
            declare_access(f"{type(optimizer).__name__}.step", [param.grad for param in params], params)

    torch.Tensor.tolist, torch.Tensor.numpy = reading(torch.Tensor.tolist), reading(torch.Tensor.numpy)
    register_optimizer_step_pre_hook(before_step)
