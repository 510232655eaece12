"""This machine's side of the network."""

import sys

import pytest

from nbdist.doctor import network
from nbdist.doctor.findings import Status
from nbdist.machine.addresses import adapters


def judge_interface(monkeypatch, name):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", name)
    return next(each for each in network.check_adapters() if each.subject == "Interface")


def test_a_gloo_interface_that_does_not_exist_gets_the_line_with_one_that_does(monkeypatch):
    finding = judge_interface(monkeypatch, "Wi-Fi 9")

    assert finding.status is Status.FAILED
    assert network.gloo_interface_command(adapters()[0]) in finding.remedy


def test_a_gloo_interface_on_loopback_is_pointed_out(monkeypatch):
    finding = judge_interface(monkeypatch, adapters()[-1].name)

    assert finding.status is Status.NOTE
    assert "other machines cannot reach" in finding.text


@pytest.mark.skipif(sys.platform != "linux", reason="WSL is Linux")
@pytest.mark.parametrize(
    ("mode", "needs_lan", "statuses"),
    [("nat", True, [Status.FAILED]), ("nat", False, [Status.NOTE]), ("mirrored", True, [])],
)
def test_wsl_s_nat_fails_a_worker_but_not_local_ranks(
    tmp_path, monkeypatch, mode, needs_lan, statuses
):
    stand_in = tmp_path / "wslinfo"
    stand_in.write_text(f"#!/bin/sh\necho {mode}\n")
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert [finding.status for finding in network.check_wsl(needs_lan)] == statuses
