"""Gives all replicas the first one's buffers, as DDP does. DeepSpeed sends only the weights."""

import collections
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.moe.utils import is_moe_param
from torch import nn


@torch.no_grad()
def broadcast_buffers(engine: Any) -> None:
    """Those in the `state_dict`. The others are the place for what each rank keeps for itself."""
    by_group: dict[str | None, dict[str, torch.Tensor]] = collections.defaultdict(dict)
    for name in engine._get_buffer_names():
        buffer = engine.module.get_buffer(name)
        is_plain = type(buffer) is torch.Tensor and buffer.layout == torch.strided and not buffer.is_quantized
        if is_plain and buffer.numel() and not buffer.is_meta:
            by_group[_experts_around(engine.module, name) if engine.has_moe_layers else None][name] = buffer
    _broadcast(by_group.pop(None, {}), engine.seq_data_parallel_group, engine.device)
    for experts, buffers in sorted(by_group.items()):
        _broadcast(buffers, engine.expert_data_parallel_group[experts], engine.device)


def _experts_around(model: nn.Module, name: str) -> str | None:
    """The group of experts that a buffer belongs to. Other ranks hold other experts under the same names."""
    while name := name.rpartition(".")[0]:
        params: list[Any] = list(model.get_submodule(name).parameters())
        if params:
            return str(params[0].group_name) if all(map(is_moe_param, params)) else None
    return None


def _broadcast(buffers: dict[str, torch.Tensor], group: Any, device: torch.device) -> None:
    """One that has another shape here than on the first rank is this rank's own, and stays."""
    if dist.get_world_size(group) == 1:
        return
    source = dist.get_global_rank(group, 0)
    forms = [{name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items()}]
    dist.broadcast_object_list(forms, source, group)
    for name, (shape, dtype) in forms[0].items():
        own, values = buffers.get(name), torch.empty(shape, dtype=dtype, device=device)
        if dist.get_rank() == source:
            values.copy_(buffers[name])
        dist.broadcast(values.view(-1).view(torch.uint8), source, group)
        if dist.get_rank() == source or own is None or (own.shape, own.dtype) != (shape, dtype):
            continue
        if 0 in own.stride():  # expanded, so it cannot be written to
            own.data = values.to(own.device)
        else:
            with torch.inference_mode(own.is_inference()):
                own.data.copy_(values)
