from nbdist.group.rules.deadlock import describe_circle, find_circle
from nbdist.group.rules.messages import Need, ProbeReply

QUIET = (0, 0, 0)


def need(*ranks, any_one=False):
    return Need(("world", 1, 0), ranks, any_one, "recv", "cell 7, line 1")


def blocked(*needs, sent=QUIET):
    return ProbeReply(0, None, needs, sent, QUIET)


def test_a_circle_leaves_out_a_rank_that_only_waits_for_it():
    replies = {0: blocked(need(1)), 1: blocked(need(0)), 2: blocked(need(0))}

    assert [find_circle(rank, replies) for rank in replies] == [{0, 1}, {0, 1}, set()]


def test_a_message_that_is_on_its_way_may_still_break_the_circle():
    assert not find_circle(0, {0: blocked(need(1), sent=(0, 1, 0)), 1: blocked(need(0))})


def test_a_recv_from_any_rank_is_stuck_only_if_all_of_them_are():
    replies = {0: blocked(need(1, 2, any_one=True)), 1: blocked(need(0))}

    assert not find_circle(0, replies | {2: blocked()})
    assert find_circle(0, replies | {2: blocked(need(1))}) == {0, 1, 2}


def test_the_error_has_a_row_for_each_wait_and_equal_waits_share_one():
    fault = describe_circle({0: need(1, 2), 1: need(0), 2: need(0)}, dict(enumerate("abb")))

    assert fault.text.splitlines()[1:3] == [
        "  rank 0 (a)     recv waits for ranks 1-2  cell 7, line 1",
        "  ranks 1-2 (b)  recv waits for rank 0     cell 7, line 1",
    ]
