import random

import pytest

from nbdist import NbdistError
from nbdist.cluster.settings import Settings
from nbdist.frontend.arguments import split_line, split_statement
from nbdist.net.pairing import new_code, normalise_code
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


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("--ranks [0, 1] --show", ["--ranks", "[0, 1]", "--show"]),
        ("--ranks=0, 2 - 3", ["--ranks", "0, 2 - 3"]),
        (r'data\train "my file.pt"', [r"data\train", "my file.pt"]),
        ("-n 2  # or: --remote 2, for Bob's PCs", ["-n", "2"]),
        ("take#2.pt", ["take#2.pt"]),
        ('--env "ARGS=-x --gpus=0,1 -y" -g 0, 1', ["--env", "ARGS=-x --gpus=0,1 -y", "-g", "0, 1"]),
    ],
)
def test_a_magic_line_is_split_as_people_type_it(line, words):
    assert split_line(line) == words


@pytest.mark.parametrize(
    ("line", "flags", "statement"),
    [
        ("print('--ranks')", "", "print('--ranks')"),
        ('--ranks "0, 1" x', '--ranks "0, 1"', "x"),
        ("--ranks 0 -x", "--ranks 0", "-x"),
        ("--ranks 0, 1 x", "--ranks 0, 1", "x"),
        ("--ranks [0, 1] [rank]", "--ranks [0, 1]", "[rank]"),
        ("--ranks 1 1 + 1", "--ranks 1", "1 + 1"),
        ("--show --timeout=2 f()", "--show --timeout=2", "f()"),
    ],
)
def test_the_statement_after_the_flags_is_left_untouched(line, flags, statement):
    assert split_statement(line, ("--show",)) == (flags, statement)


def test_a_code_is_accepted_in_any_case_and_without_dashes():
    code = new_code()

    assert normalise_code(code.lower().replace("-", "")) == normalise_code(code)
    assert normalise_code("oooo-iiii-LLLL") == "000011111111"
    with pytest.raises(NbdistError, match="not a pairing code"):
        normalise_code(code[:-1])


@pytest.mark.parametrize(
    ("flags", "local", "size"),
    [({}, 2, 2), ({"remote": 3}, 0, 3), ({"n": 1, "remote": 1}, 1, 2), ({"gpus": [0, 1, 2]}, 3, 3)],
)
def test_local_and_remote_ranks_add_up(flags, local, size):
    settings = Settings.checked(**flags)

    assert (settings.local, settings.size) == (local, size)


@pytest.mark.parametrize(
    "flags",
    [
        {"n": 0},
        {"n": -1, "remote": 2},
        {"n": 10**6},
        {"address": "my-laptop.local"},
        {"plain": True, "backend": "zmq"},
        {"gpus": [0], "device": "cpu"},
        {"env": {"A=B": "c"}},
    ],
)
def test_impossible_settings_are_refused(flags):
    with pytest.raises(NbdistError):
        Settings.checked(**flags)
