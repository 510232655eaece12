"""A scan that relies on the system's events finds all that a full one would."""

import contextlib
import functools
import mmap
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from nbdist.features.share import inotify
from nbdist.features.share.open_files import OpenFiles, is_on_local_linux_disk
from nbdist.features.share.scanning import Scanner


def scanning(folder):
    scanner = Scanner(folder, (), lambda path, why: None)
    return lambda: scanner.stamps(lambda: None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(inotify, "_MANY_OPENED", 0)
    (folder := tmp_path / "above/runs").joinpath("d").mkdir(parents=True)
    for name in "a", "d/b":
        (folder / name).write_bytes(b"1234")
        os.utime(folder / name, (1, 1))
    return folder


@pytest.fixture
def on_linux(folder):
    if not is_on_local_linux_disk(folder.stat()):
        pytest.skip("only Linux's own disks tell of each change at once")


def write_through_a_link_outside(folder):
    os.link(folder / "a", folder.parent / "link")
    (folder.parent / "link").write_text("longer")


def replace_the_folder_above(folder):
    folder.parent.rename(folder.parent.with_name("moved"))
    folder.mkdir(parents=True)


CHANGES = {
    "write": lambda it: (it / "d/b").write_text("longer"),
    "new folders": lambda it: (it / "d/e/f").mkdir(parents=True),
    "rename": lambda it: (it / "d").rename(it / "e"),
    "ignore": lambda it: (it / ".gitignore").write_text("b"),
    "remove": shutil.rmtree,
    "link": write_through_a_link_outside,
    "above": replace_the_folder_above,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_at_once_and_so_is_the_next(folder, change):
    scan = scanning(folder)
    before = scan() and scan()

    CHANGES[change](folder)
    assert before != scan() == scanning(folder)()

    (folder / "d/e/f").mkdir(parents=True, exist_ok=True)
    scan(), scan()
    (folder / "d/e/f/new").touch()
    assert "d/e/f/new" in scan()


def test_an_old_file_that_grows_is_seen_though_the_listing_lags_as_on_windows(folder, monkeypatch):
    scan, scandir = scanning(folder), os.scandir
    first_listing = functools.cache(lambda it: list(scandir(it)))  # An entry keeps its first stat.
    with monkeypatch.context() as patch, open(folder / "a", "ab", 0) as log:
        patch.setattr(os, "scandir", lambda it: contextlib.nullcontext(first_listing(it)))
        assert scan()["a"][0] == 4
        log.write(b"5")
        assert scan()["a"][0] == 5


def test_an_idle_folder_is_not_listed_again(on_linux, folder, monkeypatch):
    scan = scanning(folder)
    before = scan()
    (folder / "a").read_bytes()
    with monkeypatch.context() as patch:
        patch.delattr(os, "scandir")
        assert scan() == before


@pytest.mark.parametrize("is_watched_first", [False, True])
@pytest.mark.parametrize("overflows", [False, True])
def test_a_write_through_memory_is_seen(on_linux, folder, is_watched_first, overflows):
    scan = scanning(folder)
    if is_watched_first:
        scan(), scan()
    for _ in range(int(Path("/proc/sys/fs/inotify/max_queued_events").read_text()) * overflows):
        for name in "d", "d/b":  # Linux merges an event with an equal one before it.
            os.utime(os.path.join(folder, name), (1, 1))
    with open(folder / "a", "r+b") as file, mmap.mmap(file.fileno(), 4) as memory:
        before = scan() and scan() and scan()
        memory[0] = 0
        assert scan()["a"] != before["a"]


def test_a_closed_file_needs_no_look_through_the_processes(on_linux, folder, monkeypatch):
    with open(folder / "a", "rb") as file:
        command = [sys.executable, "-c", "input()"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=file)
    with holder:
        assert OpenFiles().is_open(folder / "a")
        holder.communicate(b"\n")

    monkeypatch.delattr(psutil, "pids")
    assert not OpenFiles().is_open(folder / "a")
