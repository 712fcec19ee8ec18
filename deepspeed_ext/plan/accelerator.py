"""What torch and DeepSpeed expect of a device that they do not know. The tests' simulated device uses it too."""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from .. import _torch

_AUTOCAST_DOWN = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention".split()
_AUTOCAST_UP = """
    layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss exp log rsqrt pow.Tensor_Scalar
""".split()


def constant(value: object) -> Any:
    return staticmethod(lambda *args, **kwargs: value)


def act_as_cuda(device: str, aten: torch.library.Library, everything: torch.library.Library) -> None:
    """Gives the device autocast, and lets `param.data = ...` cross between it and the host."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl(_torch.can_share_data.__name__, lambda a, b: a.layout == b.layout, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_DOWN + _AUTOCAST_UP:
        aten.impl(name, _autocast(device, name), "AutocastPrivateUse1")


def operator_named(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _autocast(device: str, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device) if name in _AUTOCAST_DOWN else torch.float32

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
            return tensor.to(dtype) if eligible else tensor

        with torch.autocast(device, enabled=False):
            return operator_named(name)(*_torch.tree_map_only(torch.Tensor, cast, args), **kwargs)

    return kernel


def _stream_context(stream: torch.Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else stream


def _default_stream(device: object = None) -> torch.Stream:
    return torch.Stream(stream_id=0, device_index=0, device_type=torch.accelerator.current_stream().device_type)


def device_module() -> types.ModuleType:
    """What torch expects under the device's name, as it has `torch.cuda`. Random numbers are the CPU's."""
    module = types.ModuleType("device")
    vars(module).update(
        Stream=torch.Stream,
        Event=torch.Event,
        stream=_stream_context,
        default_stream=_default_stream,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        device=constant(contextlib.nullcontext()),
        get_amp_supported_dtype=constant([torch.float16, torch.bfloat16]),
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        **dict.fromkeys(["is_available", "is_initialized"], constant(True)),
        **dict.fromkeys(["set_device", "manual_seed_all"], constant(None)),
        device_count=constant(1),
        current_device=constant(0),
    )
    return module


class Accelerator(CPU_Accelerator):
    """A device with streams, for DeepSpeed, whose own ops stay those of the CPU. Each process has one such device."""

    NAME: str
    is_synchronized_device, is_fp16_supported, current_device = constant(False), constant(True), constant(0)
    Stream, Event = torch.Stream, torch.Event
    stream, default_stream = staticmethod(_stream_context), staticmethod(_default_stream)
    pin_memory = DeepSpeedAccelerator.pin_memory

    def __init_subclass__(cls) -> None:
        dtypes = {"BFloat16": "bfloat16", "Half": "half", "Float": "float", "Double": "double", "Byte": "uint8"}
        for name, dtype in (dtypes | {"Int": "int", "Long": "long"}).items():
            make = functools.partial(torch.tensor, dtype=getattr(torch, dtype), device=cls.NAME)
            setattr(cls, f"{name}Tensor", staticmethod(make))

    @classmethod
    def install(cls) -> None:
        """DeepSpeed makes its accelerator while it is imported, and its modules may have kept that object."""
        get_accelerator().__class__ = cls
        backend: Any = importlib.import_module("deepspeed.comm.torch")
        backend.build_shm_op = constant(None)  # this all-reduce for CPUs would go round the process group

    def _torch_pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def _torch_empty_pinned(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.new_empty(shape, pin_memory=True)

    def device(self, device_index: object = None) -> torch.device:
        return torch.device(self.NAME, 0)

    def device_name(self, device_index: int | None = None) -> str:
        return self.NAME if device_index is None else self.current_device_name()

    def current_device_name(self) -> str:
        return f"{self.NAME}:0"

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self.NAME

    def current_stream(self, device_index: object = None) -> torch.Stream:
        return torch.accelerator.current_stream()

    def synchronize(self, device_index: object = None) -> None:
        torch.accelerator.synchronize()

    def set_rng_state(self, new_state: torch.Tensor, device_index: object = None) -> None:
        torch.set_rng_state(new_state)
