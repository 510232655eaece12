"""Shares' records of version 1, which the code of commit 9260dc7 wrote.

Both copies had data/é.txt, last.pt and step-1/weights. Then the PC wrote last.pt again and deleted
step-1, and noted that, and the laptop has not heard of it.
"""

import os
import shutil
from contextlib import closing
from pathlib import Path

from nbdist.features.share.ledger import Ledger
from tests.support.shares import Machine, settle, tree

RECORDS = Path(__file__).with_name("shares-version-1")
FILES = {
    "laptop": {"data/é.txt": b"kept", "last.pt": b"first", "step-1/weights": b"old"},
    "pc": {"data/é.txt": b"kept", "last.pt": b"second"},
}


def restore(folder, name):
    record = shutil.copy(RECORDS / f"{name}.sqlite", folder)
    with closing(Ledger(Path(record))) as ledger, ledger.turn(lambda: None):
        for path, content in FILES[name].items():
            file, held = folder / name / path, ledger.holdings[path]
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
            os.utime(file, ns=(0, held.stamp[1]))
    return Machine(folder / name, laptop=name == "laptop")


def test_the_copies_go_on_from_what_their_records_knew(tmp_path):
    laptop, pc = restore(tmp_path, "laptop"), restore(tmp_path, "pc")

    with closing(laptop.desk), closing(pc.desk):
        assert laptop.fetch(pc).sent_bytes == len(b"second")
        assert not settle(laptop, pc)

    assert tree(laptop.folder) == tree(pc.folder) == FILES["pc"] | {"data/": None}
