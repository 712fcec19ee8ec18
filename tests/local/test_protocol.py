"""No interleaving of these programs deadlocks, or starts collectives that do not match. See interleavings.py."""

import pytest
from interleavings import Explorer, Fault

from deepspeed_ext.comm import ballot, rank_sync
from deepspeed_ext.comm.presence import Presence
from deepspeed_ext.comm.rank_sync import RankSync

USUAL, WITH_OWN = "F01 B10 S", "F01 A B10 S"
# What the first rank does, and what the others do.
PROGRAMS = {
    "alike": (USUAL, USUAL),
    "skips a block": ("F1 B1 S", USUAL),
    "skips the last block": ("F0 A B0 S", WITH_OWN),
    "another order": ("F10 A B01 S", WITH_OWN),
    "one more block": ("F012 A B210 S", WITH_OWN),
    "a block twice": ("F011 B110 S", USUAL),
    "zero for a loss": ("F01 A B S", WITH_OWN),
    "one more micro-batch": ("F01 N10 F01 B10 S", USUAL),
    "skips a backward under no_sync": ("F01 A F0 B0 S", "F01 N10 A F0 B0 S"),
    "generates for longer": ("E01 E01 E01 A", "E01 A"),
    "validates while the others train on": ("E01 F01 B10 S", USUAL),
    "validates with a graph": ("F01 F01 B10 S", USUAL),
    "validates before a barrier": ("E01 A F01 B10 S", "A F01 B10 S"),
    "validates after the others' end": ("E01 E01", ""),
    "reads gradients": ("F01 B10 R A R S", "F01 B10 A S"),
    "reads gradients between forward and backward": ("F01 R B10 S", USUAL),
    "one more batch": (f"{USUAL} {USUAL} J", f"{USUAL} J"),
    "no batch": ("J", f"{USUAL} J"),
    "reads before all write": ("E0 W E1", "W E1"),
    "reads after all write": ("W E0 A W", "W A W"),
}
# With these, a reader may lose patience at any moment.
LATE = {
    "reads while the others poll": ("S E01 R M W", "S P W"),
    "reads between two writes": ("W E0 M W E0", "W P W E0"),
    "is only slow": ("W E0 R W", "W E0 R W"),
    "is slow in training": ("F0 A B0 S", "F0 A B0 S"),
}
TOO_LONG_FOR_THREE = {"another order", "one more block", "skips a backward under no_sync", "validates before a barrier"}
BACKENDS = {"gloo": {"collective", "foreign"}, "NCCL with .item()": {"foreign"}, "NCCL": set()}


def explore(name, size, backend, is_settled):
    first, others = (f"{USUAL} {USUAL} " * is_settled + program for program in (PROGRAMS | LATE)[name])
    explorer = Explorer([first, *[others] * (size - 1)], BACKENDS[backend], impatience=int(name in LATE))
    assert explorer.explore() > 5
    return explorer


@pytest.mark.parametrize(
    ("name", "size"),
    [(name, 2) for name in PROGRAMS]
    + [
        pytest.param(name, 3, marks=[pytest.mark.slow, pytest.mark.long])
        for name in PROGRAMS
        if name not in TOO_LONG_FOR_THREE
    ],
)
def test_every_interleaving(name, size):
    for backend in BACKENDS:
        fresh, settled = (explore(name, size, backend, is_settled) for is_settled in (False, True))
        if name == "alike":
            assert settled.replayed and not fresh.replayed and not fresh.readings_alone + settled.readings_alone
        assert fresh.readings_alone or name != "validates before a barrier"


@pytest.mark.parametrize(
    ("name", "size", "is_settled"),
    [
        *((name, 2, False) for name in LATE),
        ("reads between two writes", 3, False),
        pytest.param("is slow in training", 2, True, marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_every_interleaving_with_a_late_rank(name, size, is_settled):
    for backend in ("gloo", "NCCL with .item()"):
        assert explore(name, size, backend, is_settled).readings_alone


@pytest.mark.slow
def test_three_ranks_that_all_differ():
    for blocking in BACKENDS.values():
        assert Explorer(["F0 A B0 S", "F1 A B S", "E0 F1 A B1 S"], blocking).explore() > 100


def never_catch_up(*arguments):
    move = ballot.decide(*arguments)
    return ballot.Move.ASK_AGAIN if move is ballot.Move.CATCH_UP else move


def end_forward_without_dummies(self, expects_backward):
    self._pass.part = rank_sync.Part.BETWEEN


@pytest.mark.parametrize(
    ("planted", "case", "found"),
    [
        ((ballot.Tally, "is_in_order", True), ("validates before a barrier", 2, "NCCL", False), "do not match"),
        (
            (Presence, "summon_if_in_vain", lambda *_: None),
            ("validates before a barrier", 2, "gloo", False),
            "deadlock",
        ),
        (
            (Presence, "_is_held_up", lambda *_: False),
            ("validates after the others' end", 2, "gloo", False),
            "deadlock",
        ),
        (
            (RankSync, "end_forward", end_forward_without_dummies),
            ("skips the last block", 2, "NCCL", True),
            "match",
        ),
        ((rank_sync, "decide", never_catch_up), ("one more micro-batch", 2, "NCCL", True), "circles"),
        ((Presence, "_find_late", lambda *_: None), ("reads between two writes", 2, "gloo", False), "deadlock"),
        ((Presence, "_count_generation", lambda _: None), ("is only slow", 2, "gloo", False), "old and new"),
    ],
)
def test_a_planted_fault_is_found(planted, case, found, monkeypatch):
    monkeypatch.setattr(*planted)
    with pytest.raises(Fault, match=found):
        explore(*case)
