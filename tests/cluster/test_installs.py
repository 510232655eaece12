"""nbdist as users install it, beside the newest torch and the oldest of its other libraries."""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
from contextlib import ExitStack
from pathlib import Path

import pytest

from nbdist import __version__
from nbdist.machine.torch_versions import NEWEST
from tests.support import build_windows
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.ops import check_ops
from tests.support.requirements import require
from tests.support.windows import windows_python
from tests.support.workers import JOIN_LINE, SUM, Worker, init_line, joined

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_checkout_on_the_path(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def environment_with(folder, nbdist, *libraries):
    """A fresh environment with these, which borrows every other library from this one."""
    venv.create(folder)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q"]
    subprocess.run([*install, "--no-deps", nbdist], check=True)
    (packages_of(folder) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    if libraries:
        subprocess.run([*install, "--no-compile", "--only-binary=:all:", *libraries], check=True)
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--wheel", "-o", folder, pytestconfig.rootpath]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def lowest_versions(pyproject):
    """Of all but torch, whose oldest runs under Wine."""
    declared = tomllib.loads(pyproject.read_text(encoding="utf-8"))["project"]["dependencies"]
    assert all(">=" in line for line in declared)
    return [line.replace(">=", "==") for line in declared if not line.startswith("torch")]


def test_a_wheel_works_with_the_lowest_versions_that_it_declares(wheel, tmp_path, pytestconfig):
    require(sys.version_info[:2] == (3, 11), "the lowest versions are built for Python 3.11")
    lowest = lowest_versions(pytestconfig.rootpath / "pyproject.toml")
    python = environment_with(tmp_path / "env", wheel, *lowest)
    with ExitStack() as stack:
        laptop, pc = stack.enter_context(network(2))
        notebook = stack.enter_context(Notebook(tmp_path / "work", laptop, python=str(python)))
        started = notebook.begin("%dist_init -n 1 --remote 1 --device cpu")
        arguments = f"{laptop.name}.local", "--code", started.wait_for_text(JOIN_LINE)[2]
        worker = stack.enter_context(Worker(tmp_path / "pc", *arguments, host=pc, python=python))
        worker.wait_for_text("Paired|Traceback")
        assert "Traceback" not in worker.output, worker.output
        assert started.wait().error is None, started.traceback

        (notebook.folder / "data").mkdir()
        (notebook.folder / "data" / "rows.csv").write_text("1,2")
        notebook.run("%dist_upload data")
        notebook.run("import numpy, nbdist.notebook.explorer; counts = numpy.arange(3)")
        notebook.run("%dist_push counts")
        notebook.run("%dist_status --live")
        arrived = notebook.on_ranks("print(counts, open('data/rows.csv').read())")
        first = notebook.on_ranks(
            "import ipykernel, nbdist, os, threading\ngo = threading.Event()\n"
            "print(ipykernel.__version__, os.path.exists(nbdist.__path__[0] + '/py.typed'))\n"
            "thread = threading.Thread(target=lambda: go.wait() and print('late')); thread.start()"
        )
        second = notebook.on_ranks(f"go.set(); thread.join(); {SUM}")
        third = notebook.on_ranks("nbdist.__file__")

        first.wait_for_text(r"\[ranks 0-1\] late")
        assert arrived.text == "[ranks 0-1] [0 1 2] 1,2"
        assert first.lines == ["[ranks 0-1] 6.29.4 True", "[ranks 0-1] late"]
        assert second.text == "[ranks 0-1] 3"
        assert tmp_path.name in third.text


def test_a_wheel_runs_ops_on_two_workers_with_the_newest_torch(wheel, tmp_path):
    windows_python(NEWEST)
    laptop, pc = environment_with(tmp_path / "env", wheel), tmp_path / "windows-python"
    build_windows.write_launcher(pc, NEWEST, packages_of(tmp_path / "env"))
    options = [{"python": pc, "arguments": ["--rank", rank]} for rank in "01"]
    with (
        Notebook(tmp_path / "laptop", python=str(laptop)) as notebook,
        joined(notebook, init_line(2), tmp_path, *options) as (*_, started),
    ):
        assert started.error is None, started.traceback
        assert "zmq" not in started.text

        check_ops(notebook)

        used = notebook.on_ranks("import nbdist; print(torch.__version__, nbdist.__file__)")
        assert used.text.startswith(f"[ranks 0-1] {NEWEST}")
        assert tmp_path.name in used.text


def test_an_install_from_a_git_url_runs_a_collective(tmp_path, pytestconfig):
    require((pytestconfig.rootpath / ".git").exists(), "needs a git checkout")
    python = environment_with(tmp_path / "env", f"git+{pytestconfig.rootpath.as_uri()}")
    script = f"import nbdist; print(nbdist.__file__); nbdist.Cluster(2).run({SUM!r})"

    done = subprocess.run([python, "-c", script], cwd=tmp_path, capture_output=True, text=True)

    assert str(tmp_path) in done.stdout.splitlines()[0]
    assert done.stdout.splitlines()[-1] == "[ranks 0-1] 3", done.stderr
    shown = subprocess.check_output([python.with_name("nbdist"), "--version"], text=True)
    (installed,) = packages_of(tmp_path / "env").glob("nbdist-*.dist-info")
    assert shown.split() == installed.stem.split("-") == ["nbdist", __version__]
