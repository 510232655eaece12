import shutil

import pytest

from nbdist.machine.addresses import free_port
from tests.support.requirements import require


@pytest.fixture
def port():
    return free_port("127.0.0.1")


@pytest.fixture
def etcd_installed():
    require(shutil.which("etcd"), "needs etcd 3.4 or 3.5")
