"""Makes the hollow device known to torch, DeepSpeed and our kernels, as one GPU of many. It cannot be undone."""

import contextlib
import dataclasses
import functools
import importlib
import os
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
from deepspeed.ops.op_builder.builder import OpBuilder

from .. import _torch
from ..ops import kernels
from . import operators
from .ledger import LEDGER

DEVICE = "hollow"
# For a device that it does not know, torch would put these together from others. CUDA has a kernel for each.
_FUSED = "copy_ index.Tensor native_layer_norm native_group_norm convolution convolution_backward".split()
_AUTOCAST_DOWN = "linear matmul mm bmm addmm baddbmm einsum conv1d conv2d scaled_dot_product_attention".split()
_AUTOCAST_UP = """
    layer_norm group_norm softmax.int log_softmax.int nll_loss mse_loss exp log rsqrt pow.Tensor_Scalar
""".split()
_libraries: list[torch.library.Library] = []  # their kernels last as long as they do


def install() -> None:
    _torch.check(_torch.FOR_THE_PLAN)
    _torch.add_python_device(DEVICE, device_module())
    torch.accelerator.synchronize = constant(None)
    torch.autograd.set_multithreading_enabled(False)
    aten, c10d, everything = _libraries[:] = [torch.library.Library(name, "IMPL") for name in ("aten", "c10d", "_")]
    for name in ("alltoall_base_", "allgather_into_tensor_coalesced_"):  # the fake backend's would copy, or refuse
        c10d.impl(name, _collective, "PrivateUse1")
    everything.fallback(operators.run, "PrivateUse1")
    for operator in [*map(_operator, _FUSED), _torch.TO_COPY.default, _torch.GROUPED_MM.default]:
        aten.impl(operator, functools.partial(operators.run, operator), "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl("scaled_dot_product_attention", _attention, key)
    act_as_cuda(DEVICE, aten, everything)

    accelerator = get_accelerator()  # DeepSpeed's modules may have kept this object
    accelerator.__class__ = _HollowAccelerator
    OpBuilder.load = constant(_NoOps())
    importlib.import_module("deepspeed.comm.torch").build_shm_op = constant(None)
    torch.nn.Parameter.__repr__ = constant("a parameter")  # type: ignore[method-assign]  # stage 3 formats each one
    importlib.import_module("deepspeed.runtime.zero.muon.muon_optimizer")  # or each job's process would, for a second
    names = [field.name for field in dataclasses.fields(kernels.Kernels) if field.name != "native"]
    kernels.native_kernels = constant(kernels.Kernels(True, **dict.fromkeys(names, _kernel)))


def join_ranks(ranks: int) -> None:
    """As the first. The others do not exist, and collectives move nothing."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks), MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    dist.Backend.register_backend("fake", _torch.fake_backend, devices=["cpu", DEVICE])
    dist.init_process_group("fake", rank=0, world_size=ranks, store=dist.HashStore())


def constant(value: object) -> Any:
    return staticmethod(lambda *args, **kwargs: value)


def _kernel(*args: Any, **kwargs: Any) -> None:
    """Our kernels allocate nothing. What they touch is the engine's."""
    for tensor in _torch.tree_leaves((args, kwargs)):
        if isinstance(tensor, torch.Tensor) and (found := LEDGER.find(tensor)) and found.kind == "activations":
            found.kind = "buffers"


def _collective(*args: Any, **kwargs: Any) -> Any:
    _kernel(*args)
    return _torch.finished_work()


class _NoOps:
    """In place of each of DeepSpeed's compiled libraries."""

    def __getattr__(self, name: str) -> Any:
        return constant(0)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **unused: Any,
) -> torch.Tensor:
    """As CUDA chooses: one kernel that keeps no scores. Only the one without a mask lets heads share their keys."""
    query, key, value = (each if each.dim() == 4 else each.flatten(0, -3)[None] for each in (query, key, value))
    if attn_mask is None and query.size(-1) == value.size(-1):
        return _torch.flash_attention(query, key, value, dropout_p, is_causal)[0]
    if (sharing := query.size(1) // key.size(1)) > 1:
        key, value = key.repeat_interleave(sharing, 1), value.repeat_interleave(sharing, 1)
    if attn_mask is not None:
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:-1], key.size(-2))
    return _torch.efficient_attention(query, key, value, attn_mask, True, dropout_p, is_causal)[0]


def act_as_cuda(device: str, aten: torch.library.Library, everything: torch.library.Library) -> None:
    """Gives the device autocast, and lets `param.data = ...` cross between it and the host."""
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        aten.impl(_torch.can_share_data.__name__, lambda a, b: a.layout == b.layout, key)
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in _AUTOCAST_DOWN + _AUTOCAST_UP:
        aten.impl(name, _autocast(device, name), "AutocastPrivateUse1")


def _operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _autocast(device: str, name: str) -> Callable[..., Any]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        dtype = torch.get_autocast_dtype(device) if name in _AUTOCAST_DOWN else torch.float32

        def cast(tensor: torch.Tensor) -> torch.Tensor:
            eligible = tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_cpu
            return tensor.to(dtype) if eligible else tensor

        with torch.autocast(device, enabled=False):
            return _operator(name)(*_torch.tree_map_only(torch.Tensor, cast, args), **kwargs)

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


class _HollowAccelerator(Accelerator):
    NAME = DEVICE
    communication_backend_name = constant("fake")
    total_memory = available_memory = constant(1 << 60)
