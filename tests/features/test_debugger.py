import re

import pytest

from tests.support.workers import SUM

FAILS_ON_RANK_1 = """%%distributed
def divide(by):
    return 1 / by
divide(1 - rank)
dist.barrier()
"""


@pytest.fixture
def typing(local):
    """Queues what the user types, and gives the prompts that were shown."""
    local.prompts.clear()

    def type_in(*lines):
        local.answers += lines
        return local.prompts

    yield type_in
    unused, local.answers = local.answers, []
    assert not unused
    assert local.on_ranks(SUM).text == "[ranks 0-1] 3"


def test_input_asks_for_each_rank_by_name(local, typing):
    prompts = typing("Zoë", "Zoë")

    cell = local.on_ranks("print(input('Name? ').upper())")

    assert sorted(prompts) == ["[rank 0] Name? ", "[rank 1] Name? "]
    assert "[ranks 0-1] ZOË" in cell.lines


def test_a_password_is_not_shown(local, typing):
    typing("hunter2")

    cell = local.on_ranks("import getpass; print(len(getpass.getpass()))", "--ranks 1")

    assert "[rank 1] 7" in cell.lines
    assert "hunter2" not in cell.text


def test_output_is_cleared_only_after_the_last_prompt(local, typing):
    """A prompt can overtake a clearing on its way to the browser, which then removes the box."""
    typing("one", "two")
    local.messages.clear()

    local.on_ranks("print(input(), input())", "--ranks 1")

    kinds = [message["msg_type"] for message in local.messages]
    assert kinds.count("clear_output") == 1
    before = list(local.messages)[: kinds.index("clear_output")]
    assert any("[rank 1] one two" in str(message["content"].get("data")) for message in before)


def test_a_breakpoint_pauses_one_rank_while_its_peer_waits(local, typing):
    prompts = typing("p value", "value += 40", "c")

    cell = local.on_ranks(
        "value = torch.tensor(rank)\nif rank == 1: breakpoint()\ndist.all_reduce(value)\nvalue"
    )

    assert prompts == ["[rank 1] ipdb> "] * 3
    assert "Ranks that need this one wait for it" in cell.text
    assert "[rank 1] tensor(1)" in cell.lines
    assert {"[rank 0] tensor(41)", "[rank 1] tensor(41)"} <= set(cell.lines)


def test_a_breakpoint_on_all_ranks_stops_only_one(local, typing):
    prompts = typing("c", "c")

    cell = local.on_ranks("for _ in range(2):\n    breakpoint()\n    dist.barrier()")

    (owner,) = re.findall(r"Only (rank .) stops here", cell.text)
    assert prompts == [f"[{owner}] ipdb> "] * 2


def test_stepping_stays_in_the_cell_and_ends_with_it(local, typing):
    typing("n", "n", "p first, where_to", "n")

    cell = local.on_ranks("where_to = 0\nbreakpoint()\nfirst = 1\nsecond = 2", "--ranks 0")

    assert "[rank 0] (1, 0)" in cell.lines
    assert "interactiveshell" not in cell.text
    assert local.on_ranks("import sys; print(sys.gettrace())").text == "[ranks 0-1] None"


def test_quitting_the_debugger_releases_the_peers(local, typing):
    typing("q")

    error = local.fail("%%distributed\nif rank == 1: breakpoint()\ndist.barrier()")

    assert "BdbQuit" in error
    assert "[rank 0] barrier" in error


def test_stop_at_the_prompt_ends_the_cell(local, typing):
    cell = local.begin(
        "%%distributed\nif rank == 1: breakpoint()\nprint('went on')\ndist.barrier()"
    )
    local.pump_until(local.client.stdin_channel.msg_ready, "the prompt")
    local.client.get_stdin_msg()

    cell.stop()

    assert cell.error == "KeyboardInterrupt"
    assert "stopped" in cell.settle()
    assert not any(line.endswith("1] went on") for line in cell.lines)


def test_debug_opens_on_the_rank_that_failed_as_often_as_asked(local, typing):
    local.fail(FAILS_ON_RANK_1)
    prompts = typing("p f'by is {by}'", "q", "p f'still {by}'", "q")

    first, second = local.run("%debug"), local.run("%debug")

    assert set(prompts) == {"[rank 1] ipdb> "}
    assert "[rank 1] 'by is 0'" in first.lines
    assert "[rank 1] 'still 0'" in second.lines


@pytest.mark.parametrize("flags", ["", "--background"])
def test_debug_on_all_ranks_opens_the_one_that_raised(local, typing, flags):
    local.begin(FAILS_ON_RANK_1.replace("\n", f" {flags}\n", 1)).wait()
    local.begin("%dist_wait").wait()
    prompts = typing("p f'by is {by}'", "q")

    cell = local.on_ranks("%debug")

    assert set(prompts) == {"[rank 1] ipdb> "}
    assert "[rank 1] 'by is 0'" in cell.lines and "[rank 0] Debugging rank 1" in cell.text


def test_debug_can_choose_the_rank_that_was_left_waiting(local, typing):
    local.fail(FAILS_ON_RANK_1)
    typing("w", "q")

    cell = local.run("%distributed --ranks 0 %debug")

    assert "----> 4 dist.barrier()" in cell.text
    assert "collectives" not in cell.text


def test_debug_says_when_the_traceback_is_gone(local, typing):
    local.fail(FAILS_ON_RANK_1)
    local.on_ranks("pass")

    assert "only until its next cell" in local.run("%debug").text


def test_debug_stays_in_the_notebook_after_its_own_error(local, typing):
    local.fail("1 / 0", "ZeroDivisionError")
    prompts = typing("q")

    local.run("%debug")

    assert prompts == ["ipdb> "]
