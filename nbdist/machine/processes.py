"""Child processes that end, with all their descendants, when we do, however we end."""

import contextlib
import gc
import importlib
import os
import secrets
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil

from nbdist.errors import NbdistError
from nbdist.machine.own_package import ROOT

_DESCRIPTORS = 10_240  # The most that every macOS allows.
_CLOCK_SLACK_SECONDS = 60


def python_running(module: str, root: Path = ROOT) -> list[str]:
    """The command that calls `main()` of one of our modules, in the copy of nbdist under `root`.

    That may be a later release, so `main_of` must stay in this module.
    """
    program = (
        f"import sys; sys.path.insert(0, {str(root)!r}); import nbdist; del sys.path[0]; "
        f"from {__name__} import main_of; main_of({module!r})()"
    )
    # -P: a file such as random.py in the working folder must not shadow the standard library.
    return [sys.executable, "-P", "-c", program]


def main_of(module: str) -> Callable[[], None]:
    # What the imports make lives as long as the process, so searching it for garbage is lost time.
    gc.disable()
    try:
        return importlib.import_module(module).main
    except NbdistError as error:  # It says what to do, which a traceback would bury.
        sys.exit(str(error))
    finally:
        gc.freeze()
        gc.enable()


class ProcessTree:
    """`subprocess.Popen(command, **options)` as `.process`, tied to this process's life."""

    def __init__(self, command: Sequence[str], **options: Any) -> None:
        options.setdefault("stdin", subprocess.DEVNULL)
        self._ended = False
        if sys.platform == "win32":
            # Suspended, or a venv's launcher could start the real Python outside the job.
            flags = _SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW
            self.process = subprocess.Popen(command, creationflags=flags, **options)
            self._job = _JobObject(self.process.pid)
            psutil.Process(self.process.pid).resume()
        else:
            # Inherited even by a daemon, which keeps neither its parent nor its process group.
            self._mark = f"NBDIST_TREE_{secrets.token_hex(8)}_{int(time.time())}"
            options["env"] = {**(options.get("env") or os.environ), self._mark: "1"}
            self.process = subprocess.Popen(command, start_new_session=True, **options)
            # Its input closes when we die. It lives apart, so a stuck child cannot block it.
            self._guardian = subprocess.Popen(
                [
                    "/bin/sh",
                    "-c",
                    _GUARDIAN,
                    str(self.process.pid),
                    *python_running(__name__),
                    self._mark,
                ],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
            _lifelines.add(self._guardian.stdin)

    def end(self) -> None:
        """Kill the process and whatever it started, and wait for it."""
        if self._ended:
            return
        self._ended = True
        if sys.platform == "win32":
            self._job.end()
        else:
            if self.process.returncode is None:
                kill_descendants(self.process.pid)
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            _kill_marked(self._mark)
            self._guardian.kill()
            self._guardian.communicate()
        self.process.wait()


def raise_descriptor_limit() -> None:
    """macOS starts a process with 256, too few for a rank's sockets. Windows has no such limit."""
    if sys.platform != "win32":
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def describe_exit(status: int) -> str:
    if status < 0:
        name = signal.Signals(-status).name if -status in list(signal.Signals) else "a signal"
        hint = ", often for lack of memory" if name == "SIGKILL" else ""
        return f"exit status {status} ({name}{hint})"
    return (
        f"exit status {status:#X}".replace("0X", "0x") if status > 255 else f"exit status {status}"
    )


def kill_descendants(pid: int) -> None:
    # Finds those that left the process group, which a signal to the group would miss.
    with contextlib.suppress(psutil.Error):
        for descendant in psutil.Process(pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                descendant.kill()


def _kill_marked(mark: str) -> None:
    earliest = int(mark.rpartition("_")[2]) - _CLOCK_SLACK_SECONDS
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.create_time() >= earliest and mark in process.environ():
                process.kill()


def main() -> None:
    """The guardian's work, once its owner has died."""
    mark, pid = sys.argv[1:]
    kill_descendants(int(pid))
    _kill_marked(mark)


if sys.platform == "win32":
    import ctypes
    from ctypes import wintypes

    _SUSPENDED = 0x4
    _KILL_ON_JOB_CLOSE = 0x2000
    _EXTENDED_LIMIT_INFORMATION = 9
    _SET_QUOTA_AND_TERMINATE = 0x101

    class _Limits(ctypes.Structure):
        _fields_ = (
            ("time_limits", ctypes.c_int64 * 2),
            ("flags", wintypes.DWORD),
            ("unused", ctypes.c_uint64 * 15),
        )

    class _JobObject:
        def __init__(self, pid: int) -> None:
            self._api = api = ctypes.WinDLL("kernel32", use_last_error=True)
            api.CreateJobObjectW.restype = api.OpenProcess.restype = wintypes.HANDLE
            self._handle = wintypes.HANDLE(api.CreateJobObjectW(None, None))
            limits = _Limits(flags=_KILL_ON_JOB_CLOSE)
            api.SetInformationJobObject(
                self._handle,
                _EXTENDED_LIMIT_INFORMATION,
                ctypes.byref(limits),
                ctypes.sizeof(limits),
            )
            process = wintypes.HANDLE(api.OpenProcess(_SET_QUOTA_AND_TERMINATE, False, pid))
            if not api.AssignProcessToJobObject(self._handle, process):
                error = ctypes.WinError(ctypes.get_last_error())
                api.TerminateProcess(process, 1)
                raise error
            api.CloseHandle(process)

        def end(self) -> None:
            self._api.TerminateJobObject(self._handle, 1)
            self._api.CloseHandle(self._handle)

else:
    import resource

    _GUARDIAN = 'read _; "$@" "$0"; kill -s KILL -- "-$0"'
    _lifelines: weakref.WeakSet[Any] = weakref.WeakSet()

    def _drop_lifelines() -> None:
        # A forked child that held one would hide our death from the guardian.
        for lifeline in _lifelines:
            lifeline.close()

    os.register_at_fork(after_in_child=_drop_lifelines)
