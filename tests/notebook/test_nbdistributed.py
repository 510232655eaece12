import pytest

from tests.support.frontend import ask


@pytest.fixture
def automatic(local):
    local.run("%dist_mode --enable")
    yield local
    local.run("%dist_mode -d")


@pytest.mark.parametrize(
    ("line", "label"),
    [("%%rank [1]", "rank 1"), ("%%rank[1]", "rank 1"), ("%%rank [0-1]", "ranks 0-1")],
)
def test_rank_runs_a_cell_on_the_named_ranks(local, line, label):
    assert local.run(f"{line}\nprint(gpu_id)").text == f"[{label}] None"


@pytest.mark.parametrize(
    ("cell", "advice"),
    [
        ("%%rank\npass", "%%rank [0,1]"),
        ("%%rank [5]\npass", "There is no rank 5"),
        ("%dist_mode -e -d", "%dist_mode?"),
        ("%sync now", "%sync?"),
    ],
)
def test_a_mistake_gets_one_sentence(local, cell, advice):
    (sentence,) = local.fail(cell, "NbdistError").splitlines()

    assert advice in sentence


def test_sync_meets_at_a_barrier(local):
    assert local.run("%sync").text == "Synchronized ranks 0-1."


def test_automatic_mode_starts_off(local):
    assert "is off" in local.run("%dist_mode").text


def test_automatic_mode_sends_plain_cells_and_keeps_magics(automatic):
    assert automatic.run("# note\nprint(f'{world_size}')").text == "[ranks 0-1] 2"
    assert automatic.run("%%rank [1]\nrank").text == "[rank 1] 1"
    assert "is on" in automatic.run("# note\n%dist_mode").text
    assert "ZeroDivisionError" in automatic.fail("1 / rank")


def test_automatic_mode_leaves_an_editors_own_code_in_the_notebook(automatic):
    request = automatic.client.execute("probe = 5", silent=True, user_expressions={"it": "probe"})

    assert ask(automatic, request)["user_expressions"]["it"]["data"] == {"text/plain": "5"}


def test_each_magic_has_help_with_an_example(local):
    names = "rank", "sync", "dist_mode", "dist_reset"
    local.run(
        f"from nbdist.notebook.magics.nbdistributed import NbdistributedMagics\nnames = {names}"
    )

    cell = local.run("all('Example::' in getattr(NbdistributedMagics, it).__doc__ for it in names)")

    assert cell.text == "True"
