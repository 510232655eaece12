import pytest

from nbdist.frontend.arguments import split_line, split_statement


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
