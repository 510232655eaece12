"""`--at-login`, in a home folder of the test's own."""

import os
import plistlib
import shlex
import shutil
import subprocess
import sys

import psutil
import pytest

from nbdist.doctor.findings import Status
from nbdist.doctor.software import check_at_login
from nbdist.supervisor import at_login
from tests.support.waiting import wait_for
from tests.support.workers import JOIN_LINE, Worker, has_ended, init_line

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It would be this user's entry.")

ODD = ["/opt/José's 100% env/python", "-I", '/home/a "b" $HOME/at-login.py']


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name, folder in {"HOME": "home", "XDG_CONFIG_HOME": "home/.config"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    monkeypatch.setenv("NBDIST_HOME", str(tmp_path / "pc é-home"))  # As `Worker` sets it.
    yield tmp_path / "home"
    at_login.turn_off()


def run_worker(folder, *arguments):
    with Worker(folder, *arguments) as worker:
        return worker.exit_status(), worker.output


@pytest.mark.slow
def test_it_pairs_runs_now_comes_back_at_login_and_can_be_undone(notebook, tmp_path, home):
    folder = tmp_path / "pc é"
    waiting = notebook.begin(init_line(9))  # So many that no rank starts.
    address, code = waiting.wait_for_text(JOIN_LINE).groups()
    assert "No worker" in check_at_login().text

    status, said = run_worker(folder, "--at-login", address, "--code", code, "--procs", "2")

    assert status == 0 and str(at_login.log_file()) in said
    waiting.wait_for_text("2 of 9")
    pid = at_login.running_pid()
    assert f"runs as process {pid}" in check_at_login().text
    assert code not in (tmp_path / "pc é-home/config/at-login.py").read_text()

    psutil.Process(pid).terminate()  # Logging out.
    waiting.wait_for_text("0 of 9")
    wait_for(lambda: check_at_login().status is Status.NOTE, "the doctor to miss it")
    unit = (home / ".config/systemd/user/default.target.wants/nbdist-worker.service").read_text()
    command = shlex.split(unit.partition("ExecStart=")[2].splitlines()[0])
    with subprocess.Popen(command, cwd="/", env={"HOME": str(home)}) as login:
        try:
            waiting.wait_for_text("2 of 9")
            pid = at_login.running_pid()
            assert psutil.Process(pid).cwd() == str(folder)
        finally:
            status, said = run_worker(folder, "--at-login", "off")
        assert (status, login.wait(60)) == (0, 0)

    assert has_ended(pid) and "no longer starts" in said
    assert not [path for path in home.rglob("*") if not path.is_dir()]
    assert at_login.log_file().read_text().count("Joined") == 2


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["--at-login", "of"], "`off` or nothing"),
        (["127.0.0.1:1", "--at-login", "--procs", "0"], "1 to 1024"),
    ],
)
def test_a_bad_line_sets_nothing_up(tmp_path, arguments, advice):
    status, said = run_worker(tmp_path / "pc é", *arguments)

    assert status == 1 and advice in said
    assert not at_login.entry()


def test_odd_paths_stay_text_in_a_launch_agent():
    assert plistlib.loads(at_login.launch_agent(ODD))["ProgramArguments"] == ODD


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_systemd_accepts_the_unit_and_finds_a_python_with_an_odd_path(tmp_path):
    python = tmp_path / "José 100% $HOME" / "python"
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    unit = tmp_path / "nbdist-worker.service"
    unit.write_bytes(at_login.systemd_unit([str(python), *ODD[1:]]))

    env = os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}
    checked = subprocess.run(
        ["systemd-analyze", "--user", "verify", unit], env=env, capture_output=True
    )

    assert checked.returncode == 0 and b"nbdist-worker" not in checked.stderr, checked.stderr
