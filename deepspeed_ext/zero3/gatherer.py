"""Makes ZeRO-3 parameters whole in batches, and partitions them again."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from deepspeed.runtime.torch_autocast import has_comm_dtype
from deepspeed.runtime.zero.partition_parameters import free_param

from .._torch import outside_func_transforms
from ..comm.context import CommContext
from ..comm.group import CommGroup, Wait
from ..reduction.bucket import Bucket
from ..reduction.gather import gather_buckets, gather_rest, start_gather
from ..reduction.layout import ShardLayout
from . import disk
from .params import AVAILABLE, NOT_AVAILABLE, is_gathered_by_user


def is_persistent(param: Any) -> bool:
    """Whole all the time: DeepSpeed's persistent parameters, and empty ones."""
    return bool(param.ds_persist or param.ds_numel == 0)


@contextlib.contextmanager
def _plain_tensors() -> Iterator[None]:
    """Whatever mode the program is in, because training may use what an evaluation has gathered."""
    with torch.inference_mode(False), torch.no_grad(), outside_func_transforms():
        yield


class ParamGatherer:
    """Owns the gathers in flight, and the count of what is whole."""

    def __init__(self, params: list[Any], comm: CommContext, bucket_size: int) -> None:
        self._comm, self._bucket_size = comm, bucket_size
        self._kernels = comm.kernels
        self.params = params
        self.persistent = [param for param in params if is_persistent(param)]
        self.live: dict[int, Any] = {}  # gathered or on their way, but for the persistent
        self.live_numel = 0
        self._arrivals: dict[int, Wait] = {}
        self._layouts = {param.ds_id: _layout_of(param) for param in params if _is_plain(param)}
        self._plan = functools.lru_cache(maxsize=2048)(self._make_plan)
        self._reads = disk.ReadAhead() if any(map(disk.is_on_disk, params)) else None

    def is_missing(self, param: Any) -> bool:
        return param.ds_status is NOT_AVAILABLE and param.ds_id not in self._arrivals

    def request(self, params: Iterable[Any]) -> None:
        """Start gathering parameters that are missing. The ranks must have agreed on them."""
        plain: list[Any] = []
        special: list[Any] = []
        with _plain_tensors():
            for param in params:
                if param.ds_numel == 0:
                    param.data, param.ds_status = param.data.new_empty(param.ds_shape), AVAILABLE
                elif self._has_only_partition(param):
                    param.data, param.ds_status = param.ds_tensor.detach().view(param.ds_shape), AVAILABLE
                    self._count_live([param])
                else:
                    (plain if param.ds_id in self._layouts else special).append(param)
            for bucket in self.plan(plain):
                self.start(bucket)
            for has_secondary in (True, False):  # DeepSpeed gathers these over different groups
                if batch := [param for param in special if (param.ds_secondary_tensor is not None) == has_secondary]:
                    self._expect(batch, _gather_as_deepspeed(batch))
                    CommGroup.of(batch[0].ds_process_group).count_collective()

    def read_ahead(self, params: Iterable[Any]) -> None:
        """Start reading the partitions that lie on disk, as far as there are buffers. It does not communicate."""
        if self._reads is not None:
            with _plain_tensors():
                self._reads.start(filter(self.is_missing, params))

    def gathers_in_buckets(self, params: list[Any]) -> bool:
        """Whether `request` would come down to `start` for each bucket of `plan`."""
        return all(param.ds_id in self._layouts and self._layouts[param.ds_id].group.size > 1 for param in params)

    def plan(self, params: list[Any]) -> list[Bucket]:
        return self._plan(tuple(param.ds_id for param in params))

    def start(self, bucket: Bucket) -> None:
        self._expect(_params_of(bucket), functools.partial(self._install, bucket, self._start(bucket)))

    def stand_in(self, bucket: Bucket) -> None:
        """Take part in a gather that the other ranks start, and keep nothing."""
        self._start(bucket)()

    def await_arrival(self, params: Iterable[Any]) -> None:
        for param in params:
            if (wait := self._arrivals.get(param.ds_id)) is not None:
                wait()

    def await_all(self) -> None:
        while self._arrivals:
            next(iter(self._arrivals.values()))()
        if self._reads is not None:
            with _plain_tensors():
                self._reads.drop()

    def evict(self, param: Any) -> None:
        self.await_arrival([param])
        if is_gathered_by_user(param):
            return
        if self.live.pop(param.ds_id, None) is not None:
            self.live_numel -= param.ds_numel
        if param.ds_status is AVAILABLE:
            with outside_func_transforms():
                free_param(param) if param.ds_id in self._layouts else param.partition()

    def missing_persistent(self) -> list[Any]:
        return [param for param in self.persistent if param.ds_status is NOT_AVAILABLE]

    @torch.no_grad()
    def refresh(self, persistent: list[Any]) -> None:
        """Bring persistent parameters up to date with their partitions, in place."""
        whole = [param for param in persistent if param.ds_status is AVAILABLE and not _is_its_partition(param)]
        for bucket in self._plan(tuple(param.ds_id for param in whole if param.ds_id in self._layouts)):
            self._start_flat(bucket)([param.data for param in _params_of(bucket)])
        for param in whole:
            if param.ds_id not in self._layouts:
                param.partition()

    def _make_plan(self, ids: tuple[int, ...]) -> list[Bucket]:
        buckets = gather_buckets([self._layouts[ds_id] for ds_id in ids], self._bucket_size, self._comm.device)
        order = {self._layouts[ds_id]: position for position, ds_id in enumerate(ids)}
        return sorted(buckets, key=lambda bucket: order[bucket.layouts[0]])  # what is needed first goes first

    @_plain_tensors()
    def _start(self, bucket: Bucket) -> Callable[[], list[torch.Tensor]]:
        """On an accelerator a side stream copies a batch out, and its flat tensor is gone before the next one."""
        streams, device = self._comm.streams, self._comm.device
        if not streams.exist or len(bucket.layouts) == 1:
            return self._start_flat(bucket)
        wholes = [torch.empty(each.shape, dtype=each.comm_dtype, device=device) for each in bucket.layouts]
        ready = streams.run_beside(streams.next_gather(), lambda: self._send(bucket, self._new_flat(bucket))(wholes))

        def finish() -> list[torch.Tensor]:
            ready()
            return wholes

        return finish

    @_plain_tensors()
    def _start_flat(self, bucket: Bucket) -> Callable[..., list[torch.Tensor]]:
        """Leaves the copying out, if there is any, to whoever waits."""
        flat, streams, started = self._new_flat(bucket), self._comm.streams, []
        ready = streams.run_beside(streams.next_gather(), lambda: started.append(self._send(bucket, flat)))

        def finish(wholes: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
            ready()
            return started[0](wholes)

        return finish

    def _new_flat(self, bucket: Bucket) -> torch.Tensor:
        return torch.empty(bucket.numel, dtype=bucket.layouts[0].comm_dtype, device=self._comm.device)

    def _send(self, bucket: Bucket, flat: torch.Tensor) -> Callable[..., list[torch.Tensor]]:
        params = _params_of(bucket)
        if self._reads is None or not any(map(disk.is_on_disk, params)):
            return start_gather(bucket, [param.ds_tensor for param in params], flat, self._kernels)
        unread = collections.deque(filter(disk.is_on_disk, params))
        for param, own in zip(params, bucket.own_parts(flat), strict=True):
            if disk.is_on_disk(param):
                self._reads.start(unread)
                disk.read_into(unread.popleft(), own)
            else:
                own.copy_(param.ds_tensor[: own.numel()], non_blocking=True)
        return gather_rest(bucket, flat, self._kernels)

    def _has_only_partition(self, param: Any) -> bool:
        """With one rank the partition is the whole, and needs no copy unless it is offloaded."""
        partition = param.ds_tensor
        is_whole = partition.numel() == param.ds_numel and partition.dtype == param.dtype and not disk.is_on_disk(param)
        return bool(
            is_whole and partition.device == self._comm.device and CommGroup.of(param.ds_process_group).size == 1
        )

    def _expect(self, params: list[Any], finish: Wait) -> None:
        def wait() -> None:
            for param in params:
                del self._arrivals[param.ds_id]
            with _plain_tensors():
                finish()

        self._arrivals.update(dict.fromkeys((param.ds_id for param in params), wait))
        self._count_live(params)
        if not self._comm.overlaps:
            wait()

    def _count_live(self, params: list[Any]) -> None:
        for param in params:
            if not is_persistent(param) and param.ds_id not in self.live:
                self.live[param.ds_id] = param
                self.live_numel += param.ds_numel

    @staticmethod
    def _install(bucket: Bucket, finish: Any) -> None:
        # Until now they counted as partitioned, so the program may have gathered some by itself.
        for param, whole in zip(_params_of(bucket), finish(), strict=True):
            if param.ds_status is NOT_AVAILABLE:
                param.data, param.ds_status = whole, AVAILABLE


def _gather_as_deepspeed(params: list[Any]) -> Wait:
    with disk.in_memory(params):
        return params[0].all_gather_coalesced(params).wait


def _is_its_partition(param: Any) -> bool:
    return bool(param.data_ptr() == param.ds_tensor.data_ptr())


def _is_plain(param: Any) -> bool:
    """The others keep DeepSpeed's gather: those with secondary partitions, or a narrower dtype in transit."""
    dtype = param.nvme_swapper.dtype if disk.is_on_disk(param) else param.ds_tensor.dtype
    is_float = dtype == param.dtype and param.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return param.ds_numel > 0 and is_float and param.ds_zero_param_process_group is None and not has_comm_dtype(param)


def _layout_of(param: Any) -> ShardLayout:
    return ShardLayout(param, torch.Size(param.ds_shape), CommGroup.of(param.ds_process_group), param.dtype)


def _params_of(bucket: Bucket) -> list[Any]:
    return [layout.param for layout in bucket.layouts]
