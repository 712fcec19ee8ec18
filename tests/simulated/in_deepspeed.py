"""The device as a DeepSpeed accelerator. DeepSpeed's own ops stay those of the CPU."""

import torch
from deepspeed.accelerator import get_accelerator

from deepspeed_ext.plan.accelerator import Accelerator, constant

from .device import BACKEND, DEVICE

_MEMORY = 80 << 30


class SimulatedAccelerator(Accelerator):
    NAME = DEVICE
    communication_backend_name, total_memory = constant(BACKEND), constant(_MEMORY)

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
    SimulatedAccelerator.install()
    get_accelerator()._name = DEVICE
