"""nbdist as users install it, beside the newest torch and the oldest ipykernel."""

import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from nbdist.machine.torch_versions import NEWEST
from tests.support import build_windows
from tests.support.notebook import Notebook
from tests.support.ops import check_ops
from tests.support.requirements import require
from tests.support.windows import windows_python
from tests.support.workers import SUM, init_line, joined

pytestmark = pytest.mark.slow


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


def environment_with(folder, *requirements):
    """A fresh environment that borrows this one's libraries, but not its link to the checkout."""
    venv.create(folder)
    python = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps"]
    subprocess.run([*install, *requirements], check=True, capture_output=True)
    (packages_of(folder) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "build", "--wheel", "-o", folder, pytestconfig.rootpath]
    subprocess.run(build, check=True, capture_output=True)
    return next(folder.glob("*.whl"))


def test_a_wheel_on_ipykernel_6_runs_a_collective_and_keeps_output_in_its_cell(wheel, tmp_path):
    python = environment_with(tmp_path / "env", wheel, "ipykernel==6.29.4", "nest-asyncio")
    with Notebook(tmp_path / "work", python=str(python)) as notebook:
        notebook.run("%dist_init -n 2")

        first = notebook.on_ranks(
            "import ipykernel, nbdist, os, threading\ngo = threading.Event()\n"
            "print(ipykernel.__version__, os.path.exists(nbdist.__path__[0] + '/py.typed'))\n"
            "thread = threading.Thread(target=lambda: go.wait() and print('late')); thread.start()"
        )
        second = notebook.on_ranks(f"go.set(); thread.join(); {SUM}")
        third = notebook.on_ranks("nbdist.__file__")

        first.wait_for_text(r"\[ranks 0-1\] late")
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
    assert (
        subprocess.run([python.with_name("nbdist"), "--help"], capture_output=True).returncode == 0
    )
