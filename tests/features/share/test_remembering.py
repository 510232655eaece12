import json

import pytest

from nbdist.errors import NbdistError
from nbdist.features.share.remembering import RememberedShares
from nbdist.machine.folders import config_folder


@pytest.fixture
def stored(tmp_path):
    (folder := config_folder() / "shares").mkdir()
    RememberedShares(tmp_path, 1).save({"é": tmp_path / "far away"})
    (file,) = folder.iterdir()
    return file


def test_shares_are_remembered_by_folder_and_port(tmp_path, stored):
    assert json.loads(stored.read_bytes())["version"] == 1
    assert RememberedShares(tmp_path, 1).load() == {"é": tmp_path / "far away"}
    assert RememberedShares(tmp_path, 2).load() == RememberedShares(tmp_path / "x", 1).load() == {}


@pytest.mark.parametrize("text", ["", '{"version": 2}'])
def test_a_list_that_cannot_be_read_says_that_nothing_is_shared(tmp_path, stored, text):
    stored.write_text(text)

    with pytest.raises(NbdistError, match="nothing is shared: run %dist_share again"):
        RememberedShares(tmp_path, 1).load()
