"""A firewall that accepts a connection for the notebook, and then says nothing or closes it."""

import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from nbdist.agent import finding_notebook
from nbdist.doctor import way_to_notebook
from nbdist.doctor.findings import Status
from nbdist.net.pairing import new_code


def close_each(listener, ended):
    listener.settimeout(0.02)
    while not ended.is_set():
        with suppress(TimeoutError):
            listener.accept()[0].close()


@pytest.fixture(params=["silent", "closing"])
def firewalled(request, port, monkeypatch):
    monkeypatch.setattr(way_to_notebook, "_PATIENCE_SECONDS", 0.15)
    monkeypatch.setattr(finding_notebook, "_ATTEMPT_SECONDS", 0.15)
    ended = threading.Event()
    with ExitStack() as stack:
        for each in (port, port + 1):
            listener = stack.enter_context(socket.create_server(("127.0.0.1", each)))
            if request.param == "closing":
                thread = threading.Thread(target=close_each, args=(listener, ended))
                thread.start()
                stack.callback(thread.join)
        stack.callback(ended.set)
        yield port


def test_the_doctor_names_the_firewall(firewalled):
    *_, finding = way_to_notebook.check_way("127.0.0.1", firewalled, None)

    assert finding.status is Status.FAILED
    assert "firewall" in finding.text
    assert "socketfilterfw --unblockapp" in finding.remedy


def test_the_worker_names_the_firewall_rather_than_the_code(firewalled):
    def say(news):
        raise InterruptedError(news)

    with pytest.raises(InterruptedError, match=r"(?s)firewall.*socketfilterfw --unblockapp"):
        finding_notebook.find_notebook(("127.0.0.1", firewalled), new_code(), "pc", say)
