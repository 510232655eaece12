"""Copies of a shared folder: in this process with no network between them, or in a cluster."""

import itertools
import os

from nbdist.features.share import messages as m
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.replica import Replica
from nbdist.features.share.syncing import OneWaySync
from nbdist.transfer.channel import BlockingChannel


class Machine:
    def __init__(self, folder, laptop=False):
        self.folder, self._laptop, self.desk, self._heard = folder, laptop, None, {}
        self.site = m.Site("runs", str(folder), f"{folder}.sqlite", ())
        self._times = itertools.count(10**18 + 1, 10**9)
        self.open(trusted=True)

    def open(self, trusted):
        if self.desk:
            self.desk.close()
        self.desk = Replica(Copy(self.site), lambda: None, guarded=self._laptop)
        self.desk.copy.open(lambda: None, laptop=self._laptop, trusted=trusted)

    def restart(self, trusted=True):
        self.open(trusted)
        self._heard.clear()

    def write(self, path, content):
        (self.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / path).write_bytes(content)
        os.utime(self.folder / path, ns=(0, next(self._times)))

    def files(self):
        return contents(self.folder)

    def fetch(self, other, amid_writes=False, source=None, renames=()):
        state = other.desk(m.Scan("", amid_writes))
        sync = OneWaySync(
            "", *map(BlockingChannel, (source or other.desk, self.desk)), 2**16, notes=state.notes
        )
        sync.renames = renames
        self._heard[state.copy] = sync.run(self._heard.get(state.copy, 0))
        return sync


def settle(*machines):
    """Returns what the user would be told."""
    pairs = list(itertools.permutations(machines, 2)) * 3
    return [note for one, other in pairs for note in one.fetch(other).notes]


_names = itertools.count()


class Shared:
    """A new folder that a notebook shares with its workers."""

    def __init__(self, notebook):
        self.name = f"shared{next(_names)}"
        self.laptop = notebook.folder / self.name
        self.pcs = [worker.folder / self.name for worker in notebook.workers]
        self._notebook = notebook
        notebook.run(f"%dist_share {self.name}")

    def run(self, code, flags=""):
        start = f"import os, shutil; from pathlib import Path; here = Path({self.name!r})\n"
        return self._notebook.on_ranks(start + code, flags)

    def everywhere(self):
        laptop, *pcs = map(tree, [self.laptop, *self.pcs])
        assert pcs == [laptop] * len(pcs)
        return contents(self.laptop)


def contents(folder):
    files = (it for it in folder.rglob("*") if it.is_file() and "__pycache__" not in it.parts)
    return {it.relative_to(folder).as_posix(): it.read_bytes() for it in files}


def tree(folder):
    """Like `contents`, with the folders."""
    folders = (it for it in folder.rglob("*") if it.is_dir())
    return contents(folder) | {f"{it.relative_to(folder).as_posix()}/": None for it in folders}
