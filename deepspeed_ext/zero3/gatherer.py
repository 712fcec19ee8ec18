"""Makes ZeRO-3 parameters whole, with the other ranks or without them, and partitions them again."""

import collections
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from .._torch import new_empty, without_function_modes
from ..comm.context import CommContext
from ..comm.group import Wait
from ..comm.ops import Agreed, Kind, Op, Vote
from ..comm.schedule import Entry, Launcher
from ..errors import RankMismatchError
from ..reduction.bucket import Bucket
from . import disk
from .param_set import ParamSet, ParamSets
from .params import is_gathered_by_user
from .transport import Finish, Transport, is_in_odd_mode, plain_tensors
from .units import Holds
from .wants import Choice, Need, Wants, pack, unpack, whom_to_serve
from .weight import CACHED, PARTITIONED, WHOLE, Weight
from .zero_param import Route, ZeroParam, mask_of

_REQUIRES_GRAD = operator.attrgetter("requires_grad")
_FIELD_OF = {need: Wants._fields.index(need.name.lower()) for need in Need}


class _Batch(NamedTuple):
    """The parameters of one collective, in its bucket's order."""

    bucket: Bucket
    params: list[ZeroParam]
    weights: list[Weight]


class ParamGatherer:
    """Owns the gathers in flight, and the count of what is gathered. It is a `Supplier` to its `RankSync`.

    Sets of parameters are bit sets.
    """

    def __init__(self, params: list[Any], comm: CommContext, bucket_size: int) -> None:
        self._comm, self._rank_sync, self.holds = comm, comm.rank_sync, Holds()
        self.params = [ZeroParam(param, index, comm, self.holds) for index, param in enumerate(params)]
        self.of, self.sets = {each.param: each for each in self.params}, ParamSets(self.params)
        self._bits = [each.bit for each in self.params]
        self.persistent = [each for each in self.params if each.is_persistent]
        self.fetched = mask_of(each for each in self.params if not each.is_persistent)
        self.live = self.live_numel = 0  # gathered or on their way, but for the persistent
        self.transport = Transport(self.params, comm, bucket_size)
        self._by_age: collections.deque[int] = collections.deque()  # what has become live; some may be gone since
        self._arrivals: dict[int, Wait] = {}
        self._arriving = 0
        self._wanted = 0  # by the `fetch` under way. What else a gather brings is dropped.
        self._stream: Any = None  # on which whole parameters were last allocated
        self._routes = {route: mask_of(each for each in self.params if each.route is route) for route in Route}
        self._theirs = ~self._routes[Route.OURS]
        self._local = mask_of(each for each in self.params if not each.numel or each.layout.group.size == 1)
        self._plan = functools.lru_cache(maxsize=2048)(self._make_plan)
        self.op, self.want_bits = Op(Kind.GATHER, engine=comm.engine_number), len(Wants._fields) * len(params)
        self.launcher = Launcher(lambda agreed: self._plan(agreed.members), self._start)
        self._rank_sync.suppliers.add(self)

    def fetch(self, params: Iterable[ZeroParam]) -> None:
        """Makes them whole for the program's own eyes."""
        listed = self.sets.of(mask_of(params))
        self.bring(listed, self._missing(listed), 0, Need.PROGRAM, Vote.READS)

    def bring(self, params: ParamSet, needed: int, ahead: int, need: Need, votes: Vote, covered: int = 0) -> None:
        """Returns once `params` are whole, of which `needed` are missing. Those `ahead` may set out too.

        The `covered` ones may stay lazy, with their values at hand.
        """
        if is_in_odd_mode():
            with plain_tensors():
                self._receive(params.mask, needed, ahead, need, votes)
        else:
            self._receive(params.mask, needed, ahead, need, votes)
        for weight in params.weights:
            if weight.state is PARTITIONED:  # it counted as live, but something has freed it since
                return self.bring(params, self._missing(params), 0, need, votes, covered)
        if covered != params.mask:
            for weight in self.sets.of(params.mask & ~covered).weights if covered else params.weights:
                if weight.state is CACHED:
                    weight.uncover()

    def adopt(self, each: ZeroParam, whole: torch.Tensor) -> None:
        """The weight has come in another way."""
        each.weight.install(whole)
        self._note_coming(each.bit)

    def trainable(self) -> int:
        with without_function_modes():  # which is quicker for lazy parameters
            return sum(itertools.compress(self._bits, map(_REQUIRES_GRAD, self.of)))

    def await_all(self) -> None:
        self._await(self._arriving)
        self.transport.drop_early_reads()

    def evict(self, mask: int) -> None:
        if mask & self._arriving:
            self._await(mask)
        stream, gone = self._comm.streams.current(), mask & self.live
        is_plain = not mask & self._theirs and stream == self._stream
        for weight in self.sets.of(mask).weights:
            if weight.state is PARTITIONED:
                continue
            if weight.state is WHOLE:
                if is_gathered_by_user(weight.param):
                    gone &= ~self.of[weight.param].bit
                    continue
                weight.keep_writes()
            weight.free() if is_plain else self._evict_with_care(self.of[weight.param], stream)
        self.live &= ~gone
        self.live_numel -= self.sets.of(gone).numel
        if not self.live:
            self._by_age.clear()

    def oldest_first(self) -> Iterator[ZeroParam]:
        """The live parameters that have arrived."""
        seen, masks = 0, []
        for mask in reversed(self._by_age):
            masks.append(mask & self.live & ~seen)
            seen |= mask
        self._by_age = collections.deque(filter(None, reversed(masks)))
        return (each for mask in list(self._by_age) for each in self.sets.of(mask & ~self._arriving).params)

    def refresh(self, persistent: list[Any]) -> None:
        """After an update, on all ranks: brings persistent parameters up to date with their partitions, in place."""
        params = [each for each in map(self.of.__getitem__, persistent) if not each.weight.is_its_partition]
        mask, theirs = mask_of(each for each in params if each.numel), self._routes[Route.DEEPSPEEDS]
        with plain_tensors():
            for bucket, members, _ in self._plan(mask & ~theirs):
                for each in members:
                    if (weight := each.weight).state is PARTITIONED:  # ranks can differ in that
                        weight.install(new_empty(each.layout.comm_dtype, weight.home, weight.shape))
                self.transport.start_flat(bucket)([each.weight.whole for each in members])
                for each in members:
                    each.weight.watch_again()
        self.evict(mask & theirs)
        self.transport.served.publish()

    def _evict_with_care(self, each: ZeroParam, stream: Any) -> None:
        weight = each.weight
        with plain_tensors():
            if stream != self._stream and not weight.whole.is_cpu:
                weight.unwatch().record_stream(stream)
            weight.free() if each.route is Route.OURS or weight.state is CACHED else each.param.partition()

    def _receive(self, mask: int, needed: int, ahead: int, need: Need, votes: Vote) -> None:
        if needed or ahead:
            self._wanted = needed | ahead
            try:
                self._request(needed, need, votes)
            finally:
                self._wanted = 0
        if mask & self._arriving:
            self._take_in(mask)

    def _missing(self, params: ParamSet) -> int:
        return mask_of(each for each in params.params if each.weight.state is PARTITIONED) & ~self._arriving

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
        if needed & self._theirs and needed & self._routes[Route.DEEPSPEEDS]:  # which no rank can read alone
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
        if theirs := self._wanted & self._theirs:
            fields[-1] = mask_of([each for each in self._listed(theirs) if each.has_secondary])
        return pack(fields, len(self.params))

    def _make_plan(self, members: int) -> list[_Batch]:
        needed, ahead, _ = unpack(members, len(self.params), len(Choice._fields))
        runs_backward = 0 < ahead < needed
        buckets = self.transport.buckets(self._listed(needed) + self._listed(ahead)[:: -1 if runs_backward else 1])
        listed = ([self.params[layout.index] for layout in bucket.layouts] for bucket in buckets)
        pairs = zip(buckets, listed, strict=True)
        return [_Batch(bucket, params, [each.weight for each in params]) for bucket, params in pairs]

    # Gathering

    def _start(self, batch: _Batch) -> None:
        if (kept := batch.bucket.mask & self._wanted) == batch.bucket.mask:
            return self._expect(kept, functools.partial(_install, batch, kept, self.transport.start(batch.bucket)))
        with plain_tensors():  # a dummy, which takes one bucket for a moment
            _install(batch, kept, self.transport.start(batch.bucket))
        self._note_coming(kept)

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
                self._expect(mask_of(batch), functools.partial(_await_deepspeeds, batch, handle))

    def _make_whole_here(self, local: int) -> None:
        """With one rank the partition is the whole, and needs no copy unless it is offloaded."""
        others = []
        for each in self._listed(local):
            if (weight := each.weight).state is not PARTITIONED:
                continue
            if not each.numel:
                weight.install(weight.empty.new_empty(each.layout.shape))
            elif each.route is Route.OURS and not each.is_on_disk and each.partition.device == self._comm.device:
                weight.install(each.partition.detach().view(each.layout.shape), is_copy=False)
            else:
                others.append(each)
        self._note_coming(local & ~mask_of(others))
        self._start_deepspeeds([each for each in others if each.route is Route.DEEPSPEEDS])
        for batch in self._plan(local & self._wanted):
            self._start(batch)

    def _read_alone(self, params: list[ZeroParam]) -> None:
        if any(each.route is Route.DEEPSPEEDS for each in params):
            raise RankMismatchError("DeepSpeed keeps these weights quantized, so all ranks must use them together.")
        for each, whole in zip(params, self.transport.read_alone(params), strict=True):
            if each.weight.state is PARTITIONED:
                each.weight.install(whole)
        self._note_coming(mask_of(params))

    def _expect(self, mask: int, finish: Wait) -> None:
        if self._comm.overlaps:
            self._arrivals[mask], self._arriving = finish, self._arriving | mask
        else:
            finish()
        self._note_coming(mask)

    def _await(self, mask: int) -> None:
        with plain_tensors():
            self._take_in(mask)

    def _take_in(self, mask: int) -> None:
        for arrival in list(filter(mask.__and__, self._arrivals)):
            self._arriving &= ~arrival
            self._arrivals.pop(arrival)()

    def _note_coming(self, mask: int) -> None:
        self._stream = self._comm.streams.current()
        self._wanted &= ~mask
        if fresh := mask & self.fetched & ~self.live:
            self.live |= fresh
            self.live_numel += self.sets.of(fresh).numel
            self._by_age.append(fresh)
            if len(self._by_age) > 2 * len(self.params):
                self.oldest_first()

    def _listed(self, bits: int) -> list[ZeroParam]:
        return self.sets.of(bits).params


def _install(batch: _Batch, kept: int, finish: Finish) -> None:
    pairs: Iterable[tuple[Weight, torch.Tensor]] = zip(batch.weights, finish(), strict=True)
    if kept != batch.bucket.mask:
        pairs = itertools.compress(pairs, [each.bit & kept for each in batch.params])
    for weight, whole in pairs:
        if weight.state is PARTITIONED:
            weight.cache(whole)


def _await_deepspeeds(params: list[ZeroParam], handle: Any) -> None:
    handle.wait()
    for each in params:
        each.weight.note_gathered()
