import pytest

from nbdist.doctor import network
from nbdist.doctor.findings import Status
from nbdist.machine.addresses import free_port
from tests.support.waiting import wait_for


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NBDIST_CODE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def port():
    """A free port whose next is free too."""

    def try_one():
        port = free_port("127.0.0.1")
        return port < 65000 and network.check_ports([port]).status is Status.OK and port

    return wait_for(try_one, "two free ports in a row")
