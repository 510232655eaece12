import json
import os

import pytest

from nbdist import NbdistError
from nbdist.machine.folders import config_folder
from nbdist.net import keys


def test_keys_are_kept_with_a_version_and_for_the_user_alone():
    identity = keys.identity()
    path = config_folder() / "identity.json"

    assert keys.identity() == identity
    assert json.loads(path.read_text())["version"] == 1
    assert os.name == "nt" or path.stat().st_mode & 0o077 == 0


def test_pairings_in_the_first_format_still_open():
    secret, public = (
        "JTKVSB%%)wK0E.X)V>+}o?pNmC{O&4W4b!Ni{Lh6",
        "rq:rM>}U?@Lns47E1%kR.o@n%FcmmsL/@{H8]yf7",
    )
    stored = {
        "identity.json": {"version": 1, "secret": secret},
        f"notebooks/{public.encode().hex()}.json": {
            "version": 1,
            "key": public,
            "address": "192.0.2.1",
        },
        f"workers/{public.encode().hex()}.json": {"version": 1, "host": "pc"},
    }
    for name, record in stored.items():
        (config_folder() / name).parent.mkdir(parents=True, exist_ok=True)
        (config_folder() / name).write_text(json.dumps(record))

    assert keys.identity().public == public.encode()
    assert keys.notebook_keys("192.0.2.99") == [public.encode()]
    assert keys.knows_worker(public.encode())


@pytest.mark.parametrize(
    ("stored", "advice"),
    [("{", "delete it"), ('{"version": 2}', "newer nbdist"), ('{"secret": "x"}', "delete it")],
)
def test_an_unreadable_key_file_is_named_and_left_alone(stored, advice):
    path = config_folder() / "identity.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(stored)

    with pytest.raises(NbdistError, match=advice):
        keys.identity()
    assert path.read_text() == stored
