import pytest

from nbdist.features.completion.rank_code import rank_code_at
from nbdist.frontend.routing import is_plain


def found(marked, automatic=False):
    cell = marked.replace("|", "")
    code = rank_code_at(cell, marked.index("|"), automatic)
    return code and (cell[code.start : code.end], code.ranks and code.ranks.strip())


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("%%distributed\nx = 1\nmo|", ("x = 1\nmo", None)),
        ("\n%%distributed --ranks 0, 2 --show\nmo|del", ("model", "0, 2")),
        ("%%rank [1]\nmo|", ("mo", "[1]")),
        ("%%rank[1]  # why\nmo|", ("mo", "[1]")),
        ("x = 1\n%distributed --ranks 1 print(mo|)\ny = 2", ("print(mo)", "1")),
        ("%distributed |", ("", None)),
        ("%dist_pull mo|", ("mo", None)),
        ("%%distributed --ra|\nx", None),
        ("%distributed --ra|", None),
        ("%distributed x\nmo|", None),
        ("%dist_push mo|", None),
        ("mo|", None),
    ],
)
def test_the_ranks_code_is_found_around_the_cursor(cell, expected):
    assert found(cell) == expected


def test_automatic_mode_gives_the_ranks_plain_cells_only():
    assert found("x = 1\nmo|", automatic=True) == ("x = 1\nmo", None)
    assert found("%dist_push mo|", automatic=True) is None


@pytest.mark.parametrize(
    "cell", ["", "# note", "# note\n%dist_status", "!ls", "%%time\nx", "?%sync", "  %sync"]
)
def test_magics_and_empty_cells_are_not_plain(cell):
    assert not is_plain(cell)
