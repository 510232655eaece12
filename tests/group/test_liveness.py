"""Telling a peer that is gone from one behind a cut."""

import pytest

from nbdist.group.rules.calls import Call, CellRun
from nbdist.group.rules.liveness import Liveness, PeerState, PortState
from nbdist.group.rules.matcher import Matcher
from nbdist.group.rules.messages import Failed, Record, Signature
from nbdist.protocol.reports import Cell


def findings(liveness, probe, start, end):
    """By the second, with a probe in each."""
    found = {now: liveness.on_probe(probe, now - 1, now) for now in range(start + 1, end + 1)}
    return {now: finding for now, finding in found.items() if finding}


@pytest.fixture
def peer():
    liveness = Liveness(0)
    liveness.on_heard(0)
    return liveness


@pytest.mark.parametrize(("probe", "second"), [(PortState.REFUSED, 3), (PortState.SILENT, 12)])
def test_a_peer_that_closed_and_stays_away_is_gone(peer, probe, second):
    peer.on_closure(2)

    assert min(findings(peer, probe, 2, 20).items()) == (second, PeerState.GONE)


@pytest.mark.parametrize("probe", [PortState.SILENT, PortState.REFUSED, PortState.NO_NETWORK])
def test_a_cut_of_any_length_proves_nothing_and_ends_with_a_new_connection(peer, probe):
    assert findings(peer, probe, 6, 3600) == {}
    assert findings(peer, PortState.OPEN, 3600, 3610) == {3601: PeerState.DIAL_AGAIN}


@pytest.mark.parametrize("probe", list(PortState))
def test_an_impatient_cell_gives_up_on_a_silent_machine_but_not_on_a_frozen_process(peer, probe):
    found = [now for now in range(7, 99) if peer.on_probe(probe, now, now, True) is PeerState.GONE]

    assert found[:1] == ([] if probe is PortState.OPEN else [30])


def test_a_connection_that_the_system_gave_up_during_a_cut_proves_nothing(peer):
    peer.on_closure(19)

    assert findings(peer, PortState.SILENT, 19, 3600) == {}


def test_nor_does_one_that_closed_when_this_machine_lost_its_network(peer):
    peer.on_closure(1)

    assert (
        findings(peer, PortState.NO_NETWORK, 1, 2) == findings(peer, PortState.SILENT, 2, 100) == {}
    )


def test_one_refusal_is_not_a_death(peer):
    peer.on_closure(1)

    assert peer.on_probe(PortState.REFUSED, 1, 1.01) is None
    assert findings(peer, PortState.OPEN, 1, 5) == {}


def test_a_busy_peer_needs_no_relay_and_its_later_end_is_noticed(peer):
    assert findings(peer, PortState.OPEN, 6, 25) == {}
    assert not peer.wants_relay(26)

    peer.on_closure(26)

    assert PeerState.GONE in findings(peer, PortState.SILENT, 26, 40).values()


def test_an_open_relay_is_no_sign_of_the_peer(peer):
    findings(peer, PortState.RELAY_OPEN, 6, 25)
    peer.on_closure(26)

    assert findings(peer, PortState.SILENT, 26, 100) == {}


def test_a_call_that_a_lost_rank_had_begun_fails_on_both_and_the_next_one_pairs():
    sent = []
    matcher = Matcher(0, lambda rank, message: sent.append(message))
    run = CellRun(Cell(1, 1, (0, 1)))
    matcher.begin_cell(run)
    key, fault = ("world", 1, 0), matcher.blame(1, "has died")
    matcher.receive(1, Record(key, Signature("barrier", None, "", (), ()), "", None, None))

    matcher.peer_died(1, fault)
    matcher.peer_returned(1)

    first, second = (Call("barrier", (0, 1), "", run, 0) for _ in range(2))
    matcher.open(first, "world")
    matcher.open(second, "world")
    assert sent == [Failed(key, fault)]
    assert (first.fault, second.fault, second.key) == (fault, None, ("world", 1, 1))
