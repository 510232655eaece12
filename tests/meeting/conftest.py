import shutil

import pytest

from nbdist.machine.addresses import free_port
from tests.support.requirements import require


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "home"))


@pytest.fixture
def port():
    return free_port("127.0.0.1")


@pytest.fixture
def etcd_installed():
    require(shutil.which("etcd"), "needs etcd 3.4 or 3.5")
