"""Named to come first, so that its minutes of waiting pass beside the other tests."""

import threading

import pytest

from tests.support.workers import LARGE_SUM, lan


@pytest.mark.slow
def test_a_five_minute_cell_runs_once_and_loses_no_output_to_a_minute_without_the_laptop(tmp_path):
    with lan(tmp_path) as notebook:
        cell = notebook.begin(
            "%%distributed\nimport time\nruns = globals().get('runs', 0) + 1\n"
            "for second in range(300 * rank): print(second); time.sleep(1)\n"
            f"{LARGE_SUM}; print('runs', runs)"
        )
        cell.wait_for_text("waiting for rank 1")

        notebook.hosts[0].cut()
        threading.Timer(60, notebook.hosts[0].heal).start()

        cell.wait_for_text("out of reach")
        assert cell.wait(450).error is None
    assert cell.lines == [
        *(f"[rank 1] {second}" for second in range(300)),
        "[ranks 0-1] tensor([3.])",
        "[ranks 0-1] runs 1",
    ]
