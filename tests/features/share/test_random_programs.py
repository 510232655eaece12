"""Programs that run both on a share and on one disk, with real folders and no network."""

import contextlib
import itertools
import os
import random
import re
import shutil
import sys
import time
from functools import partial

import psutil
import pytest

from nbdist.features.share import deleting, rescuing
from nbdist.features.share import messages as m
from nbdist.features.share.auditing import Auditor
from tests.support.shares import Machine, settle, tree

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="they rename open files")

_auditors = []  # That of the rank whose code is running.


@pytest.fixture(scope="session")
def _audit_hook():
    sys.addaudithook(lambda *event: _auditors and _auditors[0].hear(*event))


@pytest.fixture
def cluster(_audit_hook, tmp_path, monkeypatch):
    monkeypatch.setattr(psutil, "pids", lambda: [os.getpid()])  # All its programs are in this one.
    monkeypatch.setattr(deleting, "_PATIENCE_SECONDS", 0)
    with contextlib.closing(Cluster(tmp_path)) as made:
        yield made


class Cluster:
    def __init__(self, folder):
        self.disk, self.laptop = folder / "disk", Machine(folder / "laptop", laptop=True)
        self.pcs = [Machine(folder / f"pc{rank}") for rank in range(3)]
        self.notes, self.handles, self._cells = [], [], itertools.count()
        self._auditors = {}
        for pc in self.pcs:
            self.start_rank(pc)
        self.disk.mkdir()
        self.next_cell()

    def close(self):
        self.close_handles()
        for machine in self.laptop, *self.pcs:
            machine.desk.close()

    def start_rank(self, pc):
        """The one before it ends without a word, as in a crash."""
        self._auditors[pc] = Auditor(pc.folder, partial(self._tell, pc))
        self._auditors[pc].watch([pc.site])

    def _tell(self, renamer, rename):
        for pc in set(self.pcs) - {renamer}:
            self._auditors[pc].on_rename_elsewhere(rename)

    def close_handles(self):
        while self.handles:
            for handle in self.handles.pop():
                handle.close()

    def run(self, pc, deed):
        """On a rank, and on the one disk."""
        _auditors.append(self._auditors[pc])
        try:
            result = deed(pc.folder)
        finally:
            _auditors.clear()
        return result, deed(self.disk)

    def remove(self, pc, folder):
        time.sleep(0.03)  # File times are too coarse to order what happens within a tick.
        self.run(pc, lambda it: shutil.rmtree(it / folder, ignore_errors=True))

    def rename(self, pc, old, new):
        time.sleep(0.03)
        self.run(pc, lambda it: os.rename(it / old, it / new))

    def _spread(self, trips):
        self.notes += [note for auditor in self._auditors.values() for note in auditor.settle()]
        states = [pc.desk(m.Scan("", False)) for pc in self.pcs]
        self.notes += [note for it in states for note in it.notes]
        renames = [rename for it in states for rename in it.renames]
        for _ in range(4):
            done = [target.fetch(source, renames=renames) for source, target in trips]
            self.notes += [note for it in done for note in it.notes]
            assert not any(it.problems for it in done)
            if not any(it.has_news for it in done):
                break
        for auditor in self._auditors.values():
            self.notes += auditor.settle(in_step=time.time_ns())

    def barrier(self):
        self._spread(list(itertools.permutations(self.pcs, 2)))

    def next_cell(self):
        self._spread(
            [(it, self.laptop) for it in self.pcs] + [(self.laptop, it) for it in self.pcs]
        )
        cell = f"cell {next(self._cells)}"
        for auditor in self._auditors.values():
            auditor.begin_cell(cell)

    def outcome(self):
        self.close_handles()
        self.next_cell()
        laptop, *pcs = (tree(it.folder) for it in (self.laptop, *self.pcs))
        assert pcs == [laptop] * 3
        return laptop


def marks(files):
    return set(re.findall(rb"<\d+>", b"".join(filter(None, files.values()))))


def opening(path, mode):
    def deed(folder):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        return open(folder / path, mode, buffering=0)

    return deed


def write(cluster, pc, path, content, mode="wb"):
    for file in cluster.run(pc, opening(path, mode)):
        with file:
            file.write(content)
    time.sleep(0.01)


DEEDS = {"write": 8, "append": 2, "open": 1, "add": 2, "close": 1, "rotate": 3, "rename": 2}
MEETINGS = {"barrier": 5, "cell": 1, "restart": 1}


def play(cluster, chance):
    """Until the first note: from then on, the program would find other files than on one disk."""
    seen = set()  # The files when the ranks last met.
    for step in range(chance.randint(5, 25)):
        pc, mark = chance.choice(cluster.pcs), b"<%d>" % step
        path = chance.choice(["", "a/", "a/", "b/", "b/c/"]) + chance.choice("xyz")
        folder = chance.choice(["a", "b", "b/c"])
        old, new = chance.choice([folder, chance.choice([folder, *sorted(seen)])]), f"moved{step}"
        (deed,) = chance.choices([*DEEDS, *MEETINGS], [*DEEDS.values(), *MEETINGS.values()])
        print(step, pc.folder.name, deed, path, folder, old)
        if deed in ("write", "append"):
            write(cluster, pc, path, mark, deed[0] + "b")
        elif deed == "open":
            cluster.handles.append(cluster.run(pc, opening(path, "ab")))
        elif deed == "add" and cluster.handles:
            for handle in chance.choice(cluster.handles):
                handle.write(mark)
        elif deed == "close":
            cluster.close_handles()
        elif deed == "rotate":
            cluster.remove(pc, folder)
        elif deed == "rename" and (pc.folder / old).exists() and (cluster.disk / old).exists():
            cluster.rename(pc, old, new)
        elif deed in MEETINGS:
            if deed == "restart":
                for machine in cluster.laptop, *cluster.pcs:
                    machine.restart()
                cluster.start_rank(pc)
            cluster.barrier() if deed == "barrier" else cluster.next_cell()
            seen = set(pc.files())
            if cluster.notes:
                return


@pytest.mark.parametrize(
    "seed", [*range(12), *(pytest.param(n, marks=pytest.mark.slow) for n in range(12, 200))]
)
def test_a_program_ends_as_on_one_disk_or_with_a_note_and_nothing_lost(cluster, seed):
    play(cluster, random.Random(seed))

    shared, one_disk = cluster.outcome(), tree(cluster.disk)

    assert marks(one_disk) <= marks(shared), cluster.notes
    assert shared == one_disk or cluster.notes


@pytest.mark.parametrize("meet", [Cluster.barrier, Cluster.next_cell])
@pytest.mark.parametrize("renamed", ["d", "d/x"])
@pytest.mark.parametrize("then", ["remove", "write"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 2), (0, 1, 0)])
def test_a_file_that_a_rename_saves_on_one_disk_is_kept(cluster, order, then, renamed, meet):
    writer, renamer, last = (cluster.pcs[it] for it in order)
    write(cluster, writer, "d/x", b"old")
    cluster.next_cell()
    write(cluster, writer, "d/x", b"<1>")
    cluster.rename(renamer, renamed, "moved")
    cluster.remove(last, "d") if then == "remove" else write(cluster, last, "d/x", b"<2>")

    meet(cluster)

    assert marks(cluster.outcome()) == marks(tree(cluster.disk))
    assert cluster.notes


@pytest.mark.parametrize("with_agents", [False, True])
@pytest.mark.parametrize("last", [0, 1])
def test_a_file_that_a_rename_saves_outlasts_a_crash(cluster, last, with_agents):
    writer, renamer, _ = cluster.pcs
    write(cluster, writer, "d/x", b"old")
    cluster.next_cell()
    write(cluster, writer, "d/x", b"<1>")
    cluster.rename(renamer, "d/x", "moved")
    cluster.remove(cluster.pcs[last], "d")

    cluster.start_rank(cluster.pcs[last])
    if with_agents:
        cluster.pcs[last].restart(trusted=False)

    assert b"<1>" in cluster.outcome().values() and cluster.notes
    assert not list(cluster.disk.parent.glob("*.aside/*"))


def test_a_name_that_is_rotated_twice_keeps_each_of_its_files(cluster):
    writer, renamer, _ = cluster.pcs
    for step in range(2):
        write(cluster, renamer, "d/model", b"weights")
        write(cluster, writer, "d/x", b"<%d>" % step)
        cluster.rename(renamer, "d", "last")
        cluster.rename(renamer, "last", f"kept{step}")
    write(cluster, writer, "d/x", b"<2>")

    assert marks(cluster.outcome()) == {b"<0>", b"<1>", b"<2>"}


def test_a_file_that_its_renamer_had_is_not_saved_again_after_a_crash(cluster, monkeypatch):
    writer, renamer, _ = cluster.pcs
    monkeypatch.setattr(rescuing, "time_lag", lambda _: 10**12)  # It may be newer than the barrier.
    write(cluster, writer, "d/x", b"1")
    cluster.barrier()
    cluster.rename(renamer, "d", "moved")
    assert list(cluster.disk.parent.glob("*.aside/*"))
    writer.fetch(renamer)

    cluster.start_rank(writer)

    assert cluster.outcome() == tree(cluster.disk) and not cluster.notes


@pytest.mark.parametrize("then", ["remove", "write"])
def test_a_handle_keeps_writing_to_a_file_that_a_rename_saves_on_one_disk(cluster, then):
    writer, renamer, _ = cluster.pcs
    cluster.handles.append(handles := cluster.run(writer, opening("d/x", "ab")))
    cluster.next_cell()
    cluster.rename(renamer, "d", "moved")
    for mark in b"<1>", b"<2>":
        for handle in handles:
            handle.write(mark)
        cluster.remove(writer, "d") if then == "remove" else write(cluster, writer, "d/x", b"<3>")

    assert marks(cluster.outcome()) == marks(tree(cluster.disk))


def test_a_draft_that_every_machine_renames_alike_leaves_no_copy(cluster):
    for step in range(2):
        for pc in cluster.pcs:
            write(cluster, pc, "draft", b"%d" % step)
        for pc in cluster.pcs:
            (cluster.disk / "draft").touch()
            cluster.rename(pc, "draft", "final")

    assert cluster.outcome() == {"final": b"1"} and not cluster.notes


@pytest.mark.parametrize("is_scanned", [False, True])
@pytest.mark.parametrize("unseen", ["d/y", "d/new/y"])
def test_a_folder_that_was_deleted_by_hand_comes_back_only_with_a_note(cluster, unseen, is_scanned):
    write(cluster, cluster.pcs[0], "d/x", b"1")
    cluster.next_cell()
    write(cluster, cluster.pcs[0], unseen, b"2")
    shutil.rmtree(cluster.laptop.folder / "d")
    if is_scanned:
        cluster.laptop.desk(m.Scan("", False))

    assert [path for path, content in cluster.outcome().items() if content] == [unseen]
    (note,) = cluster.notes
    assert f"lacked the latest runs/{unseen}" in note


@pytest.mark.parametrize("seed", range(6))
def test_rotating_checkpoints_ends_as_on_one_disk_with_no_note(cluster, seed):
    chance = random.Random(seed)
    first = chance.choice(cluster.pcs)
    for step in range(5):
        write(cluster, first, f"{step}/model", b"weights %d" % step)
        if chance.random() < 0.4:
            cluster.barrier()
        for rank, pc in enumerate(cluster.pcs):
            write(cluster, pc, f"{step}/rng/{rank}", b"state")
            write(cluster, pc, "latest", b"%d by %d" % (step, rank))
        cluster.remove(first, str(step - 1))
        if chance.random() < 0.4:
            cluster.notes += cluster.laptop.fetch(chance.choice(cluster.pcs)).notes

    assert cluster.outcome() == tree(cluster.disk)
    assert not cluster.notes


@pytest.mark.parametrize("skew", [-3600 * 10**9, 3600 * 10**9])
def test_a_removal_takes_only_older_files_whatever_the_removers_clock_says(cluster, skew):
    remover, pc, _ = cluster.pcs
    write(cluster, pc, "d/older", b"1")
    write(cluster, pc, "spare/renamed", b"2")
    cluster.remove(remover, "d")
    write(cluster, pc, "d/newer", b"3")
    cluster.rename(pc, "spare", "d/moved")

    def skewed(request):
        answer = remover.desk(request)
        if isinstance(request, m.ListChanges):
            (it,) = answer.versions
            answer.versions = [type(it)(it.path, it.clock, modified=it.modified + skew)]
        return answer + skew if isinstance(request, m.ReadClock) else answer

    pc.fetch(remover, source=skewed)

    assert pc.files() == {"d/newer": b"3", "d/moved/renamed": b"2"}


def test_a_removal_spares_the_files_of_a_machine_that_joins_later(cluster, tmp_path):
    (tmp_path / "late/d").mkdir(parents=True)
    (tmp_path / "late/d/results").write_bytes(b"its own")
    cluster.remove(cluster.pcs[0], "d")
    cluster.next_cell()
    time.sleep(0.03)
    late = Machine(tmp_path / "late")

    assert not settle(late, cluster.laptop)
    late.desk.close()

    assert cluster.outcome() == {"d/": None, "d/results": b"its own"}


def test_a_removal_outlasts_a_restart_of_its_machine(cluster):
    pc = cluster.pcs[0]
    write(cluster, pc, "d/x", b"1")
    write(cluster, pc, "kept", b"2")
    cluster.next_cell()
    cluster.remove(pc, "d")

    pc.restart(trusted=False)

    assert cluster.outcome() == {"kept": b"2"}


def test_what_ranks_read_and_then_write_at_once_is_kept_twice(cluster):
    write(cluster, cluster.pcs[0], "scores", b"")
    cluster.next_cell()
    for rank, pc in enumerate(cluster.pcs[:2]):
        before, _ = cluster.run(pc, lambda it: (it / "scores").read_bytes())
        write(cluster, pc, "scores", before + b"%d" % rank)

    assert sorted(cluster.outcome().values()) == [b"0", b"1"]
