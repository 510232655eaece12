"""`%%distributed --together`, apart from training: one process, one random state, one bar."""

DRAW = "import random, numpy; print(random.random(), numpy.random.rand(), torch.rand(()).item())"


def test_libraries_see_one_process_and_one_rank_leads(local):
    cell = local.on_ranks("import nbdist; dist.get_world_size(), nbdist.leads()", "--together")
    assert cell.lines == ["[rank 0] (1, True)", "[rank 1] (1, False)"]


def test_the_ranks_draw_alike_in_that_cell_only(local):
    local.on_ranks("_ = torch.manual_seed(rank)")
    (line,) = local.on_ranks(DRAW, "--together").lines
    assert line.startswith("[ranks 0-1]") and line.endswith(" 0.49625658988952637")  # Of seed 0.
    assert len(local.on_ranks("torch.rand(()).item()").lines) == 2


def test_bars_and_updated_displays_show_once(local):
    code = """
from IPython.display import HTML, display
print("before")
print(f"\\rLoading: {10 + rank}%")
display(HTML("<i>soon</i>"), display_id=True).update(f"{rank} s left")
print("after")
"""
    shown = ["before", "Loading: 10%", "'0 s left'", "after"]
    assert local.on_ranks(code, "--together").lines == [f"[ranks 0-1] {it}" for it in shown]


def test_a_feature_reaches_the_cells_ranks(local):
    code = """
from nbdist.features.together.on_rank import _host
total = torch.ones(1)
with _host.world.cell_group() as group:
    dist.all_reduce(total, group=group)
total.item()
"""
    assert local.on_ranks(code, "--together").lines == ["[ranks 0-1] 2.0"]
    assert local.on_ranks(code, "--together --ranks 1").lines == ["[rank 1] 1.0"]


def test_solo_and_together_exclude_each_other(local):
    assert "Choose one" in local.begin("%%distributed --together --solo\n1").wait().traceback
