"""Real folders and ledgers, with no network between them."""

import hashlib
import io
import os
import random
import shutil
import sqlite3
import sys
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

import nbdist
from nbdist.errors import NbdistError
from nbdist.features.share import head_start
from nbdist.features.share import messages as m
from nbdist.features.share.on_agent import check_fit_to_share
from nbdist.features.share.rule import Version
from nbdist.transfer.channel import BlockingChannel
from nbdist.transfer.messages import DropTransfer, ReadChunk, WriteChunk
from tests.support.shares import Machine, settle
from tests.support.waiting import wait_for

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="links, and names by case")


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_nothing_is_lost_on_real_disks(machines, seed):
    chance, precious = random.Random(seed), set()
    for step in range(50):
        one, other = chance.sample(machines, 2)
        path, deed = chance.choice(["a", "d/a", "d/e/b"]), chance.random()
        before = one.files()
        if deed < 0.4:
            one.fetch(other)
        elif deed < 0.8:
            one.write(path, (before.get(path, b"") if deed < 0.55 else b"") + b"<%d>" % step)
        elif deed < 0.9:
            shutil.rmtree(one.folder / "d", ignore_errors=True)
        else:
            one.open(trusted=deed < 0.95)
        if deed >= 0.4:
            after = set(one.files().values())
            precious = (precious | after - set(before.values())) - (set(before.values()) - after)

    settle(*machines)

    laptop, *others = (it.files() for it in machines)
    assert others == [laptop, laptop]
    assert all(any(it.startswith(kept) for it in laptop.values()) for kept in precious)


def test_a_growing_file_sends_its_new_part_and_a_renamed_one_nothing(machines):
    laptop, pc, _ = machines
    pc.write("tmp/log", start := os.urandom(200_000))
    assert laptop.fetch(pc).sent_bytes == 200_000
    pc.write("tmp/log", start + b"more")
    assert laptop.fetch(pc).sent_bytes == 4

    os.rename(pc.folder / "tmp", pc.folder / "done")

    assert laptop.fetch(pc).sent_bytes == 0
    assert laptop.files() == {"done/log": start + b"more"}
    assert os.listdir(laptop.folder) == ["done"]


@pytest.mark.parametrize(
    ("old", "ahead", "sent"),
    [
        (None, b"0123", 6),
        (None, b"0123456789", 0),
        (None, b"", 10),
        (None, b"else", 10),
        (b"same size.", b"0123", 6),
        (b"01", b"0123", 8),
        (b"0123456789", b"0123", 0),
    ],
)
def test_a_beginning_that_was_sent_ahead_counts_only_if_it_matches(machines, old, ahead, sent):
    laptop, pc, _ = machines
    if old:
        laptop.write("a", old)
        pc.fetch(laptop)
    laptop.write("a", b"0123456789")
    pc.desk(m.ExpectBeginning("", 1, Version("a", {}, size=10)))
    pc.desk(WriteChunk(1, 0, memoryview(ahead)))

    def with_a_late_chunk(request):
        if isinstance(request, m.OfferSpans):
            pc.desk(WriteChunk(1, len(ahead), memoryview(b"45")))
        return laptop.desk(request)

    assert pc.fetch(laptop, source=with_a_late_chunk).sent_bytes == sent
    pc.desk(DropTransfer(1))
    assert pc.files() == {"a": b"0123456789"}


def test_a_beginning_that_went_unused_is_gone_before_the_cell_begins(machines, monkeypatch):
    _, pc, _ = machines
    monkeypatch.setattr(head_start, "_LARGE_BYTES", 0)
    sent = []

    def answer_in_order(request):
        while sent:
            pc.desk(sent.pop(0))
        return pc.desk(request)

    agent = BlockingChannel(answer_in_order)
    agent.send = sent.append  # It does not wait for the agent.
    with ExitStack() as ending:
        sender = head_start.HeadStart("", agent, ending)
        with sender.while_hashing(Version("a", {}, size=2), lambda: io.BytesIO(b"01")):
            wait_for(lambda: os.listdir(pc.folder), "a draft")

    assert os.listdir(pc.folder) == []


def test_a_checkpoint_that_is_half_written_waits_and_so_does_the_old_ones_deletion(machines):
    laptop, pc, _ = machines
    with zipfile.ZipFile(whole := io.BytesIO(), "w") as archive:
        archive.writestr("data.pkl", "weights")
    pc.write("1.pt", b"old")
    laptop.fetch(pc)
    pc.write("2.pt", whole.getvalue()[:40])
    (pc.folder / "1.pt").unlink()

    for _ in range(2):
        laptop.fetch(pc, amid_writes=True)
    assert laptop.files() == {"1.pt": b"old"}
    pc.write("2.pt", whole.getvalue())
    laptop.fetch(pc, amid_writes=True)

    assert laptop.files() == {"2.pt": whole.getvalue()}


def test_a_file_that_changes_on_its_way_leaves_the_old_one_and_follows(machines):
    laptop, pc, _ = machines
    pc.write("a", b"old")
    laptop.fetch(pc)
    pc.write("a", b"1" * 100_000)

    def meddling(request):
        answer = pc.desk(request)
        if isinstance(request, ReadChunk):
            pc.write("a", b"2" * 100_000)
        return answer

    laptop.fetch(pc, source=meddling)
    assert laptop.files() == {"a": b"old"}
    laptop.fetch(pc)
    assert laptop.files() == pc.files()


def test_a_file_that_vanishes_costs_no_bytes_and_spoils_no_other(machines):
    laptop, pc, _ = machines
    for name, size in {"a": 10, "small": 10, "b": 10, "large": 2**20, "empty": 0}.items():
        pc.write(name, os.urandom(size))

    def meddling(request):
        if isinstance(request, m.OfferSpans):
            (pc.folder / "small").unlink()
            (pc.folder / "large").unlink()
        return pc.desk(request)

    assert laptop.fetch(pc, source=meddling).sent_bytes == 30
    assert laptop.files() == pc.files()


def test_the_rest_of_a_file_that_has_no_room_is_not_sent(machines, monkeypatch):
    laptop, pc, _ = machines
    pc.write("large", os.urandom(2**20))
    pc.write("small", b"fits")
    usage = shutil.disk_usage(pc.folder)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    sync = laptop.fetch(pc)

    assert "The disk is full" in sync.problems["large"]
    assert sync.sent_bytes == 2 * 2**16 + 4  # One chunk for each of two attempts.
    assert laptop.files() == {"small": b"fits"}


def test_a_late_file_does_not_make_its_folder_the_newest(machines):
    laptop, pc, _ = machines
    pc.write("1/rng", b"x")
    laptop.write("1/weights", b"x")
    os.utime(laptop.folder / "1", (10**9 + 50, 10**9 + 50))

    laptop.fetch(pc)

    assert (laptop.folder / "1").stat().st_mtime == 10**9 + 50


def test_a_file_may_become_a_folder_and_back(machines):
    laptop, pc, _ = machines
    pc.write("x", b"file")
    laptop.fetch(pc)
    (pc.folder / "x").unlink()
    pc.write("x/y", b"inside")
    assert not laptop.fetch(pc).problems
    assert laptop.files() == {"x/y": b"inside"}
    shutil.rmtree(pc.folder / "x")
    pc.write("x", b"again")

    assert not laptop.fetch(pc).problems
    assert laptop.files() == {"x": b"again"}


def test_what_happened_on_a_pc_between_shares_deletes_and_replaces_nothing(machines):
    laptop, pc, _ = machines
    laptop.write("tidied", b"kept")
    laptop.write("tools.py", b"ours")
    pc.fetch(laptop)
    (pc.folder / "tidied").unlink()
    pc.write("tools.py", b"another project's")

    pc.open(trusted=False)
    pc._heard.clear()
    settle(laptop, pc)

    assert laptop.files() == {"tidied": b"kept", "tools.py": b"ours"}
    assert laptop.files().items() < pc.files().items()


def test_a_copy_whose_drive_is_gone_deletes_nothing_and_goes_on_when_it_is_back(machines, tmp_path):
    laptop, *_ = machines
    (tmp_path / "drive").mkdir()
    pc = Machine(tmp_path / "drive/runs")
    laptop.write("a", b"1")
    settle(laptop, pc)
    laptop.write("b", b"2")

    os.rename(tmp_path / "drive", tmp_path / "unplugged")
    for one, other in (laptop, pc), (pc, laptop):
        with pytest.raises(NbdistError, match="is gone"):
            one.fetch(other)
    os.rename(tmp_path / "unplugged", tmp_path / "drive")
    pc.desk.copy._drive = -1  # It had another number.
    settle(laptop, pc)
    pc.desk.close()

    assert laptop.files() == pc.files() == {"a": b"1", "b": b"2"}


def test_a_pc_may_delete_the_whole_folder_unless_the_laptop_wrote_some_of_it(machines):
    laptop, pc, _ = machines
    pc.write("checkpoint", b"1")
    settle(laptop, pc)
    shutil.rmtree(pc.folder)
    settle(laptop, pc)
    assert not laptop.files()
    laptop.write("photo", b"2")
    settle(laptop, pc)

    shutil.rmtree(pc.folder)

    with pytest.raises(NbdistError, match="is gone"):
        laptop.fetch(pc)
    pc.open(trusted=False)
    pc._heard.clear()
    settle(laptop, pc)
    assert laptop.files() == pc.files() == {"photo": b"2"}


def test_a_folder_that_is_empty_when_its_share_begins_is_filled_again(machines):
    laptop, pc, _ = machines
    pc.write("a", b"1")
    settle(laptop, pc)
    (laptop.folder / "a").unlink()

    laptop.open(trusted=True)
    laptop._heard.clear()
    settle(laptop, pc)

    assert laptop.files() == pc.files() == {"a": b"1"}


def test_a_new_end_that_does_not_fit_leaves_the_old_file_and_follows(machines, monkeypatch):
    laptop, pc, _ = machines
    pc.write("log", b"old")
    laptop.fetch(pc)
    pc.write("log", b"old and new")

    def fill_the_disk(end, file):
        file.write(end.read(2))
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfileobj", fill_the_disk)
        assert laptop.fetch(pc).problems
    assert laptop.files() == {"log": b"old"}
    settle(laptop, pc)

    assert laptop.files() == pc.files() == {"log": b"old and new"}


def test_a_new_end_is_not_joined_to_a_beginning_that_changed_meanwhile(machines):
    laptop, pc, _ = machines
    pc.write("log", b"old")
    laptop.fetch(pc)
    pc.write("log", whole := b"old" + b"+" * 100_000)

    def meddling(request):
        if isinstance(request, ReadChunk) and request.offset:
            (laptop.folder / "log").write_bytes(b"own")
            os.utime(laptop.folder / "log", (1, 1))
        return pc.desk(request)

    laptop.fetch(pc, source=meddling)
    settle(laptop, pc)

    assert set(laptop.files().values()) == {b"own", whole}


@linux_only
@pytest.mark.parametrize("content", [b"1", b"edited"])
def test_a_change_of_case_spares_a_file_that_has_that_name(machines, content):
    laptop, pc, _ = machines
    laptop.write("a", b"1")
    pc.fetch(laptop)
    laptop.write("A", b"only here")
    (pc.folder / "a").unlink()
    pc.write("A", content)

    assert "rename one" in laptop.fetch(pc).problems["A"]
    assert laptop.files() == {"a": b"1", "A": b"only here"}


@pytest.mark.parametrize("start", [b"", b"\xef\xbb\xbf"])
def test_what_a_gitignore_comes_to_list_is_left_alone_not_deleted(machines, start):
    laptop, pc, _ = machines
    for path in "data/a", "._x", "v/pyvenv.cfg":
        laptop.write(path, b"1")
    pc.fetch(laptop)
    laptop.write(".gitignore", start + b"data/\r\n")
    laptop.write("data/b", b"2")

    notes = pc.fetch(laptop).notes

    assert pc.files().keys() == {"data/a", ".gitignore"}
    assert "Not shared: runs/data/. A .gitignore lists it" in notes[0]


@linux_only
def test_names_by_case_and_links_out_are_named_and_a_change_of_case_is_carried(machines, tmp_path):
    laptop, pc, _ = machines
    laptop.write("d/a", b"1")
    pc.fetch(laptop)
    laptop.write("d/A", b"2")
    laptop.write("12:30", b"3")
    (laptop.folder / "out").symlink_to(tmp_path / "laptop.sqlite")
    notes = " ".join(pc.fetch(laptop).notes)
    assert all(name in notes for name in ("runs/d/A", "runs/12:30", "runs/out"))
    assert pc.files() == {"d/a": b"1"}

    os.replace(laptop.folder / "d/a", laptop.folder / "d/A")
    os.rename(laptop.folder / "d", laptop.folder / "D")
    settle(laptop, pc)

    assert pc.files() == {"D/A": b"1"}
    assert laptop.files()["D/A"] == b"1"


@linux_only
@pytest.mark.parametrize(
    "path", ["../x", "/x", "link/x", "venv/x.pth", ".git/config", "a.py", "__pycache__/x"]
)
def test_the_laptop_writes_nothing_where_a_rank_may_not(machines, tmp_path, path):
    laptop, *_ = machines
    laptop.write("venv/pyvenv.cfg", b"")
    (laptop.folder / "link").symlink_to(tmp_path)
    version = Version(path, {"x": 1}, hashlib.sha256(b"!").digest(), 1)

    assert not laptop.desk(m.Consider("", [version])).wants
    laptop.desk(m.ExpectSpans("", 1, [m.Span(version, 0)]))
    laptop.desk(WriteChunk(1, 0, memoryview(b"!")))

    assert not (laptop.folder / path).exists()


def test_a_copy_gives_out_only_its_own_files(machines):
    _, pc, _ = machines
    span = m.Span(Version("../pc.sqlite", {}, b"?", 1), 0)
    pc.desk(m.OfferSpans("", 1, [span]))

    assert pc.desk(ReadChunk(1, 0, 1)) == b""


def test_a_ledger_of_a_later_release_is_refused(machines):
    _, pc, _ = machines
    with closing(sqlite3.connect(f"{pc.folder}.sqlite")) as ledger:
        assert ledger.execute("PRAGMA user_version").fetchone() == (1,)
        ledger.execute("PRAGMA user_version = 2")

    with pytest.raises(NbdistError, match="from a later nbdist release"):
        pc.open(trusted=True)


def test_a_worker_shares_neither_its_home_nor_the_clone_that_it_runs_from():
    clone, home = Path(nbdist.__file__).resolve().parents[1], Path.home().resolve()
    for folder in clone, home:
        with pytest.raises(NbdistError, match="--workdir"):
            check_fit_to_share(folder)
        check_fit_to_share(folder / "runs")
