"""Accounts for an engine's time and memory: to the monitor, and on an out-of-memory error."""

import contextlib
from collections.abc import Iterator

import torch

from ..gradients.phase import Phase
from ..log import size
from ..training.memory import KINDS, held_bytes, remedies
from .parts import Training


@contextlib.contextmanager
def accounting(training: Training, phase: str) -> Iterator[None]:
    """Around "forward", "backward" or "update". Evaluation and probes count as none of those."""
    recorder = training.recorder
    try:
        if recorder and (phase != "forward" or torch.is_grad_enabled()) and Phase.PROBING not in training.window.phases:
            with recorder.measuring(phase):
                yield
        else:
            yield
    except (RuntimeError, MemoryError) as error:
        if _is_out_of_memory(error) and "deepspeed_ext:" not in str(getattr(error, "__notes__", error)):
            _add_note(error, _memory_note(training, phase, error))
        raise


def _is_out_of_memory(error: Exception) -> bool:
    """torch's allocator for the host raises a plain `RuntimeError`."""
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error)


def _add_note(error: Exception, note: str) -> None:
    if hasattr(error, "add_note"):
        error.add_note(note)
    else:  # Python 3.10
        error.args = (f"{error}\n{note}",)


def _memory_note(training: Training, phase: str, error: Exception) -> str:
    held, device = held_bytes(training.stage, training.window), training.comm.device
    on_host = device.type == "cpu" or not isinstance(error, torch.OutOfMemoryError)
    place = "host" if on_host and device.type != "cpu" else "device"
    advice = remedies(training.adapter.zero_stage, held)
    if place == "host":
        advice = dict.fromkeys(KINDS, 'more machines, or offload to "nvme"') | {"buffers": advice["buffers"]}
    lines = [f"deepspeed_ext: out of memory in {phase}. On this rank's {place}, the engine holds:"]
    lines += [
        f"  {kind:12}{size(count):>11}  to lower it: {advice[kind]}" for kind, count in held[place].items() if count
    ]
    if place == "device":
        rest = "" if on_host else size(max(torch.accelerator.memory_allocated(device) - sum(held[place].values()), 0))
        lines.append(f"  {'the rest':12}{rest:>11}  to lower the activations in it: {advice['activations']}")
    return "\n".join([*lines, "`deepspeed-ext plan` predicts what fits."])
