import dataclasses
import itertools

from pairwise import pairwise


@dataclasses.dataclass
class Settings:
    stage: int
    precision: str


def test_every_two_values_meet_in_far_fewer_cases():
    rows = list(itertools.product(range(4), "abc", [False, True], [2, 3]))
    rows = [row for row in rows if row[0] or not row[2]]  # not every product is full
    chosen = pairwise([{"setup": Settings(*row[:2]), "offload": row[2], "ranks": row[3]} for row in rows])
    for first, second in itertools.combinations(range(4), 2):
        assert {(rows[i][first], rows[i][second]) for i in chosen} == {(row[first], row[second]) for row in rows}
    assert len(chosen) <= 14 < len(rows)


def test_a_single_setting_keeps_all_its_values():
    assert pairwise([{"stage": stage} for stage in range(4)]) == [0, 1, 2, 3]
