"""Moves partitions into whole tensors: in a collective, or for one rank alone. It decides nothing."""

import collections
import contextlib
import operator
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._torch import empty_each, inside_func_transform, outside_func_transforms, profiled
from ..comm.context import CommContext
from ..comm.shard_server import ServedShards
from ..ops.kernels import NATIVE_DTYPES
from ..reduction.bucket import Bucket
from ..reduction.gather import gather_buckets, gather_rest, read_alone, start_gather
from . import disk
from .zero_param import ZeroParam

Finish = Callable[..., list[torch.Tensor]]


_AS_IT_IS = contextlib.nullcontext()
_PARTITION = operator.attrgetter("ds_tensor")


def is_in_odd_mode() -> bool:
    return torch.is_inference_mode_enabled() or inside_func_transform()


def plain_tensors() -> contextlib.AbstractContextManager[object]:
    """Whatever mode the program is in, because training may use what an evaluation has gathered."""
    return _outside_modes() if is_in_odd_mode() else _AS_IT_IS


@contextlib.contextmanager
def _outside_modes() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), outside_func_transforms():
        yield


class Transport:
    """Owns the partitions that this rank serves to the others, and the early reads from disk."""

    def __init__(self, params: list[ZeroParam], comm: CommContext, bucket_size: int) -> None:
        self._comm, self._bucket_size = comm, bucket_size
        self._reads = disk.ReadAhead() if any(each.is_on_disk for each in params) else None
        self.served = _serve([weakref.ref(each.param) for each in params], comm)

    def buckets(self, params: list[ZeroParam]) -> list[Bucket]:
        """In the order of `params`. The kernels take floats only, so any other tensor travels by itself."""
        order = {each.layout: position for position, each in enumerate(params)}
        floats = [layout for layout in order if layout.comm_dtype in NATIVE_DTYPES]
        others = [Bucket([layout]) for layout in order if layout.comm_dtype not in NATIVE_DTYPES]
        buckets = gather_buckets(floats, self._bucket_size, self._comm.device) + others
        return sorted(buckets, key=lambda bucket: order[bucket.layouts[0]])

    def start(self, bucket: Bucket) -> Finish:
        """On an accelerator a side stream copies a batch out, and its flat tensor is gone before the next one."""
        streams = self._comm.streams
        if not streams.exist:
            return self._send(bucket, self._new_flat(bucket))
        if len(bucket.layouts) == 1:
            return self.start_flat(bucket)
        wholes = empty_each(bucket.forms, bucket.layouts[0].comm_dtype, self._comm.device)
        ready = streams.run_beside(streams.next_gather(), lambda: self._send(bucket, self._new_flat(bucket))(wholes))

        def finish() -> list[torch.Tensor]:
            ready()
            return wholes

        return finish

    def start_flat(self, bucket: Bucket) -> Finish:
        """Leaves the copying out, if there is any, to whoever waits."""
        flat, streams, started = self._new_flat(bucket), self._comm.streams, []
        if not streams.exist:
            return self._send(bucket, flat)
        ready = streams.run_beside(streams.next_gather(), lambda: started.append(self._send(bucket, flat)))

        def finish(wholes: list[torch.Tensor] | None = None) -> list[torch.Tensor]:
            ready()
            return started[0](wholes)

        return finish

    def read_alone(self, params: list[ZeroParam]) -> list[torch.Tensor]:
        layouts = {each.index: each.layout for each in params}
        own = [disk.partition_of(each.param) for each in params]
        return read_alone(layouts, own, self.served, self._comm.rank_sync, self._comm.device, dtype=None)

    def read_ahead(self, upcoming: Callable[[], Iterable[ZeroParam]]) -> None:
        """Starts reading the partitions that lie on disk, as far as there are buffers. It does not communicate."""
        if self._reads is not None:
            with plain_tensors():
                self._reads.start(each.param for each in upcoming() if each.weight.whole is None)

    def drop_early_reads(self) -> None:
        if self._reads is not None:
            with plain_tensors():
                self._reads.drop()

    def _new_flat(self, bucket: Bucket) -> torch.Tensor:
        return empty_each((((bucket.numel,),), ((1,),)), bucket.layouts[0].comm_dtype, self._comm.device)[0]

    @profiled("gather")
    def _send(self, bucket: Bucket, flat: torch.Tensor) -> Finish:
        params: list[Any] = bucket.params
        if flat.dtype in NATIVE_DTYPES and (self._reads is None or not any(map(disk.is_on_disk, params))):
            return start_gather(bucket, list(map(_PARTITION, params)), flat, self._comm.kernels, 1.0, None, True)
        unread = collections.deque(filter(disk.is_on_disk, params))
        for param, own in zip(params, bucket.own_parts(flat), strict=True):
            if self._reads is not None and disk.is_on_disk(param):
                self._reads.start(unread)
                disk.read_into(unread.popleft(), own)
            else:
                own.copy_(param.ds_tensor[: own.numel()], non_blocking=True)
        return gather_rest(bucket, flat, self._comm.kernels)


def _serve(params: list["weakref.ref[Any]"], comm: CommContext) -> ServedShards:
    """It lasts as long as the model, because another rank may read on after this one has destroyed its engine."""

    def look_up(index: int) -> torch.Tensor | None:
        param = params[index]()
        return param if param is None else disk.peek(param)

    served = ServedShards("weights", comm.streams, look_up, None)
    comm.rank_sync.presence.shard_server.add(served, comm.device)
    served.publish()
    for first in params[:1]:
        weakref.finalize(first(), served.withdraw).atexit = False
    return served
