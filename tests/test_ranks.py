import random

import pytest

from nbdist import NbdistError
from nbdist.ranks import format_ranks, parse_ranks


@pytest.mark.parametrize(
    ("spec", "ranks"),
    [
        (None, [0, 1, 2, 3]),
        ("ALL", [0, 1, 2, 3]),
        (2, [2]),
        ("0,2-3", [0, 2, 3]),
        (" 0 , 2 - 3 ", [0, 2, 3]),
        ("[1, 0]", [0, 1]),
        ([3, 3, 1], [1, 3]),
    ],
)
def test_ranks_are_read_in_every_documented_form(spec, ranks):
    assert parse_ranks(spec, 4) == ranks


@pytest.mark.parametrize("spec", ["4", "-1", "3-1", "0-999999999", "a", "", "[]", "1.5", [-1], "²"])
def test_bad_ranks_get_one_sentence(spec):
    with pytest.raises(NbdistError, match=r"\A[^\n]+\Z"):
        parse_ranks(spec, 4)


def test_formatted_ranks_read_back():
    dice = random.Random(0)
    for _ in range(200):
        ranks = sorted(dice.sample(range(20), dice.randint(1, 20)))
        assert parse_ranks(format_ranks(ranks), 20) == ranks
