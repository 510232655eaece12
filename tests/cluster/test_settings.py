import pytest

from nbdist import NbdistError
from nbdist.cluster.settings import Settings


@pytest.mark.parametrize(
    ("flags", "local", "size"),
    [({}, 2, 2), ({"remote": 3}, 0, 3), ({"n": 1, "remote": 1}, 1, 2), ({"gpus": [0, 1, 2]}, 3, 3)],
)
def test_local_and_remote_ranks_add_up(flags, local, size):
    settings = Settings.checked(**flags)

    assert (settings.local, settings.size) == (local, size)


@pytest.mark.parametrize(
    "flags",
    [
        {"n": 0},
        {"n": -1, "remote": 2},
        {"n": 10**6},
        {"address": "my-laptop.local"},
        {"plain": True, "backend": "zmq"},
        {"gpus": [0], "device": "cpu"},
        {"env": {"A=B": "c"}},
    ],
)
def test_impossible_settings_are_refused(flags):
    with pytest.raises(NbdistError):
        Settings.checked(**flags)
