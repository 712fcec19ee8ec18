"""Sets training aside for the length of a probe."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.activation_checkpointing.checkpointing import get_cuda_rng_tracker

from ..comm.agreement import agree_on_call, name_arguments
from ..comm.group import CommGroup
from ..errors import ArgumentError
from ..gradients import phase
from ..gradients.param_index import Named, Select
from ..gradients.probe import Probe, ProbeReceiver
from ..gradients.snapshot import preserved
from ..reduction.layout import ShardLayout
from ..zero3.params import full_shape
from .parts import Training


@contextlib.contextmanager
def probing(training: Training, select: Select, average: bool) -> Iterator[Probe]:
    model, stage, comm = training.adapter.module, training.stage, training.comm
    training.window.phases.require("engine.probe()", phase.REDUCE)  # the other ranks cannot be asked now

    def prepare() -> tuple[Named, str, None]:
        training.window.phases.require("engine.probe()", phase.PROBE)
        training.param_index.refresh()
        selected = {} if select is None else training.param_index.many(select)
        for name, param in selected.items():
            if not param.is_floating_point():
                raise ArgumentError(f"{name} is of type {param.dtype}, which cannot have a gradient.")
        return selected, f"{name_arguments(selected) or None}, average={bool(average)}", None

    is_shared = bool(average) and select is not None
    if is_shared:
        selected, _ = agree_on_call(comm.rank_sync, comm.call_timeout, "engine.probe", prepare)
    else:
        selected, _, _ = prepare()

    alone = CommGroup.of(None)
    layouts: list[ShardLayout] = []
    # Sharded as training's gradients are, if it has them all, so that `dot` and `add` need move nothing.
    trained = [training.window.layout_of.get(id(param)) for param in selected.values() if full_shape(param).numel()]
    placements = {id(each.param): each.placement for each in trained if each} if is_shared and all(trained) else {}
    for name, param in selected.items():
        group, divisor = (stage.group_of(param), stage.divisor_of(param)) if is_shared else (alone, 1.0)
        gradient: Any = {"name": name, "index": len(layouts), "divisor": divisor, "fixed_accum_dtype": torch.float32}
        if full_shape(param).numel():
            place = placements.get(id(param))
            layouts.append(ShardLayout(param, full_shape(param), group, torch.float32, place, **gradient))
    if not is_shared:
        comm = dataclasses.replace(comm, group=alone)

    with contextlib.ExitStack() as undo:
        undo.enter_context(preserved(model, comm.device))
        undo.callback(get_cuda_rng_tracker().set_states, get_cuda_rng_tracker().get_states())
        undo.enter_context(training.adapter.keeping_boundary())
        if training.fetcher is not None:
            undo.enter_context(training.fetcher.aside())
        receiver = ProbeReceiver(selected, layouts, training.param_index, comm, training.window)
        training.receivers.append(receiver)
        undo.callback(training.receivers.remove, receiver)
        undo.enter_context(receiver.active(model))
        yield receiver.probe
