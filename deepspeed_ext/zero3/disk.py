"""Partitions that `offload_param` keeps on NVMe.

DeepSpeed's swapper has a few buffers, and its own gathers hold one for each parameter that is whole. Here a partition
holds one only while it is read or written, so any number of parameters can be whole.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.swap_tensor.partitioned_param_swapper import PartitionedParamStatus as Status

from ..comm.group import CommGroup
from .params import is_partitioned


def is_on_disk(param: Any) -> bool:
    return getattr(getattr(param, "ds_tensor", None), "final_location", None) == "nvme"


def read_into(param: Any, target: torch.Tensor) -> torch.Tensor:
    """Fills `target` with the partition's first elements."""
    try:
        return target.copy_(_swap_in(param)[: target.numel()])
    finally:
        release(param)


def partition_of(param: Any) -> torch.Tensor:
    """For reading. One on disk is copied."""
    if not is_on_disk(param):
        return param.ds_tensor
    with torch.inference_mode(False):
        return read_into(param, torch.empty(param.ds_tensor.ds_numel, dtype=param.nvme_swapper.dtype, device="cpu"))


@contextlib.contextmanager
def editing(param: Any) -> Iterator[torch.Tensor]:
    """Yields the partition, wherever it is kept. A write to it does not count as the program's."""
    if not is_on_disk(param):
        yield param.ds_tensor.data
        return
    try:
        yield _swap_in(param).data
        _await_device(param)
        param.nvme_swapper.swap_out_and_release([param])
    finally:
        release(param)


def write_back(param: Any, whole: torch.Tensor) -> None:
    """Copies this rank's chunk of a whole parameter into its partition."""
    with editing(param) as partition:
        own = whole.detach().reshape(-1)[CommGroup.of(param.ds_process_group).rank * len(partition) :][: len(partition)]
        partition[: own.numel()].copy_(own)


@contextlib.contextmanager
def in_memory(params: Iterable[Any]) -> Iterator[None]:
    """In this block DeepSpeed's own code can read the partitions."""
    with contextlib.ExitStack() as undo:
        for param in filter(is_on_disk, params):
            param.ds_tensor.data = partition_of(param)
            param.ds_tensor.status = Status.AVAILABLE
            undo.callback(release, param)
        yield


def release(param: Any) -> None:
    """Leaves the partition on disk only."""
    if param.ds_tensor.status is Status.INFLIGHT:
        param.nvme_swapper.synchronize_reads()
    if param.ds_tensor.status is Status.AVAILABLE:
        _await_device(param)
        param.nvme_swapper.remove_partition_and_release_buffers([param])


class ReadAhead:
    """Owns the reads that were started early. It leaves one buffer free for a read that cannot wait."""

    def __init__(self) -> None:
        self._started: dict[int, Any] = {}

    def start(self, params: Iterable[Any]) -> None:
        for param in params:
            if is_on_disk(param) and param.ds_tensor.status is Status.NOT_AVAILABLE:
                if param.nvme_swapper.available_swap_in_buffers() <= 1:
                    return
                param.nvme_swapper.swap_in([param], async_op=True)
                self._started[param.ds_id] = param

    def drop(self) -> None:
        while self._started:
            release(self._started.popitem()[1])


def prepare_to_partition(param: Any, is_written: bool) -> None:
    """DeepSpeed writes a changed partition out of its buffer."""
    if is_on_disk(param) and not is_partitioned(param):
        _swap_in(param) if is_written else release(param)


def peek(param: Any) -> torch.Tensor:
    """The partition, for another thread than the one that works the swapper."""
    if not is_on_disk(param):
        return param.ds_tensor
    swapper = param.nvme_swapper
    return torch.from_file(swapper.get_path(param), size=param.ds_tensor.ds_numel, dtype=swapper.dtype, device="cpu")


@torch.inference_mode(False)
def _swap_in(param: Any) -> torch.Tensor:
    if param.ds_tensor.status is Status.NOT_AVAILABLE:
        param.nvme_swapper.swap_in([param], async_op=True)
    if param.ds_tensor.status is Status.INFLIGHT:
        param.nvme_swapper.synchronize_reads()
    return param.ds_tensor


def _await_device(param: Any) -> None:
    """With GPUDirect Storage the buffers lie on the device, and the disk does not wait for its streams."""
    if not param.ds_tensor.is_cpu:
        get_accelerator().current_stream().synchronize()
