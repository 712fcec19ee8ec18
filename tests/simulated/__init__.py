"""A simulated accelerator, so that the code path of GPUs and NCCL runs on a CPU. See docs/development.md."""

from .device import DEVICE, Entry, declare_access, host_waits, install, mark, recording, take_faults

__all__ = ["DEVICE", "Entry", "declare_access", "host_waits", "install", "mark", "recording", "take_faults"]

pytest_plugins = ["simulated.plugin"]
