"""Accounts for an engine's time and memory: at its start, to the monitor, and on an out-of-memory error."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..gradients.phase import Phase
from ..log import escaped, logger, size
from ..training.memory import KINDS, expected_bytes, has_two_moments, held_bytes, remedies
from .parts import Training


def announce_start(engine: Any, overrides: Mapping[str, Any]) -> None:
    """One line with what is in force. It has a logger of its own, so that it can be turned off alone."""
    if engine.basic_optimizer is None or torch.distributed.get_rank():
        return
    precision = "fp16" if engine.fp16_enabled() else "bf16" if engine.bfloat16_enabled() else ""
    dtypes = {str(param.dtype) for param in engine.module.parameters() if param.requires_grad}
    precision = precision or " and ".join(sorted(dtypes)).replace("torch.", "").replace("bfloat", "bf").replace(
        "float", "fp"
    )
    autocast = " with autocast" * bool(engine.torch_autocast_enabled())
    facts = [f"the engine is on, at ZeRO stage {int(engine.zero_optimization_stage())}, in {precision}{autocast}"]
    if (training := engine._training) is not None:
        limit, sharded = training.adapter.clipping_limit(), training.stage.sharded
        default = " (DeepSpeed's default) unless the program clips" * training.updater.limit_is_default
        facts.append(f"clipping at {limit:g}{default}" if limit else "no clipping")
        facts.append(f"{type(engine.basic_optimizer).__name__} steps {sharded.way if sharded else 'as in PyTorch'}")
        for place, kinds in expected_bytes(training.stage, training.window).items():
            if parts := [f"{kind} {size(count)}" for kind, count in kinds.items() if count]:
                facts.append(f"this rank's {place} will hold about {size(sum(kinds.values()))} ({', '.join(parts)})")
        facts[-1] += ", and the state that the optimizer makes" * (not has_two_moments(engine.basic_optimizer))
    if overrides:
        facts.append("`run` has set " + ", ".join(f"{key}={json.dumps(value)}" for key, value in overrides.items()))
    logger.getChild("start").warning("deepspeed_ext: %s.", escaped("; ".join(facts)))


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
