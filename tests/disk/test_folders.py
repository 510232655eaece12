"""Choosing files and writing them, with no cluster."""

import hashlib
import os
import sys

import pytest
import torch

import nbdist
from nbdist import NbdistError
from nbdist.disk import listing, paths
from nbdist.disk.copying import is_current
from nbdist.features.checkpoints.outbox import Outbox, checkpoint_name
from nbdist.protocol.chunks import CHUNK_BYTES, Entry
from nbdist.transfer.copying import copy
from nbdist.transfer.files import FileSink, FileSource

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot make these")


def make(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"x")


def listed(folder, *typed):
    return [entry.path for entry in listing.list_files(folder, typed, lambda: None).entries]


def entry_of(path, data):
    return Entry(path, len(data), hashlib.sha256(data).digest())


def at_rest(folder, **contents):
    """A source and a sink for files that were written long ago."""
    for name, data in contents.items():
        (folder / name).write_bytes(data)
        os.utime(folder / name, (0, 0))
    entries = listing.list_files(folder, list(contents), lambda: None, lazy=True).entries
    assert [not it.digest for it in entries] == [it.size > CHUNK_BYTES for it in entries]
    return FileSource(folder, entries), FileSink(folder / "there", entries)


@pytest.mark.parametrize("short_of_a_chunk", [0, 5, 32])
def test_large_files_are_hashed_as_they_are_sent(tmp_path, short_of_a_chunk):
    large = os.urandom(2 * CHUNK_BYTES - short_of_a_chunk)
    contents = {"a": large, "b": b"", "c": large[::-1], "d": b"small"}
    source, sink = at_rest(tmp_path, **contents)

    copy(1, source, sink, source.size)

    assert {it.name: it.read_bytes() for it in (tmp_path / "there").iterdir()} == contents


def test_a_file_that_is_rewritten_while_it_is_hashed_and_sent_never_arrives(tmp_path):
    source, sink = at_rest(tmp_path, a=b"1" * 3 * CHUNK_BYTES)

    def rewrite(_):
        (tmp_path / "a").write_bytes(b"2" * 3 * CHUNK_BYTES)

    with pytest.raises(NbdistError, match="a changed while it was being copied"):
        copy(1, source, sink, source.size, rewrite)
    assert not list((tmp_path / "there").iterdir())


def test_a_file_that_is_replaced_by_a_longer_one_before_its_turn_is_not_cut_short(tmp_path):
    source, sink = at_rest(tmp_path, a=b"1" * 2 * CHUNK_BYTES)
    at_rest(tmp_path, a=b"2" * 3 * CHUNK_BYTES)

    with pytest.raises(NbdistError, match="a changed while it was being copied"):
        copy(1, source, sink, source.size)


def test_any_spelling_of_a_path_inside_the_folder_works(tmp_path):
    make(tmp_path, "my data/é [1].txt")
    spellings = "my data\\é [1].txt", "./my data/", "x/../my data", "*/*.txt", tmp_path / "my data"

    assert [listed(tmp_path, it) for it in spellings] == [["my data/é [1].txt"]] * len(spellings)


@pytest.mark.parametrize("typed", ["..", "../x", "a\\..\\..\\x", "/x", "Q:\\x", "Q:x"])
def test_a_path_that_leaves_the_folder_is_refused_by_name(tmp_path, typed):
    with pytest.raises(NbdistError) as refusal:
        listed(tmp_path, typed)

    assert f"{typed} is outside the working folder" in str(refusal.value)


@pytest.mark.parametrize("path", ["a:b", "what?", "nul", "d/COM1.txt", "dot./x", "x ", "é" * 200])
def test_a_name_that_windows_cannot_hold_is_refused_by_name(path):
    with pytest.raises(NbdistError) as refusal:
        paths.portable(path)

    assert f"Windows cannot hold {path!r}" in str(refusal.value)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps both")
def test_names_that_differ_only_in_case_are_refused(tmp_path):
    make(tmp_path, "Data.csv", "data.csv")

    with pytest.raises(NbdistError, match=r"Data\.csv and data\.csv are one name"):
        listed(tmp_path, ".")


@posix_only
def test_links_lead_nothing_out_of_the_folder_nor_round_in_circles(tmp_path):
    make(tmp_path, "elsewhere/secret", "work/loop/file")
    work = tmp_path / "work"
    (work / "loop/again").symlink_to(work / "loop")
    (work / "link").symlink_to(tmp_path / "elsewhere")

    assert listed(work, "loop") == ["loop/file"]
    with pytest.raises(NbdistError, match="outside the working folder"):
        listed(work, ".")
    with pytest.raises(NbdistError, match="outside the working folder"):
        FileSink(work, [entry_of("link/secret", b"new")]).write(0, memoryview(b"new"))
    assert (tmp_path / "elsewhere/secret").read_bytes() == b"x"


@pytest.mark.parametrize(("mark", "ending"), [("", "\n"), ("\ufeff", "\r\n")])
def test_gitignore_is_honoured_at_every_level_unless_a_path_is_named(tmp_path, mark, ending):
    make(tmp_path, "src/a.py", "src/a.log", "src/keep.log", "src/__pycache__/a.pyc", "data/b.log")
    make(tmp_path, "src/env/pyvenv.cfg")
    (tmp_path / ".gitignore").write_bytes(f"{mark}*.log{ending}!{ending}/data/{ending}".encode())
    (tmp_path / "src/.gitignore").write_text("!keep.log\n.gitignore\n")

    assert listed(tmp_path, ".") == [".gitignore", "src/a.py", "src/keep.log"]
    assert listed(tmp_path, "src") == ["src/a.py", "src/keep.log"]
    assert listed(tmp_path, "data", "src/a.log") == ["data/b.log", "src/a.log"]


def test_a_gitignore_that_powershell_wrote_is_refused_rather_than_passed_over(tmp_path):
    (tmp_path / ".gitignore").write_text("secrets\n", encoding="utf-16")

    with pytest.raises(NbdistError, match=r"\.gitignore is not UTF-8"):
        listed(tmp_path, ".")


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    make(tmp_path, "a", "b", "c")
    monkeypatch.setattr(listing, "MAX_FILES", 2)

    with pytest.raises(NbdistError, match="too many files"):
        listed(tmp_path, ".")


def test_a_cut_or_damaged_transfer_leaves_the_old_file_and_nothing_else(tmp_path):
    make(tmp_path, "ckpt.pt")
    chunk = memoryview(bytes(CHUNK_BYTES))
    entry = entry_of("ckpt.pt", bytes(CHUNK_BYTES) + b"end")

    sink = FileSink(tmp_path, [entry])
    sink.write(0, chunk)
    assert (tmp_path / "ckpt.pt").read_bytes() == b"x"
    with pytest.raises(NbdistError, match="changed while it was being copied"):
        sink.write(CHUNK_BYTES, memoryview(b"bad"))
    assert [(it.name, it.read_bytes()) for it in tmp_path.iterdir()] == [("ckpt.pt", b"x")]

    sink = FileSink(tmp_path, [entry])
    sink.write(0, chunk)
    sink.write(CHUNK_BYTES, memoryview(b"end"))
    assert is_current(tmp_path, entry, lambda: None)


@pytest.mark.parametrize("name", ["../x.pt", "/x.pt", "Q:x", ".git/config", "a.ipynb", "b.PY"])
def test_a_checkpoint_can_replace_neither_code_nor_anything_outside(name):
    with pytest.raises(NbdistError):
        checkpoint_name(name)


def test_an_outbox_keeps_only_the_newest_whole_checkpoint_of_a_name(tmp_path):
    outbox = Outbox(tmp_path)
    for name, data in [("a.pt", b"1"), ("b.pt", b"2"), ("a.pt", b"3")]:
        outbox.put(name, lambda stream, data=data: stream.write(data))
    with pytest.raises(ZeroDivisionError):
        outbox.put("a.pt", lambda stream: stream.write(b"half") / 0)

    held = {ticket.name: file.read_bytes() for file, ticket in outbox.waiting().items()}
    assert held == {"a.pt": b"3", "b.pt": b"2"}
    assert len(list(tmp_path.glob(".*/*.pt"))) == 2


def test_outside_a_rank_save_writes_here_and_a_failure_keeps_the_old_file(tmp_path):
    target = tmp_path / "runs" / "ckpt.pt"

    nbdist.save({"weights": torch.ones(2)}, target)
    with pytest.raises(TypeError, match="generator"):
        nbdist.save((step for step in ()), target)

    assert torch.load(target)["weights"].tolist() == [1, 1]
    assert list(target.parent.iterdir()) == [target]
