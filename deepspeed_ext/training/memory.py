"""What an engine holds on this rank, by kind. It reads only sizes, so it neither waits nor communicates."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .._torch import without_dispatch
from ..gradients.window import Window
from ..zero3.params import is_partitioned
from ..zero3.weight import weights_in
from .stage import Stage

KINDS = ("weights", "gradients", "optimizer", "buffers")
_ADAMS = ("Adam", "AdamW", "FusedAdam", "DeepSpeedCPUAdam")
Bytes = dict[str, dict[str, int]]  # under "device" and "host", then by kind


class Block(NamedTuple):
    """One storage."""

    place: str
    kind: str
    size: int


def held_blocks(stage: Stage, window: Window) -> dict[int, Block]:
    """By their addresses. Where the ranks train on CPUs, all of it counts as the device's."""
    blocks: dict[int, Block] = {}
    with without_dispatch():
        for kind, tensor in _tensors(stage, window):
            if isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if (size := storage.nbytes()) and (address := storage.data_ptr()) not in blocks:
                    blocks[address] = Block(_place_of(tensor, window), kind, size)
    return blocks


def held_bytes(stage: Stage, window: Window) -> Bytes:
    """Now. Some stages free their gradients in the update, and most optimizers make their state in the first one."""
    held = {place: dict.fromkeys(KINDS, 0) for place in ("device", "host")}
    for place, kind, size in held_blocks(stage, window).values():
        held[place][kind] += size
    return held


def expected_bytes(stage: Stage, window: Window) -> Bytes:
    """For a new engine: what it holds, the reduced gradients, and the two moments if its optimizer is an Adam."""
    held = held_bytes(stage, window)
    trained = [layout for layout in window.layouts if layout.param.requires_grad]
    if not any(kinds["gradients"] for kinds in held.values()):
        sizes = ((x.numel if x.replicated else x.stop - x.start) * x.accum_dtype.itemsize for x in trained)
        held["device"]["gradients"] = sum(sizes)
    if has_two_moments(stage.adapter.basic_optimizer) and not stage.state_tensors():
        for master in stage.masters.flats or [layout.param for layout in trained]:
            held[_place_of(master, window)]["optimizer"] += 2 * master.nbytes
    return held


def has_two_moments(optimizer: Any) -> bool:
    """Of full size: the Adams of bitsandbytes and GaLore keep far less."""
    kind = type(optimizer)
    return kind.__name__ in _ADAMS and kind.__module__.startswith(("torch.", "deepspeed.", "apex."))


def gathered_weights(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The whole copies that stage 3 has at hand, also of parameters that look partitioned."""
    return [weight.whole for weight in weights_in(params) if weight.whole is not None and not weight.is_its_partition]


def remedies(zero_stage: int, held: Bytes) -> dict[str, str]:
    """For each kind, and for "activations", what would lower it on the device."""

    def next_step(kind: str, partitioned_from: int, offload: str) -> str:
        if zero_stage < partitioned_from:
            return f'"stage": {partitioned_from}'
        return "more ranks" if held["host"][kind] > held["device"][kind] else f'"{offload}", or more ranks'

    gathered = ', "stage3_prefetch_bucket_size" or "stage3_max_live_parameters"' if zero_stage == 3 else ""
    return {
        "weights": next_step("weights", 3, "offload_param"),
        "gradients": next_step("gradients", 2, "offload_optimizer"),
        "optimizer": next_step("optimizer", 1, "offload_optimizer"),
        "buffers": f'a smaller "reduce_bucket_size"{gathered}',
        "activations": "gradient checkpointing, or smaller micro-batches with more accumulation",
    }


def _tensors(stage: Stage, window: Window) -> Iterator[tuple[str, Any]]:
    """A storage belongs to the first kind that names it: in fp32 the weights are their own masters."""
    adapter, masters = stage.adapter, stage.masters.flats
    params: list[Any] = list(adapter.module.parameters())
    for param in params:
        yield "weights", getattr(param, "ds_tensor", None)
        yield "weights", getattr(param, "ds_secondary_tensor", None)
        if not is_partitioned(param):
            yield "weights" if getattr(param, "ds_persist", True) else "buffers", param
    yield from (("buffers", whole) for whole in gathered_weights(params))
    yield from (("weights", buffer) for buffer in adapter.module.buffers())
    yield from (("optimizer", tensor) for tensor in (*masters, *stage.state_tensors()))
    yield from (("gradients", store) for store in stage.stores.values())
    yield from (("gradients", window.reducer.local.get(layout)) for layout in window.layouts)
    for name, value in vars(adapter.optimizer).items() if adapter.is_wrapped else ():
        for item in value if isinstance(value, list) and "param" not in name else [value]:  # the wrapper's own
            yield "gradients" if "grad" in name and "temp" not in name else "buffers", item
    yield from (("buffers", buffer) for buffer in window.reducer.buffers())


def _place_of(tensor: torch.Tensor, window: Window) -> str:
    return "device" if tensor.device.type == window.comm.device.type else "host"
