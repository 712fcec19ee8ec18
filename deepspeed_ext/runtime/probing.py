"""Sets training aside for the length of a probe."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

from ..errors import ArgumentError, WindowError
from ..gradients.calls import agree_on_call, name_arguments
from ..gradients.probe import Diversion, Probe
from ..gradients.selection import Named, Select
from ..gradients.snapshot import preserved
from ..gradients.storage import full_shape
from ..reduction.agreement import Agreement
from ..reduction.channel import Channel
from ..reduction.slot import Slot
from .training import Training


@contextlib.contextmanager
def probing(training: Training, select: Select, average: bool) -> Iterator[Probe]:
    engine, stage, wiring = training.engine, training.stage, training.wiring
    if training.window.in_backward:
        training.window.check_usable("engine.probe()")

    def prepare() -> tuple[Named, str, None]:
        if training.diversion is not None:
            raise WindowError("engine.probe() cannot be called inside another probe.")
        training.window.check_not_lent("engine.probe()")
        training.catalog.refresh()
        selected = {} if select is None else training.catalog.many(select)
        for name, param in selected.items():
            if not param.is_floating_point():
                raise ArgumentError(f"{name} is of type {param.dtype}, which cannot have a gradient.")
        return selected, f"{name_arguments(selected) or None}, average={bool(average)}", None

    is_shared = bool(average) and select is not None
    if is_shared or training.fetcher is not None:
        selected, _ = agree_on_call(wiring.agreement.channel, wiring.call_timeout, "engine.probe", prepare)
    else:
        selected, _, _ = prepare()

    alone = Channel.of(None)
    slots = []
    for name, param in selected.items():
        channel, divisor = (stage.channel_of(param), stage.divisor_of(param)) if is_shared else (alone, 1.0)
        if full_shape(param).numel():
            slots.append(Slot(name, param, full_shape(param), channel, divisor, torch.float32, torch.float32))
    if not is_shared:
        wiring = dataclasses.replace(wiring, agreement=Agreement.of(alone), paced=False)

    with contextlib.ExitStack() as undo:
        undo.enter_context(preserved(engine.module, wiring.device))
        undo.callback(get_cuda_rng_tracker().set_states, get_cuda_rng_tracker().get_states())
        _restore_on_exit(undo, engine, "_is_gradient_accumulation_boundary", "require_backward_grad_sync")
        _restore_on_exit(undo, engine.optimizer, "_is_gradient_accumulation_boundary")
        _restore_on_exit(undo, training, "diversion")
        if training.fetcher is not None:
            undo.enter_context(training.fetcher.aside())
        training.diversion = Diversion(selected, slots, training.catalog, wiring, training.window)
        undo.enter_context(training.diversion.active(engine.module))
        yield training.diversion.probe


def _restore_on_exit(undo: contextlib.ExitStack, owner: Any, *names: str) -> None:
    for name in names:
        if hasattr(owner, name):
            undo.callback(setattr, owner, name, getattr(owner, name))
