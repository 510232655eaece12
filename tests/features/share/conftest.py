import pytest

from tests.support.shares import Machine, Shared


@pytest.fixture
def machines(tmp_path):
    made = [Machine(tmp_path / name, name == "laptop") for name in ("laptop", "pc", "other")]
    yield made
    for machine in made:
        machine.desk.close()


@pytest.fixture
def shared(remote):
    yield Shared(remote)
    remote.run("%dist_share --stop")
