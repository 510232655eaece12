"""A Windows worker under Wine, in a prefix of its own, that starts at login and is updated."""

import subprocess
from contextlib import ExitStack

import pytest

from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.releases import LaterRelease
from tests.support.waiting import WINE_SECONDS, wait_for
from tests.support.windows import windows_path, windows_python_apart
from tests.support.workers import JOIN_LINE, Worker

pytestmark = pytest.mark.slow

TOO_MANY = "%dist_init --remote 9"  # So that no rank starts.
LOG_OUT = """
import psutil
from nbdist.supervisor import at_login
worker = psutil.Process(at_login.running_pid())
worker.parent().kill(); worker.kill()
"""
LOG_IN = "import subprocess; subprocess.call('wineboot')"


def test_it_starts_at_login_runs_the_notebooks_code_and_serves_a_second(tmp_path):
    python, release = windows_python_apart(tmp_path / "wine"), LaterRelease(tmp_path / "new", "new")
    env = {"NBDIST_HOME": windows_path(tmp_path / "pc-home")}
    log = tmp_path / "pc-home/logs/worker.log"
    with ExitStack() as stack:
        laptop, pc = stack.enter_context(network(2))

        def open_notebook(name, **more):
            more["NBDIST_HOME"] = str(tmp_path / "keys")
            notebook = stack.enter_context(Notebook(tmp_path / name, host=laptop, env=more))
            notebook.patience = WINE_SECONDS
            return notebook

        def on_the_pc(*arguments):
            command = pc.command(["env", f"NBDIST_HOME={env['NBDIST_HOME']}", python, *arguments])
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, check=True)

        first, second = open_notebook("first", **release.env), open_notebook("second")
        waiting = first.begin(TOO_MANY)
        address, code = waiting.wait_for_text(JOIN_LINE).groups()
        stack.callback(on_the_pc, "-m", "nbdist", "worker", "--at-login", "off")
        line = address, "--code", code, "--at-login"
        with Worker(tmp_path / "pc", *line, host=pc, python=python, env=env) as setting_up:
            setting_up.wait_for_text(r"at each login, through HKCU\\.*\\Run\\nbdist-worker")
        waiting.wait_for_text("(?s)1 of 9.* was sent this notebook's nbdist")

        on_the_pc("-c", LOG_OUT)
        waiting.wait_for_text("0 of 9")
        on_the_pc("-c", LOG_IN)

        waiting.wait_for_text("1 of 9")
        waiting.stop()
        first.run("%dist_init --remote 1 --device cpu")
        used = first.on_ranks("import nbdist, sys; print(sys.platform, nbdist.EDITION)")
        assert used.text == "[rank 0] win32 new"
        joining = second.begin(TOO_MANY)
        joining.wait_for_text("1 of 9")

        on_the_pc("-m", "nbdist", "worker", "--at-login", "off")
        joining.wait_for_text("0 of 9")
        assert first.on_ranks("nbdist.EDITION").text == "[rank 0] 'new'"
        first.run("%dist_shutdown")
        wait_for(lambda: "Stopped." in log.read_text(), "the worker to end")
        on_the_pc("-c", "from nbdist.supervisor import at_login; assert not at_login.entry()")
