import re
import socket
import sys
from contextlib import closing

import etcd
import psutil
import pytest

from nbdist.errors import NbdistError
from nbdist.machine.folders import log_folder
from nbdist.open_servers.etcd import Etcd
from tests.open_servers.programs import read_until, started
from tests.support.waiting import wait_for


def is_listening(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def pretend_etcd(tmp_path, monkeypatch):
    """Makes the only etcd on the PATH one that prints this version, and otherwise fails."""

    def install(version):
        if sys.platform == "win32":
            name, text = "etcd.bat", f'@echo etcd Version: {version}\n@if not "%1"=="--version" '
        else:
            name, text = (
                "etcd",
                f'#!/bin/sh\necho etcd Version: {version}\n[ "$1" = --version ] || ',
            )
        (tmp_path / name).write_text(f"{text}(echo no space left&& exit 1)\n")
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_etcd_is_ready_for_torchrun_s_client_and_leaves_no_data(etcd_installed, port, monkeypatch):
    monkeypatch.setenv("ETCD_DATA_DIR", "meant for another etcd")
    with closing(Etcd("127.0.0.1", port)) as server:
        client = etcd.Client("127.0.0.1", port)
        client.write("/key", "value")

        assert client.read("/key").value == "value"
        jobs = [set(re.findall(r"--rdzv_id=\S+", server.describe(3))) for _ in range(2)]
        assert len(jobs[0]) == 1
        assert jobs[0] != jobs[1]

    assert not is_listening(port)
    assert [path.suffix for path in log_folder().iterdir()] == [".log"]


def test_etcd_ends_with_a_killed_notebook(etcd_installed, port):
    notebook = (
        "import os, time; from nbdist.open_servers.etcd import Etcd; "
        f"server = Etcd('127.0.0.1', {port}); print('ready', os.getpid(), flush=True); "
        "time.sleep(300)"
    )
    with started([sys.executable, "-c", notebook]) as process:
        pid = int(read_until(process, "ready").split()[-1])
        assert is_listening(port)

        psutil.Process(pid).kill()

        wait_for(lambda: not is_listening(port), "etcd to end")


def test_a_port_in_use_is_named_with_the_flag(pretend_etcd, port):
    pretend_etcd("3.5.21")
    with (
        socket.create_server(("127.0.0.1", port)),
        pytest.raises(NbdistError, match=rf"Port {port} is in use.*--port"),
    ):
        Etcd("127.0.0.1", port)


def test_a_missing_etcd_gets_the_remedy(pretend_etcd, port):
    with pytest.raises(NbdistError, match=r"not on this machine's PATH.*3\.4 or 3\.5.*%dist_run"):
        Etcd("127.0.0.1", port)


@pytest.mark.parametrize("version", ["3.6.0", "3.10.1", "4.0.0"])
def test_an_etcd_without_the_v2_api_gets_the_remedy(pretend_etcd, port, version):
    pretend_etcd(version)

    with pytest.raises(NbdistError, match=rf"is etcd {version}, which lacks the v2 API.*3\.5"):
        Etcd("127.0.0.1", port)


def test_an_etcd_that_dies_is_quoted(pretend_etcd, port):
    pretend_etcd("3.5.21")

    with pytest.raises(NbdistError, match=r"did not start \(no space left\)\. Its log is "):
        Etcd("127.0.0.1", port)
