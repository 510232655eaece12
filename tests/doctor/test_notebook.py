"""The way to the notebook, on loopback."""

import socket

import pytest

from nbdist.doctor import network
from nbdist.doctor import way_to_notebook as notebook
from nbdist.doctor.findings import Status
from nbdist.net.pairing import new_code
from tests.doctor.doors import waiting_notebook
from tests.support.workers import free_ports


def check_way(port, code=None):
    return {finding.subject: finding for finding in notebook.check_way("127.0.0.1", port, code)}


@pytest.fixture
def invitation(port):
    with waiting_notebook("127.0.0.1", port) as invitation:
        yield invitation


def test_a_closed_port_is_refused_rather_than_filtered(port):
    finding = check_way(port)["Notebook"]

    assert finding.status is Status.FAILED
    assert "refused" in finding.text
    assert "%dist_init --remote" in finding.remedy


def test_the_right_code_pairs_so_that_none_is_needed_next_time(port, invitation):
    before = check_way(port)["Pairing"]
    findings = check_way(port, invitation.code)
    after = check_way(port)["Pairing"]

    assert (before.status, after.status) == (Status.NOTE, Status.OK)
    assert f"nbdist worker 127.0.0.1:{port} --code" in before.remedy
    assert "The code is right" in findings["Pairing"].text
    assert "ms for a round trip" in findings["Delay"].text


def test_a_wrong_code_is_told_from_a_network_fault(port, invitation):
    findings = check_way(port, new_code())

    assert findings["Notebook"].status is Status.OK
    assert findings["Pairing"].status is Status.FAILED
    assert "The code is wrong" in findings["Pairing"].text


def test_an_expired_code_is_told_from_a_wrong_one(port, invitation):
    invitation.expired = True

    finding = check_way(port, invitation.code)["Pairing"]

    assert finding.status is Status.FAILED
    assert "That code has expired" in finding.text


def test_another_server_is_a_fault_only_if_a_code_was_meant_for_it(port, monkeypatch):
    monkeypatch.setattr(notebook, "_PATIENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", port), backlog=128):
        without_code, with_code = (check_way(port, code)["Notebook"] for code in (None, new_code()))

    assert (without_code.status, with_code.status) == (Status.NOTE, Status.FAILED)
    assert "open, but not for workers" in with_code.text


@pytest.mark.parametrize("offset", [0, 1])
def test_a_port_in_use_gets_a_line_with_a_free_one(port, offset):
    with socket.create_server(("127.0.0.1", port + offset)):
        finding = network.check_ports([port])
        with_a_choice = network.check_ports([port, spare := free_ports()])

    assert f"{port} or the next is in use" in finding.text
    assert f"would take {spare}" in with_a_choice.text
    suggested = int(finding.remedy.rpartition("--port ")[2])
    assert network.check_ports([suggested]).status is Status.OK
