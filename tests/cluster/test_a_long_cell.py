import threading

import pytest

from tests.support.clock import SkippingClock
from tests.support.workers import LARGE_SUM, lan

COUNT = """%%distributed
import time
runs, began = globals().get('runs', 0) + 1, time.monotonic()
for second in range(300 * rank):
    print(second)
    while time.monotonic() < began + second + 1: time.sleep(0.02)
"""


@pytest.mark.slow
def test_a_five_minute_cell_runs_once_and_loses_no_output_to_a_minute_without_the_laptop(
    tmp_path, monkeypatch
):
    clock = SkippingClock(tmp_path / "clock", monkeypatch)
    with lan(tmp_path) as notebook:
        cell = notebook.begin(f"{COUNT}{LARGE_SUM}; print('runs', runs)")
        cell.wait_for_text("waiting for rank 1")

        notebook.hosts[0].cut()
        threading.Timer(60, notebook.hosts[0].heal).start()  # Really, so that TCP backs off.

        cell.wait_for_text("out of reach")
        cell.wait_for_text(r"\] 62\b", 450)
        for second in range(63, 300):
            if f"[rank 1] {second}" not in cell.lines:
                clock.skip_a_second()
                cell.wait_for_text(rf"\] {second}\b")
        assert cell.wait().error is None
    assert cell.lines == [
        *(f"[rank 1] {second}" for second in range(300)),
        "[ranks 0-1] tensor([3.])",
        "[ranks 0-1] runs 1",
    ]
