"""The device as a DeepSpeed accelerator. DeepSpeed's own ops stay those of the CPU."""

import functools
import importlib
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.accelerator.abstract_accelerator import DeepSpeedAccelerator
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator

from .device import BACKEND, DEVICE
from .in_torch import default_stream, stream_context

_MEMORY = 80 << 30


def _constructor(dtype: torch.dtype) -> Any:
    return staticmethod(functools.partial(torch.tensor, dtype=dtype, device=DEVICE))


def _constant(value: object) -> Any:
    return staticmethod(lambda *args, **kwargs: value)


class SimulatedAccelerator(CPU_Accelerator):
    is_synchronized_device = _constant(False)
    is_fp16_supported = _constant(True)
    communication_backend_name = _constant(BACKEND)
    device = _constant(torch.device(DEVICE, 0))
    current_device = _constant(0)
    current_device_name = _constant(f"{DEVICE}:0")
    total_memory = _constant(_MEMORY)

    Stream, Event = torch.Stream, torch.Event
    stream = staticmethod(stream_context)
    default_stream = staticmethod(default_stream)

    BFloat16Tensor, HalfTensor = _constructor(torch.bfloat16), _constructor(torch.float16)
    FloatTensor, DoubleTensor = _constructor(torch.float32), _constructor(torch.float64)
    ByteTensor, IntTensor, LongTensor = _constructor(torch.uint8), _constructor(torch.int32), _constructor(torch.int64)

    pin_memory = DeepSpeedAccelerator.pin_memory

    def _torch_pin_memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def _torch_empty_pinned(self, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        return tensor.new_empty(shape, pin_memory=True)

    def device_name(self, device_index: int | None = None) -> str:
        return DEVICE if device_index is None else f"{DEVICE}:0"  # each process has one device

    def on_accelerator(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == DEVICE

    def current_stream(self, device_index: object = None) -> torch.Stream:
        return torch.accelerator.current_stream()

    def synchronize(self, device_index: object = None) -> None:
        torch.accelerator.synchronize()

    def set_rng_state(self, new_state: torch.Tensor, device_index: object = None) -> None:
        torch.set_rng_state(new_state)

    def memory_stats(self, device_index: object = None) -> dict[str, int]:
        return torch.accelerator.memory_stats()

    def memory_allocated(self, device_index: object = None) -> int:
        return torch.accelerator.memory_allocated()

    def max_memory_allocated(self, device_index: object = None) -> int:
        return torch.accelerator.max_memory_allocated()

    def reset_peak_memory_stats(self, device_index: object = None) -> None:
        torch.accelerator.reset_peak_memory_stats()

    def available_memory(self, device_index: object = None) -> int:
        return _MEMORY - self.memory_allocated()

    memory_reserved = memory_cached = memory_allocated
    max_memory_reserved = max_memory_cached = max_memory_allocated
    reset_max_memory_allocated = reset_max_memory_cached = reset_peak_memory_stats


def register() -> None:
    # DeepSpeed makes its accelerator while it is imported, and its modules may have kept that object.
    accelerator = get_accelerator()
    accelerator.__class__, accelerator._name = SimulatedAccelerator, DEVICE
    # This all-reduce for CPUs would go round the process group.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
