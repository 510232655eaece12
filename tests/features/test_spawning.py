import pytest

from tests.support.loaders import BATCHES, load_from_a_script, load_from_cells


def test_spawned_workers_load_what_cells_define(local):
    assert load_from_cells(local, "spawn") == f"[rank 0] {BATCHES}"


@pytest.mark.slow
def test_spawned_workers_load_what_a_script_defines(remote):
    (remote.workers[0].folder / "loads.py").write_text("raise SystemExit('a stale copy ran')")

    assert load_from_a_script(remote, "spawn") == f"[ranks 0-1] {BATCHES}"
