"""Which further notebooks a running worker takes on."""

import shutil

from nbdist.agent.finding_notebook import NotebookAddress
from nbdist.machine.folders import config_folder
from nbdist.net import keys
from nbdist.net.sockets import DialResult
from nbdist.supervisor import watching


def test_a_laptop_that_was_unpaired_meanwhile_gets_no_agent(monkeypatch):
    laptop = NotebookAddress("127.0.0.1", 20000, keys.KeyPair.random().public)
    keys.remember_notebook(laptop.key, laptop.address)
    monkeypatch.setattr(watching, "listening", lambda places: places)
    monkeypatch.setattr(watching, "try_to_connect", lambda *_: DialResult.ADMITTED)
    watcher = watching.NotebookWatcher(laptop, laptop.port, print)
    assert list(watcher.find(lambda *_: False)) == [laptop]

    shutil.rmtree(config_folder() / "notebooks")

    assert list(watcher.find(lambda *_: False)) == []
