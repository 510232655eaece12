"""Who gets through the notebook's relay."""

import socket
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from nbdist.features.relay import on_cluster
from nbdist.features.relay.messages import GetTicket
from nbdist.features.relay.server import RelayServer
from nbdist.net.splicing import GO, TICKET_BYTES, WAIT, lifeline_ticket
from nbdist.protocol.reports import Peer
from tests.support.hosts import host
from tests.support.waiting import HANG_SECONDS

A, B, C = (Peer(rank, "pc", "127.0.0.1", 1, b"key%d" % rank) for rank in range(3))


@pytest.fixture
def exchange():
    with ExitStack() as stack:
        exchange = RelayServer("127.0.0.1", lambda *pair: None)
        stack.callback(exchange.close)

        def show(ticket):
            connection = socket.create_connection(("127.0.0.1", exchange.port), HANG_SECONDS)
            connection.sendall(ticket)
            return stack.enter_context(connection)

        exchange.show = show
        yield exchange


def outcome(connection):
    while (answer := connection.recv(1)) == WAIT:
        pass
    return answer


def test_a_pair_is_joined_to_each_other_only_and_parts_together(exchange):
    pairs = (C, A), (A, B), (B, A)
    third, one, other = (exchange.show(exchange.issue(*pair)) for pair in pairs)

    assert outcome(one) == outcome(other) == GO
    one.sendall(b"x")
    other.sendall(b"y")
    assert (one.recv(1), other.recv(1), third.recv(1)) == (b"y", b"x", WAIT)
    one.close()
    assert other.recv(1) == b""


def test_a_ticket_that_is_unknown_outdated_or_used_lets_nobody_in(exchange):
    outdated, used = exchange.issue(A, B), exchange.issue(A, B)
    assert exchange.show(used).recv(1) == WAIT

    for ticket in (bytes(TICKET_BYTES), outdated, used):
        assert exchange.show(ticket).recv(1) == b""


def test_a_pair_is_parted_when_a_lifeline_closes(exchange):
    ticket = exchange.issue(A, B)
    one, other = exchange.show(ticket), exchange.show(exchange.issue(B, A))
    assert outcome(one) == outcome(other) == GO

    exchange.show(lifeline_ticket(ticket)).close()

    assert other.recv(1) == b""


def test_a_rank_that_comes_again_ends_its_stalled_connection(exchange):
    stalled, other = (exchange.show(exchange.issue(*pair)) for pair in ((A, B), (B, A)))
    assert outcome(stalled) == outcome(other) == GO

    again = exchange.show(exchange.issue(A, B))

    assert other.recv(1) == b""
    assert outcome(exchange.show(exchange.issue(B, A))) == outcome(again) == GO


@pytest.mark.parametrize("lasts", [False, True])
def test_the_firewall_notice_waits_until_the_relay_has_lasted(lasts):
    with ExitStack() as stack:
        handlers = {}
        cluster = Mock(on=handlers.setdefault, on_close=stack.callback, notices=[])
        cluster.settings.address = "127.0.0.1"
        cluster.membership.configure_mock(in_group={0, 1}, hosts={0: host("a"), 1: host("b")})
        on_cluster.install(cluster)
        ends = []

        def come(ticket):
            ends.append(stack.enter_context(socket.create_connection(("127.0.0.1", ticket.port))))
            ends[-1].sendall(ticket.secret)

        for own, other in ((A, B), (B, A)):
            handlers[GetTicket](GetTicket(own, other), SimpleNamespace(rank=own.rank, reply=come))
        assert list(map(outcome, ends)) == [GO, GO]
        if not lasts:
            ends[0].close()
            assert ends[1].recv(1) == b""
        delay, look_again = cluster.later.call_args.args
        assert delay > 5 and not cluster.notices

        look_again()

        assert ("a and b cannot reach each other" in "".join(cluster.notices)) == lasts
