from dataclasses import replace

import pytest

from nbdist import NbdistError
from nbdist.cluster import resizing
from nbdist.cluster.membership import Member, Membership, RankSeat
from nbdist.cluster.settings import Settings
from nbdist.protocol.frames import Hello, Host
from nbdist.protocol.reports import Cell

STATES = {
    "local": {"local": True},
    "live": {},
    "silent": {"away_ticks": 5},
    "ended": {"left": True},
}


def cluster_of(*states, busy=None):
    """A machine for each rank."""
    members, seats = {}, []
    for rank, state in enumerate(states):
        name, hello = b"%d" % rank, Hello(Host(f"pc{rank}", "Windows", "", "", "", ""), 1)
        members[name] = Member(name, name, hello, ranks=(rank,), slots=(0,), **STATES[state])
        seats.append(RankSeat(name, formed=1, cell=Cell(1, 7, (rank,)) if rank == busy else None))
    return Membership(tuple(seats), members)


@pytest.mark.parametrize(
    ("workers", "remote", "dropped"),
    [
        (("live", "silent"), 3, []),
        (("silent", "live"), 1, [1]),
        (("ended", "silent", "live"), 2, [1]),
        (("ended", "silent", "live"), 1, [1, 2]),
    ],
)
def test_smaller_numbers_drop_the_ranks_that_are_gone(workers, remote, dropped):
    assert resizing.ranks_to_drop(cluster_of("local", *workers), 1, remote) == dropped


@pytest.mark.parametrize(
    ("workers", "local", "example"),
    [(("live", "live"), 1, 2), (("silent", "silent"), 1, 2), (("live",), 0, 0)],
)
def test_a_rank_that_may_hold_variables_is_never_chosen_by_a_number(workers, local, example):
    with pytest.raises(NbdistError, match=f"`%dist_remove {example}`"):
        resizing.ranks_to_drop(cluster_of("local", *workers), local, 1)


def test_a_busy_rank_holds_a_resize_up_unless_it_is_the_one_that_leaves():
    cluster = cluster_of("local", "live", "live", busy=1)

    resizing.check_can_resize(cluster, leaving=[1])
    with pytest.raises(NbdistError, match=r"rank 1 \(pc1\): still busy with cell 7"):
        resizing.check_can_resize(cluster, leaving=[2])
    with pytest.raises(NbdistError, match="would leave no rank"):
        resizing.check_can_resize(cluster, leaving=[0, 1, 2])


def test_a_removal_says_which_ranks_have_new_numbers():
    cluster = cluster_of("local", "live", "live")

    assert resizing.describe_removal(cluster, [1]).endswith("rank 2 is rank 1 from here on.")
    assert "What was" not in resizing.describe_removal(cluster, [2])


@pytest.mark.parametrize("change", [{"backend": "zmq"}, {"compress": True}, {"gpus": [1, 0]}])
def test_only_the_numbers_of_ranks_may_change(change):
    current, larger = Settings.checked(1, gpus=[0]), {"n": 2, "gpus": [0, 1]}

    assert resizing.reconciled(current, Settings.checked(**larger), False).gpus == [0, 1]
    with pytest.raises(NbdistError, match="other settings"):
        resizing.reconciled(current, Settings.checked(**larger | change), False)


def test_a_new_variable_is_added_to_the_earlier_ones_unless_it_chooses_the_cards():
    current = Settings.checked(1, env={"CUDA_VISIBLE_DEVICES": "0", "MODE": "old"})

    wanted = resizing.reconciled(current, Settings.checked(1, env={"MODE": "new"}), False)

    assert wanted.env == {"CUDA_VISIBLE_DEVICES": "0", "MODE": "new"}
    assert resizing.changed_variables(current, wanted) == {"MODE": "new"}
    with pytest.raises(NbdistError, match="other settings"):
        resizing.reconciled(current, Settings.checked(1, env={"cuda_visible_devices": "1"}), False)


def test_the_port_is_chosen_once_when_the_cluster_first_listens():
    wanted = Settings.checked(1, remote=1, port=2000)

    assert resizing.reconciled(Settings.checked(1), wanted, False).port == 2000
    assert resizing.reconciled(wanted, Settings.checked(1), True).port == 2000
    with pytest.raises(NbdistError, match="other settings"):
        resizing.reconciled(wanted, replace(wanted, port=3000), True)
