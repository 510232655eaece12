"""Calls from the user's own threads and child processes."""

import gc
import sys
import weakref

import pytest

from nbdist.group.callsite import threads_run_users_code
from tests.group.harness import ending
from tests.support.waiting import wait_for

# Once a peer's record is here, holds all later messages back until `go`, as a slow network would.
DELAY_NEWS = """
    hub, held = world._coordinator, []
    while not hub.matcher._early_records:
        time.sleep(0.01)
    deliver, tick = hub.deliver, hub.mesh.on_tick
    def release():
        tick()
        if hub.matcher.calls and all(call.announced for call in hub.matcher.calls.values()):
            globals()["announced"] = True
        if "go" in globals():
            hub.deliver, hub.mesh.on_tick = deliver, tick
            for message in held:
                deliver(*message)
    hub.deliver, hub.mesh.on_tick = lambda *message: held.append(message), release
"""


def test_a_thread_that_will_send_is_not_a_deadlock(two):
    results = two.run("""
        import threading
        def later():
            time.sleep(0.3)
            dist.send(torch.ones(1), 1 - rank)
        thread = threading.Thread(target=later)
        thread.start()
        result = dist.recv(torch.ones(1))
        thread.join()
    """)

    assert results == [1, 0]


def test_a_threads_collectives_pair_across_cells(two):
    start = """
        import threading
        x = torch.ones(10**5)
        thread = threading.Thread(target=dist.all_reduce, args=(x,))
        thread.start()
    """
    two.run(start, [0])
    assert two.sums_are_right()
    two.run(start, [1])

    assert two.run("thread.join(); result = x[0].item()") == [2, 2]


def test_stop_ends_the_threads_of_its_cell_so_that_they_never_pair_later(two):
    code = """
        import threading
        def add(x, hold):
            while hold and "go" not in globals():
                time.sleep(0.01)
            dist.all_reduce(x)
        x = torch.tensor({value})
        thread = threading.Thread(target=add, args=(x, {hold}))
        thread.start()
        threads = [*globals().get("threads", []), thread]
        while {until_stop} or any(thread.is_alive() for thread in threads):
            time.sleep(0.01)
        result = x.item()
    """
    running = two.start(code.format(value=100, hold="rank == 1", until_stop=True))
    two.wait_until_blocked(0)
    wait_for(lambda: two[1].call("has", "threads"), "rank 1's thread")

    two.everywhere("stop")
    two[1].call("define", "go")

    assert [ending(future).error for future in running] == ["KeyboardInterrupt"] * 2
    assert two.run(code.format(value="rank + 1", hold=False, until_stop=False)) == [3, 3]


def test_a_new_thread_does_not_pair_with_a_stopped_one_whose_news_is_late(two):
    start = """
        import threading
        x = torch.tensor({value})
        thread = threading.Thread(target=dist.all_reduce, args=(x,))
        thread.start()
        while thread.is_alive():
            time.sleep(0.01)
        result = x.item()
    """
    (old,) = two.start(start.format(value=100), [0])
    wait_for(lambda: two.wait_until_blocked(0)["ranks"], "rank 0's record to leave")
    two.run(DELAY_NEWS, [1])
    two[0].call("stop")
    ending(old)

    (early,) = two.start(start.format(value=2), [1])
    wait_for(lambda: early.done() or two[1].call("has", "announced"), "rank 1's call")
    two[1].call("define", "go")

    assert two.run(start.format(value=1), [0]) == [3]
    assert ending(early).result == 3


def test_stop_ends_the_threads_on_a_rank_that_had_finished_the_cell(two):
    waiting, finished = two.start("""
        import threading
        from concurrent.futures import Future
        outcome = Future()
        def add():
            try:
                outcome.set_result(dist.all_reduce(torch.ones(1)))
            except RuntimeError as error:
                outcome.set_result(str(error))
        started = True
        while rank == 0:
            time.sleep(0.01)
        threading.Thread(target=add).start()
    """)
    ending(finished)
    wait_for(lambda: two[0].call("has", "started"), "rank 0 to start")

    two[0].call("stop")
    ending(waiting)

    assert "was stopped" in two.run("result = outcome.result()", [1])[0]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.parametrize("call", ["barrier()", "all_reduce(x)", "send(x, 1 - rank)", "new_group()"])
def test_a_forked_child_that_uses_the_group_is_refused(two, call):
    results = two.run(f"""
        import multiprocessing
        fork, x = multiprocessing.get_context("fork"), torch.ones(1)
        said = fork.SimpleQueue()
        def child():
            try:
                said.put(str(dist.{call}))
            except RuntimeError as error:
                said.put(str(error))
        process = fork.Process(target=child)
        process.start()
        result = said.get()
        process.join()
    """)

    for rank, message in enumerate(results):
        assert f"A child process of rank {rank} (pc{rank}) cannot use" in message
    assert two.sums_are_right()


def test_looking_at_the_threads_keeps_no_ones_variables_alive():
    def wait_with_a_variable():
        variable = set()
        threads_run_users_code(())
        return weakref.ref(variable)

    gc.disable()
    try:
        assert wait_with_a_variable()() is None
    finally:
        gc.enable()
