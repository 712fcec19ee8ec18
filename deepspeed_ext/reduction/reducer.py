"""The one reducer that all stages, reads and probes share.

Note [Rounds]
Ranks may produce gradients for different parameters, in any order and any number of times. So a reduction starts
with an exchange, in which each rank names the gradients that it holds. The union, in the layouts' order, is the plan:
every rank cuts it into the same buckets and sends zeros for what it lacks. A rank calls a round when it has a bucket's
worth, and a rank that has finished its backward pass attends rounds until all have. Nothing waits for an unused
parameter, and one that arrives again is reduced again.

If backward runs other collectives among the same ranks, a rank that called a round on its own could wait for one that
is waiting for it. Such a reducer is *paced*: it calls rounds only at points that all ranks pass in the same order.

A scheduled bucket also carries parameters that no rank has used. So in the last round of a pass each rank names, in
the upper half of its bit set, the gradients that it has really sent. Their union is `ReducedGrads.used`.

Once passes repeat, a schedule takes the place of all exchanges but the first and the last; see comm/schedule.py. A
gradient that comes too late for its scheduled bucket goes with the last round.
"""

import functools
from collections.abc import Iterable

import torch

from .._torch import without_graph
from ..comm.context import CommContext, Pacing
from ..comm.foreign import foreign_total
from ..comm.ops import Agreed, Kind, Op, Vote
from ..comm.schedule import Entry, Launcher, Schedules
from ..comm.shard_server import ServedShards
from ..ops.reference import STATS_COLUMNS
from .bit_sets import BySet, set_bits
from .bucket import Bucket, fill_buckets
from .in_flight import BucketQueue, Observer
from .layout import ShardLayout
from .local_grads import LocalGrads
from .reduced_grads import ReducedGrads, Stores

REDUCE = Op(Kind.REDUCE)
_MOST_SETS = 2048


class Reducer:
    """Owns a window's gradients: each is its `reduced` part, plus the mean over ranks of its `local` part."""

    def __init__(self, comm: CommContext, storage: Stores) -> None:
        self.comm, self.kernels = comm, comm.kernels
        self.layouts: list[ShardLayout] = []
        self.reduced = ReducedGrads(comm, storage)
        self.local = LocalGrads(comm, self.reduced)
        self.buckets_reduced = 0
        self.syncing = False  # gradients are reduced as they arrive
        self._queue = BucketQueue(comm, self.local, self.reduced)
        self._schedules = None if storage.is_short_lived else Schedules()
        self._observer: Observer | None = None
        self._pacing = Pacing.FREE if comm.pacing is Pacing.FREE else Pacing.PACED  # of the next backward pass
        self._paced_numel = 0
        self._foreign_collectives: int | None = None
        self._large = 0  # those that fill a bucket by themselves
        self._sent = 0  # this rank's own gradients since the last flush
        self._plans: dict[int, list[Bucket]] = {}
        self._planned = 0
        self._reducing = Op(Kind.REDUCE, engine=comm.engine_number)
        self._numel_of = BySet(functools.partial(_numel_of, self.layouts), _MOST_SETS).__getitem__
        self.served = _serve(self.layouts, self.reduced, comm)

    def add(self, layouts: list[ShardLayout]) -> None:
        self.layouts += layouts
        assert all(layout.index == index for index, layout in enumerate(self.layouts))
        self._large |= sum(layout.bit for layout in layouts if layout.numel >= self.comm.bucket_size)

    def begin(self, sync: bool, observer: Observer | None) -> None:
        self.syncing, self._observer = sync, observer

    def begin_backward(self, micro_step: int) -> None:
        """It goes on with the pass that a stage-3 forward has begun, or begins its own."""
        self.local.begin_backward(micro_step)
        rank_sync = self.comm.rank_sync
        if self._schedules is None:
            return rank_sync.end_pass()
        # A scheduled bucket would give a parameter that has since been frozen a gradient of zeros in `.grad`.
        frozen = [each.index for each in self.layouts if each.replicated and not each.param.requires_grad]
        facts = self.syncing, self._pacing.name, self._observer is not None, *frozen
        op = Op(Kind.BACKWARD, *facts, engine=self.comm.engine_number)
        rank_sync.begin_backward(self._schedules, op, micro_step, self.syncing)
        if self.syncing and self.comm.pacing is Pacing.FREE_IF_QUIET:
            self._foreign_collectives = foreign_total()

    def hold_back(self) -> None:
        """The end of a backward pass that does not reduce."""
        self.local.absorb(for_keeps=True)
        self.comm.rank_sync.end_pass()

    def arrive(self, layout: ShardLayout) -> None:
        """Called when autograd has added to `.grad`, which stays there for hooks that come after ours."""
        local = self.local
        if local.arrived_numel + layout.numel > self.comm.bucket_size and local.arrived:
            if not self.syncing:
                local.absorb(for_keeps=True)
            elif self._pacing is Pacing.FREE and (members := self._worth_sending()):
                self._round_in_pass(members)
        local.note_arrival(layout)

    def pace(self, numel: int) -> None:
        """A point that all ranks pass, after which about `numel` more elements of gradient will arrive."""
        if not self.syncing:
            return
        if self._paced_numel and self._paced_numel + numel > self.comm.bucket_size:
            self._paced_numel = 0
            self._round_in_pass(self._worth_sending())
        self._paced_numel += numel

    def set_aside(self, layout: ShardLayout) -> None:
        """Take one arrival out of `.grad` at once. It still counts towards the bucket."""
        self.local.take([layout], for_keeps=not self.syncing)

    def flush(self, op: Op, votes: Vote) -> Vote:
        """Reduce all that any rank holds."""
        self._paced_numel = 0
        is_listening = op is REDUCE and self.comm.pacing is Pacing.FREE_IF_QUIET and self._schedules is not None
        before = self._foreign_collectives
        if is_listening and (before is None or before != foreign_total()):
            votes |= Vote.COMMUNICATES
        try:
            self.local.absorb(for_keeps=False)
            count, self._sent = len(self.layouts), self._sent | self.local.held
            op = self._reducing if op is REDUCE else Op(op.kind, engine=self.comm.engine_number)
            while Vote.MID_PASS in (agreed := self._last_round(op, votes, self.local.held | self._sent << count)).votes:
                pass
            union, self._sent = agreed.votes, 0
            self.reduced.used |= agreed.members >> count
            self.reduced.is_clipped &= not agreed.members >> count
            self._queue.finish()
            self._queue.deliver_early_parts()
        finally:
            self.syncing = False
        if is_listening:
            self._pacing = Pacing.PACED if Vote.COMMUNICATES in union else Pacing.FREE
        return union

    @torch.no_grad()
    def own_parts(self, bucket: Bucket, with_local: bool) -> list[torch.Tensor]:
        """This rank's parts of the gradients. Local ones are reduced into a copy, and stay as they are."""
        if not with_local:
            return list(map(self.reduced.own_part, bucket.layouts))
        flat = torch.empty(bucket.numel, dtype=torch.float32, device=self.comm.device)
        scale = 1 / bucket.layouts[0].divisor / self.reduced.factor  # which the stores lack too
        self.kernels.flatten(self.local.or_zeros(bucket.layouts), flat, bucket.rows, scale, None)
        bucket.group.reduce(flat, bucket.runs, flat.new_empty)()
        parts = bucket.own_parts(flat)
        for layout, part in zip(bucket.layouts, parts, strict=True):
            if self.reduced.get(layout) is not None:
                part.add_(self.reduced.own_part(layout).to(flat.device))
        return parts

    @torch.no_grad()
    def overwrite(self, wholes: dict[ShardLayout, torch.Tensor], scale: float) -> None:
        """Each rank takes its own part from its own copy."""
        device = self.comm.device
        for bucket in fill_buckets(wholes, self.comm.bucket_size):
            flat = torch.empty(bucket.numel, dtype=torch.float32, device=device)
            values = [wholes[layout].detach().to_dense().to(device, torch.float32) for layout in bucket.layouts]
            self.kernels.flatten(values, flat, bucket.rows, 1.0, None)
            if bucket.replicated:
                bucket.group.all_gather(flat, bucket.runs)()
            self.local.release(bucket.layouts, bucket.mask)
            self.reduced.forget(bucket.layouts)
            self.reduced.provide(bucket.layouts)
            self.reduced.add(bucket, flat, scale)
        self.reduced.set_used(wholes)
        self.reduced.hand_out()  # the next may be on another stream

    def apply_factor(self) -> None:
        """On all ranks, once they have met. See Note [The clipping factor]."""
        if self.reduced.factor != 1:
            self.reduced.apply_factor()
            self.served.publish()

    def clear(self) -> None:
        """Forget the window. A bucket under way is seen through first, because the other ranks count on it."""
        self._queue.finish_own()
        self.served.withdraw()
        self.local.clear()
        self.reduced.clear()
        self.syncing, self._paced_numel, self._sent = False, 0, 0

    def drop_early_parts(self) -> None:
        """On all ranks together."""
        self._queue.drop_early_parts()

    def buffers(self) -> list[torch.Tensor]:
        return self._queue.buffers()

    def release_buffers(self) -> None:
        self._queue.release_buffers()

    def _worth_sending(self) -> int:
        """Small gradients wait for company, because each collective costs a latency."""
        self.local.absorb(for_keeps=False)
        ready = self.local.ready
        return ready if 2 * self._numel_of(ready & ~self._large) >= self.comm.bucket_size else ready & self._large

    def _round_in_pass(self, members: int) -> None:
        """The schedule's next reduction may do for it. A paced one may also wait for that."""
        rank_sync, is_paced = self.comm.rank_sync, self._pacing is Pacing.PACED
        fits = self._is_reduction if is_paced else functools.partial(self._leaves_little, members)
        if not (rank_sync.is_replaying() and (rank_sync.follow(fits) or (is_paced and rank_sync.is_scheduled(fits)))):
            self._round(self._reducing, Vote.MID_PASS, members)

    def _last_round(self, op: Op, votes: Vote, members: int) -> Agreed:
        rank_sync = self.comm.rank_sync
        if op is self._reducing and rank_sync.is_replaying() and rank_sync.follow(self._is_reduction, may_skip=True):
            return Agreed(Vote.MID_PASS)
        return self._round(op, votes, members)

    def _is_reduction(self, entry: Entry) -> bool:
        return entry.op is self._reducing

    def _leaves_little(self, members: int, entry: Entry) -> bool:
        if entry.op is not self._reducing or entry.agreed is None:
            return False
        return self._numel_of(members & ~entry.agreed.members) <= self.comm.bucket_size

    def _round(self, op: Op, votes: Vote, members: int) -> Agreed:
        """See Note [Rounds]."""
        rank_sync, count = self.comm.rank_sync, len(self.layouts)
        if self._observer is not None and (observing := self._observer.op()) is not None:
            rank_sync.log(observing)

        def plan(agreed: Agreed) -> list[tuple[Bucket, bool]]:
            union, members = agreed.votes, agreed.members & (1 << count) - 1
            if Vote.HOOKS_BUCKETS | Vote.MID_PASS in union:  # a hook must not get a gradient in instalments
                unfinished = members & ~self.local.ready if Vote.MID_PASS in votes else 0
                members &= ~rank_sync.check(op, Vote.NONE, unfinished, count).members
            return [(bucket, Vote.HOOKS_BUCKETS in union) for bucket in self._plan(members)]

        offer = Agreed(votes if self._observer is None else votes | Vote.HOOKS_BUCKETS, members)
        return rank_sync.run(op, Launcher(plan, self._launch), offer, 2 * count)

    @without_graph
    def _launch(self, item: tuple[Bucket, bool]) -> None:
        bucket, any_rank_observes = item
        self.served.withdraw()
        held = self.local.held
        (self._queue.launch if self.syncing else self._queue.launch_zeros)(bucket, self._observer, any_rank_observes)
        self._sent |= held & ~self.local.held
        self.buckets_reduced += 1

    def _plan(self, members: int) -> list[Bucket]:
        if members not in self._plans:
            layouts = [self.layouts[index] for index in set_bits(members)]
            self._planned += len(layouts)
            if self._planned > 4 * len(self.layouts):  # paths change from step to step
                self._plans, self._planned = {}, len(layouts)
            self._plans[members] = fill_buckets(layouts, self.comm.bucket_size)
        return self._plans[members]


def _numel_of(layouts: list[ShardLayout], members: int) -> int:
    return sum(layouts[index].numel for index in set_bits(members))


def _serve(layouts: list[ShardLayout], reduced: ReducedGrads, comm: CommContext) -> ServedShards:
    def summarize(pieces: Iterable[torch.Tensor]) -> list[list[float]]:
        rows = []
        for piece in pieces:
            row = torch.zeros(1, len(STATS_COLUMNS), dtype=torch.float64, device="cpu")
            comm.kernels_for(row.device).measure([piece], row)
            rows += row.tolist()
        return rows

    served = ServedShards("gradients", comm.streams, lambda index: reduced.peek(layouts[index]), summarize)
    comm.rank_sync.presence.shard_server.add(served, comm.device)
    return served
