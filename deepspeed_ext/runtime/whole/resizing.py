"""Reads a checkpoint of the whole layout that another number of ranks has written."""

import zipfile
from collections.abc import Sequence
from typing import Any

import torch

from .wrappers import KEY, WholeWrapper

_SCALING = ("loss_scaler", "dynamic_loss_scale", "overflow", "clip_grad")


def read_lazily(path: str) -> dict[str, Any]:
    """Each rank looks into all files, and needs a part of each."""
    return dict(torch.load(path, map_location="cpu", weights_only=False, mmap=zipfile.is_zipfile(path)))


def state_dict_from(wrapper: WholeWrapper, saved: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """As this rank would have written it. The weights go straight into place."""
    for layout, shard in wrapper.shards(wrapper.flat_weights()).items():
        for state_dict in saved:
            number, offset, start, stop = state_dict[KEY]["shards"][layout.name]
            piece = state_dict[wrapper.WEIGHTS_KEY][number].detach()[offset : offset + stop - start]
            _copy_overlap(piece, start, shard, layout.start)
    return wrapper.state_dict() | {key: saved[0][key] for key in _SCALING if key in saved[0]}


def frozen_fragments(model: torch.nn.Module, saved: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    """ZeRO-3 keeps each rank's chunks of the parameters that it does not train in that rank's model file."""
    params: dict[str, Any] = dict(model.named_parameters())
    fragments = {}
    for name in saved[0].keys() & params.keys():
        param = params[name]
        fragments[name] = chunk = saved[0][name].new_zeros(param.ds_tensor.ds_numel)
        start = torch.distributed.get_rank(param.ds_process_group) * len(chunk)
        for rank, pieces in enumerate(saved):
            _copy_overlap(pieces[name], rank * len(pieces[name]), chunk[: max(param.ds_numel - start, 0)], start)
    return fragments


def _copy_overlap(source: torch.Tensor, source_start: int, target: torch.Tensor, target_start: int) -> None:
    start, stop = max(source_start, target_start), min(source_start + len(source), target_start + len(target))
    if start < stop:
        target[start - target_start : stop - target_start] = source[start - source_start : stop - source_start]
