"""The Python half of a torch device: `torch.sim`, the backend of collectives, autocast, and raw pointers."""

import functools
import warnings
from collections.abc import Callable
from datetime import timedelta
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from deepspeed_ext.plan.accelerator import act_as_cuda, device_module

from .device import BACKEND, DEVICE, declare_access

BARRIER_WARNING = "barrier.*using the device"  # asks which device is meant, and there is one
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def register(native: ModuleType) -> None:
    torch.utils.rename_privateuse1_backend(DEVICE)
    torch._register_device_module(DEVICE, module := device_module())
    module._initialized, module._is_in_bad_fork = True, lambda: False
    native.adopt_operators("aten")
    aten, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([aten, everything])
    act_as_cuda(DEVICE, aten, everything)
    _register_collectives(native)
    _watch_raw_pointers()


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

    def declaring(step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def declared(optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            params = [param for group in optimizer.param_groups for param in group["params"] if param.grad is not None]
            declare_access(f"{type(optimizer).__name__}.step", [param.grad for param in params], params)
            return step(optimizer, *args, **kwargs)

        return declared if step.__module__.startswith("deepspeed.ops.") else step

    torch.Tensor.tolist, torch.Tensor.numpy = reading(torch.Tensor.tolist), reading(torch.Tensor.numpy)
    # A step hook would count as the program's, and send every update down the path that runs those.
    with_hooks = torch.optim.Optimizer.profile_hook_step
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda step: with_hooks(declaring(step)))
