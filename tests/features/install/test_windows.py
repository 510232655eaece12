"""A Windows worker under Wine, which like Windows will not delete a DLL that is loaded."""

import re
import shutil

import pip
import pytest

from tests.support import build_windows
from tests.support.notebook import Notebook
from tests.support.packages import only_index, unpack, write_wheel
from tests.support.windows import windows_environment, windows_path, windows_python
from tests.support.workers import init_line, joined

pytestmark = pytest.mark.slow

LOAD = """
import os, native.xxlimited
kept = 7
try:
    os.remove(native.xxlimited.__file__)
except PermissionError:
    print("locked")
"""
# Without pip, which takes long under Wine.
SWAP_WHILE_READING = """
from pathlib import Path
from nbdist.features.install.swapping import swap
from nbdist.machine.packages import packages_in
site = Path(native.__file__).parents[1]
with open(native.__file__):
    swap(packages_in(site), packages_in(Path("../new").resolve()), site, Path("moves.json"))
"""


def python_of_new_environment(folder):
    """It borrows the shared Windows packages, and this Python's pip."""
    launcher, env = windows_python(), windows_environment(folder, borrows=True)
    shutil.copytree(pip.__path__[0], folder / "Lib/site-packages/pip")
    return launcher, env


def test_a_loaded_dll_is_replaced_and_an_open_file_changes_nothing(tmp_path):
    launcher, env = python_of_new_environment(tmp_path / "env")
    index, site = tmp_path / "index", tmp_path / "env/Lib/site-packages"
    dll = {"native/xxlimited.pyd": (build_windows.CACHE / "python/DLLs/xxlimited.pyd").read_bytes()}
    old, new = (
        write_wheel(index, f"native {it}", files=dll | {"native/__init__.py": f"VERSION = {it}"})
        for it in "12"
    )
    unpack(site, old)
    unpack(tmp_path / "new", new)
    env |= only_index(index) | {"PIP_CONFIG_FILE": "nul", "PIP_FIND_LINKS": windows_path(index)}
    init, pc = init_line(1, "--device cpu"), {"python": launcher, "env": env}
    with Notebook(tmp_path / "laptop") as notebook, joined(notebook, init, tmp_path, pc):
        assert notebook.on_ranks(LOAD).text == "[rank 0] locked"

        refused = notebook.fail(f"%%distributed\n{SWAP_WHILE_READING}")

        assert re.search(r"Cannot move .*__init__.py .*, so nothing was changed", refused)
        assert [it.name for it in site.glob("*.dist-info")] == ["native-1.dist-info"]
        assert (site / "native/xxlimited.pyd").exists()

        shown = notebook.run("%dist_install native==2").text

        assert "Installed native 2 (was 1)." in shown and "`%dist_restart --ranks 0`" in shown
        assert notebook.on_ranks("kept, native.xxlimited.foo(1, 2)").text == "[rank 0] (7, 3)"
        fresh = "import native.xxlimited; print(native.VERSION)"
        ask = f"import subprocess, sys; subprocess.check_output([sys.executable, '-c', {fresh!r}])"
        assert notebook.on_ranks(ask).text == r"[rank 0] b'2\r\n'"
