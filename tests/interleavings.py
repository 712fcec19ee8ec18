"""Runs the protocol between ranks in one process, over every interleaving of some small programs.

`RankSync`, `Presence`, the schedules and the choice of whom to serve are the real ones. The links between the ranks
are played by the explorer, and the fetcher and the reducer by a few lines that move no data.

A rank is a function of what it has been told. So its state is that history, and its next move is found by running it
again from the start. One rank's questions about the others are answered from one moment, each with the one status that
the rank has published.
"""

import copy
import functools
import math
import operator
from types import SimpleNamespace
from typing import NamedTuple

from deepspeed_ext.comm.ops import Agreed, Kind, Op, Vote
from deepspeed_ext.comm.presence import Activity
from deepspeed_ext.comm.rank_sync import RankSync
from deepspeed_ext.comm.schedule import Launcher, Schedules
from deepspeed_ext.zero3.wants import Wants, pack, unpack, whom_to_serve

BLOCKS = 3
REDUCE = Op(Kind.REDUCE)


class Fault(Exception):
    pass


class Paused(BaseException):
    pass


class Rank:
    """A program is words: `F01` is a forward through blocks 0 and 1, `E` one without a graph, `B` a backward, and `N`
    one under no_sync. `S` steps, `A` is the program's own all-reduce, `R` reads gradients and `J` ends a join block.
    `W` writes to a weight. `P` polls for the file that the first rank's `M` makes."""

    def __init__(self, rank, size, history):
        self.history, self.collectives, self.foreign, self.held, self.syncing = list(history), [], 0, 0, False
        links = {"union": self.union, "all_gather": lambda own: self.pause("all_gather", own)}
        self.hosts = SimpleNamespace(rank=rank, size=size, ranks=tuple(range(size)), awaited=None, **links)
        self.hosts.describe = lambda values, phrase: str(values)
        server = SimpleNamespace(handlers={}, is_running=True, ask=lambda *question: self.pause("ask", question))
        counts = SimpleNamespace(since_base=lambda ranks: (self.foreign, 0), rebase=lambda: None)
        self.sync, self.schedules = RankSync(self.hosts, server, counts), Schedules()
        self.sync.presence._attending = self
        self.sync._started = lambda: len(self.collectives) - self.foreign
        self.op, self.want_bits, self.wanted = Op(Kind.GATHER), len(Wants._fields) * BLOCKS, 0
        self.launcher = Launcher(lambda agreed: [agreed.members], self.start_gather)
        self.reducing = Launcher(lambda agreed: [agreed.members] * bool(agreed.members), self.start_reduction)
        self.sync.suppliers.add(self)
        self.is_attending, self.readings_alone, self.writes, self.has_made_file = False, 0, 0, False

    def __enter__(self):
        self.pause("lock")
        self.is_attending = True

    def __exit__(self, *unused):
        self.is_attending = False

    def pause(self, kind, detail=None):
        presence = self.sync.presence
        while self.history:
            event, value = self.history.pop(0)
            if event == "resume":
                return value
            if event == "found":  # by the watching thread
                presence._found = value
            else:  # a proxy has attended
                presence._publish(exchanges=value)
        frozen = copy.copy(presence)
        frozen._hosts = copy.copy(self.hosts)
        frozen._foreign = SimpleNamespace(since_base=lambda ranks, count=self.foreign: (count, 0))
        counts = self.sync.replayed, self.readings_alone
        self.state = State(kind, detail, tuple(self.collectives), frozen, self.is_attending, counts)
        self.state = self.state._replace(writes=self.writes, has_made_file=self.has_made_file)
        raise Paused

    def union(self, bits, length, purpose):
        return self.pause("union", (bits, length))

    def choose(self, wants, is_unanimous):
        wants = Wants(*unpack(wants, BLOCKS, len(Wants._fields)))
        return whom_to_serve(wants, [SimpleNamespace(block=1 << index) for index in range(BLOCKS)])[0]

    def start(self, name):
        self.collectives.append(name)
        self.pause("collective")

    def start_gather(self, members):
        self.wanted &= ~members
        self.start(f"gather {members:b}")

    def start_reduction(self, members):
        self.held &= ~members if self.syncing else -1
        self.start(f"reduce {members:b}")

    def fetch(self, block, field):
        self.wanted = 1 << block
        while self.wanted:
            if self.sync.follow(lambda entry: entry.op is self.op and entry.agreed.members & self.wanted, True):
                continue
            if Vote.ALONE in self.sync.gather(self, pack(Wants(**{field: self.wanted}), BLOCKS)).votes:
                self.wanted, self.readings_alone = 0, self.readings_alone + 1
                self.pause("read alone")

    def write(self):
        self.pause("write")
        self.writes += 1
        self.sync.presence._count_generation()

    def reduce(self, op, votes):
        def fits(entry):
            return entry.op is REDUCE

        is_replayed = op is REDUCE and self.sync.is_replaying()
        if is_replayed and (self.sync.follow(fits, may_skip=not votes) or (votes and self.sync.is_scheduled(fits))):
            return Vote.MID_PASS
        return self.sync.run(op, self.reducing, Agreed(votes, self.held), BLOCKS).votes

    def flush(self, op):
        self.syncing = True
        while Vote.MID_PASS in self.reduce(op, Vote.NONE):
            pass
        self.syncing = False
        if self.held:
            raise Fault("a gradient was left behind")

    def run(self, word):
        action, blocks, sync = word[0], list(map(int, word[1:])), self.sync
        if action in "FE":
            sync.begin_forward(self.schedules, action, 0)
            for block in blocks:
                self.fetch(block, "forward")
            sync.end_forward(expects_backward=action == "F")
        elif action in "BN":
            self.syncing = action == "B"
            sync.begin_backward(self.schedules, Op(Kind.BACKWARD, action), 0, self.syncing)
            for position, block in enumerate(blocks):
                if position == 1 and self.syncing:
                    self.reduce(REDUCE, Vote.MID_PASS)
                self.fetch(block, "backward")
                self.held |= 1 << block
            self.flush(REDUCE) if self.syncing else sync.end_pass()
        elif action == "S":
            self.flush(Op(Kind.STEP))
            self.write()
        elif action == "W":
            sync.require_all(Op(Kind.WRITE_TO, "weight"))
            self.write()
        elif action == "P":
            self.pause("poll")
        elif action == "M":
            self.has_made_file = True
        elif action == "A":
            self.foreign += 1
            self.collectives.append("the program's")
            self.pause("foreign")
        elif action == "R":
            sync.check(Op(Kind.READ, "norms"), Vote.OPTIONAL)
        while action == "J" and (op := sync.await_others()):
            self.flush(REDUCE if op.kind is Kind.REDUCE else op)
            self.write() if op.kind is Kind.STEP else None


class State(NamedTuple):
    waits_in: str
    detail: object
    collectives: tuple
    presence: object
    is_attending: bool
    counts: tuple
    writes: int = 0
    has_made_file: bool = False


class World(NamedTuple):
    histories: tuple
    summoned: frozenset = frozenset()  # of ranks and exchanges, whose proxies have not yet woken
    proxies: frozenset = frozenset()  # of ranks and their ballots


class Explorer:
    """`blocking` names the collectives that hold the host until all ranks have started them. With some
    `impatience`, a reader may give up on a late rank at any moment that many times, and then when all else waits."""

    def __init__(self, programs, blocking, impatience=0):
        self.impatience = impatience
        self.programs, self.blocking, self.size = programs, blocking, len(programs)
        self.state_of = functools.cache(self.state_of)
        self.replayed = self.readings_alone = 0

    def state_of(self, number, history):
        if len(history) > 400:
            raise Fault("the ranks go round in circles")
        rank = Rank(number, self.size, history)
        try:
            for word in self.programs[number].split():
                rank.run(word)
            rank.sync.presence._publish(activity=Activity.ENDING)
            rank.pause("end")
        except Paused:
            return rank.state

    def explore(self):
        """Raises a `Fault`, or returns the number of states."""
        seen, todo = set(), [World(((),) * self.size)]
        while todo:
            if (world := todo.pop()) in seen:
                continue
            seen.add(world)
            states = [self.state_of(*each) for each in enumerate(world.histories)]
            longest = max((state.collectives for state in states), key=len)
            if any(state.collectives != longest[: len(state.collectives)] for state in states):
                raise Fault(f"the collectives do not match: {[state.collectives for state in states]}")
            if any(state.waits_in == "read alone" for state in states) and len({state.writes for state in states}) > 1:
                raise Fault("a rank reads old and new shards")
            hasty = sum(event == "found" for history in world.histories for event, _ in history) < self.impatience
            following = self.following(world, states, math.inf if hasty else 0)
            if not following and self.impatience:
                following = self.following(world, states, math.inf)
            todo += following
            if not following:
                if any(state.waits_in != "end" or state.collectives != longest for state in states):
                    raise Fault(f"deadlock in {[state.waits_in for state in states]}")
                self.replayed += sum(state.counts[0] for state in states)
                self.readings_alone += sum(state.counts[1] for state in states)
        return len(seen)

    def following(self, world, states, waited):
        return [each for each in self.moves(world, states, waited) if each != world]

    def moves(self, world, states, waited):
        proxies = dict(world.proxies)
        for number, state in enumerate(states):
            kind = state.waits_in
            if kind == "ask":
                member, _, asker = state.detail
                yield told(world, {number: ("resume", tuple(self.presence(states, member).status(asker)))})
            elif kind in ("collective", "foreign"):
                if kind not in self.blocking or all(len(each.collectives) >= len(state.collectives) for each in states):
                    yield told(world, {number: ("resume", None)})
            elif (
                (kind == "lock" and number not in proxies)
                or (kind == "poll" and states[0].has_made_file)
                or kind in ("write", "read alone")
            ):
                yield told(world, {number: ("resume", None)})
            elif kind == "union":
                yield self.watched(world, states, number, waited)
        for summons in world.summoned:
            yield self.woken(world._replace(summoned=world.summoned - {summons}), states, *summons)
        if all(state.waits_in == "all_gather" for state in states):
            yield told(world, dict.fromkeys(range(self.size), ("resume", tuple(state.detail for state in states))))
        present = {number: state.detail for number, state in enumerate(states) if state.waits_in == "union"}
        if present and len(ballots := present | proxies) == self.size:
            if len({length for _, length in ballots.values()}) > 1 or present.keys() & proxies.keys():
                raise Fault("the exchanges do not match")
            union = functools.reduce(operator.or_, (bits for bits, _ in ballots.values()))
            events = {number: ("attended", states[number].presence._status.exchanges + 1) for number in proxies}
            yield told(world._replace(proxies=frozenset()), events | dict.fromkeys(present, ("resume", union)))

    def presence(self, states, number):
        """A copy that may be changed. A rank in a union waits for the first one that is not."""
        presence = copy.copy(states[number].presence)
        presence._hosts = copy.copy(presence._hosts)
        presence._hosts.awaited = next((n for n, state in enumerate(states) if state.waits_in != "union"), None)
        return presence

    def watched(self, world, states, number, waited):
        presence, summoned = self.presence(states, number), set()

        def ask(member, question, *arguments):
            if question == "attend":
                return summoned.add((member, *arguments))
            return self.presence(states, member).status(*arguments)

        presence._server, before = SimpleNamespace(ask=ask), presence._found
        presence.summon_if_in_vain(presence._status, waited) if presence._wait else None
        fresh = {
            each for each in summoned if states[each[0]].waits_in != "union" and each[0] not in dict(world.proxies)
        }
        world = world._replace(summoned=world.summoned | fresh)
        return world if presence._found == before else told(world, {number: ("found", presence._found)})

    def woken(self, world, states, number, exchange, why):
        presence, cast = self.presence(states, number), []
        is_free = not states[number].is_attending and number not in dict(world.proxies)
        presence._attending = SimpleNamespace(acquire=lambda blocking: is_free, release=lambda: None)
        presence._hosts.union = lambda bits, length, purpose: cast.append((number, (bits, length))) or 0
        presence.attend_as_proxy(exchange, why)
        return world._replace(proxies=world.proxies | set(cast))


def told(world, events):
    histories = ((*old, events[number]) if number in events else old for number, old in enumerate(world.histories))
    return world._replace(histories=tuple(histories))
