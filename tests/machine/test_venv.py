"""The .venv that `run.py` makes, and how its Python finds the clone."""

import errno
import os
import shutil
import subprocess
import sys
import venv

import pytest

import run
from nbdist import __version__
from tests.support.windows import windows_path, windows_python

CHECKOUT = run.ROOT
WHERE = "import nbdist, nbdist.errors; print(nbdist.__version__, ascii(nbdist.errors.__file__))"
SPAWN = """
import multiprocessing, nbdist.wording
def where():
    return nbdist.wording.__file__
if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(ascii(pool.apply(where)))
"""


def copy_of_checkout(folder):
    shutil.copytree(CHECKOUT / "nbdist", folder / "nbdist")
    for name in ("run.py", "pyproject.toml"):
        shutil.copy(CHECKOUT / name, folder)
    return folder


@pytest.fixture
def clone(tmp_path, monkeypatch):
    """With a .venv that has no packages. The working folder is elsewhere."""
    root = copy_of_checkout(tmp_path / "José d'Ávila")
    monkeypatch.setattr(run, "PYTHON", root / run.PYTHON.relative_to(run.ROOT))
    monkeypatch.setattr(run, "VENV", root / ".venv")
    monkeypatch.setattr(run, "ROOT", root)
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.chdir(tmp_path)
    venv.create(run.VENV, symlinks=os.name != "nt")
    return root


def printed(*arguments, **variables):
    command = [run.PYTHON, *arguments]
    return subprocess.check_output(command, env=os.environ | variables, text=True).strip()


def test_every_start_of_the_venvs_python_runs_the_clones_present_code(clone, tmp_path):
    shutil.copytree(clone / "nbdist", run.site_packages() / "nbdist")  # As pip leaves it.
    run.link_to_clone()
    with open(clone / "nbdist" / "__init__.py", "a") as pulled:
        pulled.write("__version__ = '9.9'\n")
    (tmp_path / "spawn.py").write_text(SPAWN)

    assert printed("-c", WHERE) == f"9.9 {str(clone / 'nbdist' / 'errors.py')!a}"
    assert printed("-m", "nbdist", "--version") == "nbdist 9.9"
    assert printed("spawn.py") == ascii(str(clone / "nbdist" / "wording.py"))
    assert not list(run.site_packages().glob("*.pth"))


def test_a_pythonpath_that_names_another_copy_wins(clone):
    run.link_to_clone()

    shown = printed("-c", WHERE, PYTHONPATH=str(CHECKOUT))

    assert shown == f"{__version__} {str(CHECKOUT / 'nbdist' / 'errors.py')!a}"


def test_an_old_venv_keeps_its_packages_and_loses_the_editable_install(clone):
    # No locale reads this, so Python does not start.
    (run.site_packages() / "_editable_impl_nbdist.pth").write_bytes(b"C:\\\xff\x81")
    (run.site_packages() / "added_by_hand.py").touch()

    run.make_venv()

    assert printed("-c", f"import added_by_hand; {WHERE}").startswith(__version__)
    assert not list(run.site_packages().glob("*.pth"))


@pytest.mark.skipif(os.name == "nt", reason="its other Python is a shell script")
@pytest.mark.parametrize("other", ["echo \"['.cpython-399.so'] False\"", "exit 103"])
def test_the_venv_of_another_python_or_of_a_removed_one_is_made_again(
    clone, other, capsys, monkeypatch
):
    call = subprocess.call
    monkeypatch.setattr(subprocess, "call", lambda command: call([*command, "--without-pip"]))
    run.PYTHON.unlink()
    run.PYTHON.write_text(f"#!/bin/sh\n{other}\n")
    run.PYTHON.chmod(0o755)
    (stamp := run.VENV / "nbdist-lab.installed").touch()

    run.make_venv()

    assert printed("-c", "import sys; print(sys.version)") == sys.version
    assert not stamp.exists()
    assert "another Python's" in capsys.readouterr().out


@pytest.fixture
def windows_path_of(clone, monkeypatch):
    """Windows' limit on folders, which Wine lacks, for a clone whose path has that length."""

    def limit(length):
        def mkdir(path, *options, make=os.mkdir):
            if len(str(path)) - len(str(clone)) + length > 247:
                raise FileNotFoundError(errno.ENOENT, "The filename or extension is too long")
            make(path, *options)

        monkeypatch.setattr(os, "mkdir", mkdir)

    return limit


@pytest.mark.parametrize("command", ["demo", "worker"])
def test_a_path_too_long_for_torch_is_refused_before_any_download(
    windows_path_of, monkeypatch, command
):
    monkeypatch.setattr(run, "in_venv", lambda *words: pytest.fail(f"It ran {words}."))
    windows_path_of(61)

    with pytest.raises(SystemExit, match=r"(?s)60 or fewer.*Move the clone.*LongPathsEnabled"):
        run.main(command)


@pytest.mark.parametrize(("length", "has_torch"), [(60, False), (66, True)])
def test_a_path_that_holds_torch_is_accepted(clone, windows_path_of, length, has_torch):
    if has_torch:
        (run.site_packages() / "torch-2.13.0.dist-info").mkdir()
        (run.site_packages() / "torch-2.13.0.dist-info" / "RECORD").touch()
    before = set(clone.iterdir())
    windows_path_of(length)

    run.make_venv()

    assert set(clone.iterdir()) == before


@pytest.mark.slow
def test_the_longest_path_allowed_is_the_longest_that_holds_the_pinned_torch():
    program = "import importlib.metadata as m; print(*m.files('torch'), sep='\\n')"
    files = subprocess.check_output([windows_python(), "-c", program], text=True).splitlines()
    deepest = max(len(name.rpartition("/")[0]) for name in files) + len("+cu126")

    used = run.LONGEST_WINDOWS_ROOT + len("\\.venv\\Lib\\site-packages\\") + deepest
    assert used == run.WINDOWS_FOLDER_LIMIT


ON_WINDOWS = f"""
import os, subprocess, sys, venv
sys.path.insert(0, sys.argv[1])
del os.environ["PYTHONPATH"]
import run
venv.create(run.VENV)
(run.site_packages() / "_editable_impl_nbdist.pth").write_text(str(run.ROOT), encoding="utf-8")
before = subprocess.call([run.PYTHON, "-c", "import nbdist"], stderr=subprocess.DEVNULL)
run.make_venv()
print(before, subprocess.check_output([run.PYTHON, "-c", {WHERE!r}], text=True))
"""


@pytest.mark.slow
@pytest.mark.parametrize("user", ["José", "Ávila"])  # One is misread, and one cannot be decoded.
def test_windows_finds_a_clone_that_an_editable_install_loses(tmp_path, user):
    root = copy_of_checkout(tmp_path / user)
    command = [windows_python(), "-c", ON_WINDOWS, windows_path(root)]

    shown = subprocess.check_output(
        command, cwd=tmp_path, env=os.environ | {"LC_ALL": "C.UTF-8"}, text=True
    )

    assert shown.strip() == f"1 {__version__} {windows_path(root / 'nbdist' / 'errors.py')!a}"
