"""The sliced waits mean what the plain ones do. tests/net/test_on_windows.py stops them."""

import queue
import threading
from concurrent.futures import CancelledError, Future

import pytest

from nbdist.patches import Patches
from nbdist.rank import stoppable_waits


@pytest.fixture(autouse=True)
def sliced(monkeypatch):
    monkeypatch.setattr(stoppable_waits, "_SLICE_SECONDS", 0.002)
    with Patches() as patches:
        stoppable_waits.install(patches)
        yield


def later(task, *arguments):
    timer = threading.Timer(0.02, task, arguments)
    timer.start()
    return timer


def test_each_wait_outlasts_its_slices():
    event, future, items, done = threading.Event(), Future(), queue.Queue(), []

    later(event.set)
    assert event.wait() is True
    later(future.set_result, 1)
    assert (future.result(), future.exception()) == (1, None)
    later(items.put, 2)
    assert items.get() == 2
    later(done.append, 3).join()
    assert done == [3]


def test_timeouts_and_failures_are_the_usual_ones():
    failed, cancelled = Future(), Future()

    assert threading.Event().wait(timeout=0.01) is False
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=0.01)
    with pytest.raises(TimeoutError):
        failed.result(0.01)
    later(failed.set_exception, TimeoutError("its own"))
    with pytest.raises(TimeoutError, match="its own"):
        failed.result()
    later(cancelled.cancel)
    with pytest.raises(CancelledError):
        cancelled.result()
