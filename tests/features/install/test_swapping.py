import itertools
import os
from pathlib import Path

import pytest

from nbdist.errors import NbdistError
from nbdist.features.install import swapping
from nbdist.machine import package_moves, whole_files
from nbdist.machine.packages import packages_in
from tests.support.packages import unpack, write_wheel


def content(folder):
    return {it.relative_to(folder): it.is_file() and it.read_bytes() for it in folder.rglob("*")}


@pytest.mark.parametrize("mishap", [PermissionError(13, "Denied", "a.pyd"), SystemExit()])
def test_a_locked_file_or_a_crash_at_any_step_leaves_the_old_packages(
    tmp_path, monkeypatch, mishap
):
    site, new, journal = tmp_path / "site", tmp_path / "new", tmp_path / "moves.json"
    old_files = {"a/__init__.py": "old", "a/gone/b.py": "", "a/data": "a file", "a/x/y": ""}
    unpack(site, write_wheel(tmp_path, "a 1", files=old_files))
    new_files = {"a/__init__.py": "new", "a/data/in/folder": "", "a/x": "a file"}
    wheels = write_wheel(tmp_path, "a 2", files=new_files), write_wheel(tmp_path, "b 1")
    unpack(new, *wheels)
    before, wanted, replace = content(site), content(new), whole_files.replace

    for step in itertools.count(1):
        calls = itertools.count()  # The journal's own comes first.

        def fail_once(source, target, calls=calls, step=step):
            if next(calls) == step:
                raise mishap
            replace(source, target)

        monkeypatch.setattr(whole_files, "replace", fail_once)
        try:
            swapping.swap(packages_in(site), packages_in(new), site, journal)
            break
        except NbdistError as error:
            assert "a.pyd (Denied), so nothing was changed" in str(error)
        except SystemExit:
            package_moves.undo(journal)
        assert content(site) == before and not journal.exists()

    assert step > 10 and content(site) == wanted


def ignoring_case(function, listdir=os.listdir):
    """As on a Mac: a name finds what exists in any letter case."""

    def found(path):
        if not isinstance(path, str | Path) or not (path := Path(path)).name:
            return path
        folder = found(path.parent)
        try:
            return folder / next(it for it in listdir(folder) if it.lower() == path.name.lower())
        except (OSError, StopIteration):
            return folder / path.name

    return lambda *args, **kwargs: function(*(args if kwargs else map(found, args)), **kwargs)


def test_a_file_and_a_folder_may_change_only_their_letter_case(tmp_path, monkeypatch):
    site, new = tmp_path / "site", tmp_path / "new"
    unpack(site, write_wheel(tmp_path, "a 1", files={"Tools.py": "old", "Lib/b.py": "old"}))
    unpack(new, write_wheel(tmp_path, "a 2", files={"tools.py": "new", "lib/b.py": "new"}))
    wanted = content(new)
    with monkeypatch.context() as mac:
        for name in ("stat", "lstat", "mkdir", "rmdir", "replace"):
            mac.setattr(os, name, ignoring_case(getattr(os, name)))
        swapping.swap(packages_in(site), packages_in(new), site, tmp_path / "moves.json")
    assert content(site) == wanted
