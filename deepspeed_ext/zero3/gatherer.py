"""Makes ZeRO-3 parameters whole, with the other ranks or without them, and partitions them again."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from .._torch import new_empty, shares_storage
from ..comm.context import CommContext
from ..comm.group import Wait
from ..comm.ops import Agreed, Kind, Op, Vote
from ..comm.schedule import Entry, Launcher
from ..errors import RankMismatchError
from ..reduction.bucket import Bucket
from ..reduction.reducer import set_bits
from . import disk
from .params import is_gathered_by_user
from .transport import Finish, Transport, plain_tensors
from .wants import Choice, Need, Wants, pack, unpack, whom_to_serve
from .weight import CACHED, PARTITIONED, WHOLE
from .zero_param import Route, ZeroParam, mask_of

_FIELD_OF = {need: Wants._fields.index(need.name.lower()) for need in Need}


class ParamGatherer:
    """Owns the gathers in flight, and the count of what is whole. It is a `Supplier` to its `RankSync`."""

    def __init__(self, params: list[Any], comm: CommContext, bucket_size: int) -> None:
        self._comm, self._rank_sync = comm, comm.rank_sync
        self.params = [ZeroParam(param, index, comm.device) for index, param in enumerate(params)]
        self.of = {each.param: each for each in self.params}
        self.persistent = [each for each in self.params if each.is_persistent]
        self.live: dict[ZeroParam, bool] = {}  # gathered or on their way, but for the persistent
        self.live_numel = 0
        self.transport = Transport(self.params, comm, bucket_size)
        self._arrivals: dict[object, Wait] = {}
        self._wanted = 0  # by the `fetch` under way. What else a gather brings is dropped.
        self._stream: Any = None  # on which whole parameters were last allocated
        self._routes = {route: mask_of([each for each in self.params if each.route is route]) for route in Route}
        self._local = mask_of([each for each in self.params if not each.numel or each.layout.group.size == 1])
        self._plan = functools.lru_cache(maxsize=2048)(self._make_plan)
        self.op, self.want_bits = Op(Kind.GATHER, engine=comm.engine_number), len(Wants._fields) * len(params)
        self.launcher = Launcher(lambda agreed: self._plan(agreed.members), self._start)
        self._rank_sync.suppliers.add(self)

    def fetch(
        self, params: Sequence[ZeroParam], need: Need, ahead: Iterable[ZeroParam] = (), trains: bool = False
    ) -> None:
        """Returns once `params` are whole. Those `ahead` set out too, if that suits the other ranks."""
        needed = _missing(params)
        early = _missing(ahead) & ~needed
        if needed or early:
            self._wanted = needed | early
            try:
                with plain_tensors():
                    self._request(needed, need, Vote.NONE if trains else Vote.READS)
            finally:
                self._wanted = 0
        for each in params:
            if each.arrival is not None:
                each.arrival()
            if each.weight.state is CACHED:
                each.weight.uncover()

    def adopt(self, each: ZeroParam, whole: torch.Tensor) -> None:
        """The weight has come in another way."""
        each.weight.install(whole)
        self._note_coming([each])

    def await_all(self) -> None:
        while self._arrivals:
            next(iter(self._arrivals.values()))()
        self.transport.drop_early_reads()

    def evict(self, params: Iterable[ZeroParam]) -> None:
        stream = self._comm.streams.current()
        live, is_other_stream = self.live, stream != self._stream
        with plain_tensors():
            for each in params:
                if each.arrival is not None:
                    each.arrival()
                if is_gathered_by_user(param := each.param):
                    continue
                if live.pop(each, False):
                    self.live_numel -= each.numel
                if (weight := each.weight).state is PARTITIONED:
                    continue
                if weight.state is WHOLE:
                    weight.keep_writes()
                if is_other_stream and not weight.whole.is_cpu:
                    weight.unwatch().record_stream(stream)
                if each.route is Route.OURS or weight.state is CACHED:
                    weight.free()
                else:
                    param.partition()

    def refresh(self, persistent: list[Any]) -> None:
        """After an update, on all ranks: brings persistent parameters up to date with their partitions, in place."""
        params = [each for param in persistent if (each := self.of[param]).numel and not _is_its_partition(each)]
        with plain_tensors():
            for bucket in self._plan(mask_of(params) & ~self._routes[Route.DEEPSPEEDS]):
                members = self._params_of(bucket)
                for each in members:
                    if (weight := each.weight).state is PARTITIONED:  # ranks can differ in that
                        weight.install(new_empty(each.layout.comm_dtype, weight.home, weight.shape))
                self.transport.start_flat(bucket)([each.weight.whole for each in members])
                for each in members:
                    each.weight.watch_again()
        self.evict(each for each in params if each.route is Route.DEEPSPEEDS)
        self.transport.served.publish()

    # Agreeing with the other ranks

    def choose(self, wants: int, is_unanimous: bool) -> int:
        routes, width = self._routes, len(self.params)
        union = Wants(*unpack(wants, width, len(Wants._fields)))
        if not is_unanimous:
            return pack([bits & ~routes[Route.DEEPSPEEDS] for bits in whom_to_serve(union, self.params)], width)
        needed = union.detour | union.forward | union.backward | union.program
        theirs = routes[Route.DEEPSPEEDS] | (0 if union.program else routes[Route.DEEPSPEEDS_IN_A_PASS])
        return pack(Choice(needed & ~theirs, union.ahead & ~theirs, (needed | union.ahead) & theirs), width)

    def _request(self, needed: int, need: Need, votes: Vote) -> None:
        rank_sync = self._rank_sync
        if needed & self._routes[Route.DEEPSPEEDS]:  # which no rank can read alone
            votes |= Vote.PATIENT
        if local := self._wanted & self._local:
            self._make_whole_here(local)
        while needed & self._wanted and rank_sync.follow(self._bringing(needed), may_skip=True):
            pass
        while self._wanted and rank_sync.follow(self._bringing(self._wanted)):
            pass
        is_prefetch = bool(self._wanted and not needed and not rank_sync.is_replaying())
        while needed & self._wanted or is_prefetch:
            is_prefetch, agreed = False, rank_sync.gather(self, self._wants(needed & self._wanted, need), votes)
            if Vote.ALONE in agreed.votes:
                return self._read_alone(self._listed(needed & self._wanted))
            self._gather_by_deepspeed(agreed)
            while needed & self._wanted and rank_sync.follow(self._bringing(needed), may_skip=True):
                pass

    def _bringing(self, params: int) -> Any:
        params &= self._wanted
        in_a_choice = params | params << len(self.params)

        def fits(entry: Entry) -> int:
            return entry.op is self.op and entry.agreed is not None and entry.agreed.members & in_a_choice

        return fits

    def _wants(self, needed: int, need: Need) -> int:
        fields = list(Wants(ahead=self._wanted & ~needed))
        fields[_FIELD_OF[need]] = needed
        if theirs := self._wanted & ~self._routes[Route.OURS]:
            fields[-1] = mask_of([each for each in self._listed(theirs) if each.has_secondary])
        return pack(fields, len(self.params))

    def _make_plan(self, members: int) -> list[Bucket]:
        needed, ahead, _ = unpack(members, len(self.params), len(Choice._fields))
        runs_backward = 0 < ahead < needed
        return self.transport.buckets(self._listed(needed) + self._listed(ahead)[:: -1 if runs_backward else 1])

    # Gathering

    def _start(self, bucket: Bucket) -> None:
        members = self._params_of(bucket)
        kept = [each for each in members if each.bit & self._wanted]
        if len(kept) == len(members):
            return self._expect(kept, functools.partial(_install, members, kept, self.transport.start(bucket)))
        with plain_tensors():  # a dummy, which takes one bucket for a moment
            self._expect(kept, functools.partial(_install, members, kept, self.transport.start(bucket)), at_once=True)

    def _gather_by_deepspeed(self, agreed: Agreed) -> None:
        """That has no dummy, so it is never replayed."""
        if params := self._listed(agreed.members >> 2 * len(self.params)):
            self._rank_sync.forget_pass()
            self._start_deepspeeds(params)

    def _start_deepspeeds(self, params: list[ZeroParam]) -> None:
        for has_secondary in (True, False):  # it gathers these over different groups
            if batch := [each for each in params if each.has_secondary == has_secondary]:
                with torch.no_grad(), disk.in_memory(raw := [each.param for each in batch]):
                    handle = raw[0].all_gather_coalesced(raw)
                batch[0].layout.group.count_collective()
                self._expect(batch, functools.partial(_await_deepspeeds, batch, handle))

    def _make_whole_here(self, local: int) -> None:
        """With one rank the partition is the whole, and needs no copy unless it is offloaded."""
        others = []
        for each in self._listed(local):
            if not each.numel:
                each.weight.install(each.weight.empty.new_empty(each.layout.shape))
                self._note_coming([each])
            elif each.route is Route.OURS and not each.is_on_disk and each.partition.device == self._comm.device:
                each.weight.install(each.partition.detach().view(each.layout.shape), is_copy=False)
                self._note_coming([each])
            else:
                others.append(each)
        self._start_deepspeeds([each for each in others if each.route is Route.DEEPSPEEDS])
        for bucket in self._plan(local & self._wanted):
            self._start(bucket)

    def _read_alone(self, params: list[ZeroParam]) -> None:
        if any(each.route is Route.DEEPSPEEDS for each in params):
            raise RankMismatchError("DeepSpeed keeps these weights quantized, so all ranks must use them together.")
        for each, whole in zip(params, self.transport.read_alone(params), strict=True):
            each.weight.install(whole)
        self._note_coming(params)

    def _expect(self, params: list[ZeroParam], finish: Wait, at_once: bool = False) -> None:
        key = object()  # not `wait`: a closure that holds itself would keep the memory until a garbage collection

        def wait() -> None:
            del self._arrivals[key]
            for each in params:
                each.arrival = None
            with plain_tensors():
                finish()

        self._arrivals[key] = wait
        for each in params:
            each.arrival = wait
        self._note_coming(params)
        if at_once or not self._comm.overlaps:
            wait()

    def _note_coming(self, params: list[ZeroParam]) -> None:
        self._stream = self._comm.streams.current()
        for each in params:
            self._wanted &= ~each.bit
            if not each.is_persistent and each not in self.live:
                self.live[each] = True
                self.live_numel += each.numel

    def _listed(self, bits: int) -> list[ZeroParam]:
        return [self.params[index] for index in set_bits(bits)]

    def _params_of(self, bucket: Bucket) -> list[ZeroParam]:
        return [self.params[layout.index] for layout in bucket.layouts]


def _missing(params: Iterable[ZeroParam]) -> int:
    mask = 0
    for each in params:
        if each.weight.state is PARTITIONED and each.arrival is None:
            mask |= each.bit
    return mask


def _install(members: list[ZeroParam], kept: list[ZeroParam], finish: Finish) -> None:
    keeps_all = len(kept) == len(members)
    for each, whole in zip(members, finish(), strict=True):
        if (keeps_all or each in kept) and each.weight.state is PARTITIONED:
            each.weight.install(whole)


def _await_deepspeeds(params: list[ZeroParam], handle: Any) -> None:
    handle.wait()
    for each in params:
        each.weight.note_gathered()


def _is_its_partition(each: ZeroParam) -> bool:
    return each.layout.group.size == 1 and each.is_whole and shares_storage(each.param, each.partition)
