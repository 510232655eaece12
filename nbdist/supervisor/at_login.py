"""`nbdist worker --at-login`: a worker with no terminal, which starts when its user logs in.

Each system's start-up entry runs one small script, which holds the worker's flags and folder.
"""

import os
import platform
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
import psutil

from nbdist.errors import NbdistError
from nbdist.machine import own_package
from nbdist.machine.folders import config_folder, log_folder
from nbdist.machine.shell import command_line

VARIABLE = "NBDIST_AT_LOGIN"  # Set for the worker that the script starts.

_NAME = "nbdist-worker"
_KEPT_VARIABLES = ("NBDIST_HOME", "NBDIST_MDNS", "CUDA_VISIBLE_DEVICES", "HF_HOME", "PYTHONPATH")
_SCRIPT = """\
# Written by `nbdist worker --at-login` (version 1). `nbdist worker --at-login off` removes it.
import os, subprocess, sys, time

python, root, folder, log = {python!a}, {root!a}, {folder!a}, {log!a}
arguments = {arguments!a}
env = os.environ | {variables!a}
env["PATH"] = os.path.dirname(python) + os.pathsep + env.get("PATH", "")
program = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); import nbdist; del sys.path[0]; "
    "from nbdist.cli import main; sys.exit(main())"
)
written = os.path.getmtime(__file__)
while os.path.exists(__file__) and os.path.getmtime(__file__) == written:
    os.makedirs(os.path.dirname(log), exist_ok=True)
    try:
        if os.path.getsize(log) > 2**20:
            os.replace(log, log + ".1")
    except OSError:
        pass
    with open(log, "ab") as output:
        status = subprocess.call(
            [python, "-P", "-c", program, root, "worker", "--workdir", folder, *arguments],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
        )
    if status == 0:
        break
    time.sleep(10)  # Just after a login, the network or the folder's drive may not be there yet.
"""
_UNIT = """\
[Unit]
Description=nbdist worker

[Service]
ExecStart={command}
# Or one rank that runs out of memory would end them all.
OOMPolicy=continue

[Install]
WantedBy=default.target
"""
_RUN_KEY = r"Software\Microsoft\Windows\CurrentVersion\Run"
_LONGEST_RUN_COMMAND = 260


def log_file() -> Path:
    return log_folder() / "worker.log"


def turn_on(arguments: Sequence[str]) -> str:
    """For the current folder. It also starts that worker now. Gives what to tell the user."""
    variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    if "NBDIST_HOME" in variables:
        variables["NBDIST_HOME"] = str(config_folder().parent)
    text = _SCRIPT.format(
        python=sys.executable,
        root=str(own_package.ROOT),
        folder=os.getcwd(),
        log=str(log_file()),
        arguments=list(arguments),
        variables=variables | {VARIABLE: "1", "NBDIST_CODE": "", "PYTHONIOENCODING": "utf-8"},
    )
    command = [_python_without_console(), "-I", str(_script())]
    try:
        _script().write_text(text, "ascii")
        _write_entry(command)
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        raise NbdistError(f"Cannot set the worker to start at login: {error}") from None
    undo = sys.executable, "-m", "nbdist", "worker", "--at-login", "off"  # .venv is not on PATH.
    return (
        f"The worker now runs in the background, and starts at each login, through {entry()}.\n"
        f"Its log is {log_file()}. To undo this, run:\n  {command_line(platform.system(), *undo)}"
    )


def turn_off() -> str:
    if not (entry() or _script().exists()):
        return "No worker starts at login."
    try:
        _remove_entry()
        for file in (_script(), _pid_file()):
            file.unlink(missing_ok=True)
    except OSError as error:
        raise NbdistError(f"Cannot remove the start-up entry: {error}") from None
    return "The worker no longer starts at login. If it runs, it ends as soon as it has no ranks."


def take_over() -> None:
    """Makes this process the background worker. An earlier one then retires."""
    _pid_file().write_text(str(os.getpid()))


def is_retired() -> bool:
    try:
        return _pid_file().read_text() != str(os.getpid()) or not _script().exists()
    except OSError as error:
        return isinstance(error, FileNotFoundError)


def running_pid() -> int | None:
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(_pid_file().read_text()))
        # After a restart, another process may have the number.
        is_the_writer = process.create_time() <= _pid_file().stat().st_mtime + 2
        if is_the_writer and process.status() != psutil.STATUS_ZOMBIE:
            return process.pid
    return None


def _script() -> Path:
    return config_folder() / "at-login.py"


def _pid_file() -> Path:
    return config_folder() / "at-login.pid"


def _python_without_console() -> str:
    windowless = Path(sys.executable).with_name("pythonw.exe")
    return str(windowless) if windowless.exists() else sys.executable


def launch_agent(command: Sequence[str]) -> bytes:
    """Without that ProcessType, macOS throttles the ranks."""
    import plistlib  # An idle worker should not carry an XML parser.

    job = {"Label": _NAME, "ProgramArguments": list(command), "RunAtLoad": True}
    return plistlib.dumps(job | {"ProcessType": "Interactive"})


def systemd_unit(command: Sequence[str]) -> bytes:
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "\n": "\\n", "%": "%%"})
    program, *arguments = (f'"{word.translate(escapes)}"' for word in command)
    # systemd expands variables in the arguments only.
    line = " ".join([program, *(word.replace("$", "$$") for word in arguments)])
    return os.fsencode(_UNIT.format(command=line))


if sys.platform == "win32":
    import winreg

    def entry() -> str:
        """Where the system's start-up entry is. Empty if there is none."""
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:
            winreg.QueryValueEx(key, _NAME)
            return rf"HKCU\{_RUN_KEY}\{_NAME}"
        return ""

    def _write_entry(command: Sequence[str]) -> None:
        line = subprocess.list2cmdline(command)
        if len(line) > _LONGEST_RUN_COMMAND:
            raise OSError(f"Windows ignores so long a command, so use a shorter path: {line}")
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:
            winreg.SetValueEx(key, _NAME, 0, winreg.REG_SZ, line)

    def _remove_entry() -> None:
        with winreg.CreateKey(winreg.HKEY_CURRENT_USER, _RUN_KEY) as key:  # noqa: SIM117
            with suppress(FileNotFoundError):
                winreg.DeleteValue(key, _NAME)

else:

    def entry() -> str:
        """Where the system's start-up entry is. Empty if there is none."""
        files = _entry_files()
        return str(files[0]) if all(file.exists() for file in files) else ""

    def _entry_files() -> list[Path]:
        """The entry, then the links to it that `systemctl --user enable` would make."""
        if sys.platform == "darwin":
            return [Path.home() / "Library" / "LaunchAgents" / f"{_NAME}.plist"]
        units = platformdirs.user_config_path() / "systemd" / "user"
        return [units / f"{_NAME}.service", units / "default.target.wants" / f"{_NAME}.service"]

    def _write_entry(command: Sequence[str]) -> None:
        _remove_entry()
        file, *links = _entry_files()
        for each in (file, *links):
            each.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes((launch_agent if sys.platform == "darwin" else systemd_unit)(command))
        for link in links:
            link.symlink_to(file)

    def _remove_entry() -> None:
        for file in _entry_files():
            file.unlink(missing_ok=True)
