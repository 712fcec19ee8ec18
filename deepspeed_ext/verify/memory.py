"""The peak of a device's allocated memory. On a CPU it is the process's resident memory."""

import contextlib
import ctypes
import gc
from pathlib import Path

from deepspeed.accelerator import get_accelerator


class PeakMemory:
    """Counts from its construction on, above what was in use then."""

    def __init__(self) -> None:
        gc.collect()
        self._on_cpu = get_accelerator().device_name() == "cpu"
        self._before: int | None = None
        if self._on_cpu:
            with contextlib.suppress(OSError, AttributeError):  # it takes Linux and glibc
                ctypes.CDLL(None).malloc_trim(0)  # or pages that were freed would be reused unseen
                Path("/proc/self/clear_refs").write_text("5")
                self._before = _status("VmRSS")
        else:
            get_accelerator().reset_peak_memory_stats()
            self._before = get_accelerator().memory_allocated()

    def bytes(self) -> int | None:
        if self._before is None:
            return None
        return (_status("VmHWM") if self._on_cpu else get_accelerator().max_memory_allocated()) - self._before


def _status(field: str) -> int:
    (line,) = [line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field)]
    return 1024 * int(line.split()[1])
