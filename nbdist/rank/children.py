"""Stop's effect on the processes that the user's code is waiting for."""

import contextlib
import multiprocessing
import signal
import sys
import weakref
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType

import psutil

from nbdist.machine.processes import kill_descendants

_REAP_SECONDS = 0.2


class Children:
    """multiprocessing's. Those of loaders, pools and managers are left to serve later cells."""

    def __init__(self) -> None:
        self._of_cell: weakref.WeakSet[BaseProcess] = weakref.WeakSet()

    def note(self, process: BaseProcess, started_by: FrameType) -> None:
        if _acts_for_user(started_by):
            self._of_cell.add(process)

    def begin_cell(self) -> None:
        self._of_cell.clear()

    def end_awaited(self, frames: Iterable[FrameType]) -> None:
        """If these frames wait on a child, end it and the others that the cell started."""
        for frame in frames:
            in_multiprocessing = _module_of(frame).startswith("multiprocessing.")
            if in_multiprocessing and frame.f_back and _acts_for_user(frame.f_back):
                joined = frame.f_code is BaseProcess.join.__code__
                doomed = {*self._of_cell, *([frame.f_locals["self"]] if joined else [])}
                for process in doomed:
                    _kill(process)
                for process in doomed:
                    with contextlib.suppress(ValueError):  # Closed already.
                        process.join(_REAP_SECONDS)


def end_half_started() -> None:
    """A spawned child whose start Stop cut short would print an error in a later cell."""
    started = {process.pid for process in multiprocessing.active_children()}
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.pid not in started and "multiprocessing.spawn" in str(child.cmdline()):
                child.kill()
                child.wait(_REAP_SECONDS)


def end_closing_pools(frames: Iterable[FrameType]) -> None:
    """On its way out of `with ProcessPoolExecutor()`, a stopped cell waits for every job."""
    for frame in frames:
        if (_module_of(frame), frame.f_code.co_name) == ("concurrent.futures.process", "shutdown"):
            for process in list((frame.f_locals["self"]._processes or {}).values()):
                _kill(process)


def interrupt_programs(started_after: float) -> None:
    """For code that waits on a program, as `os.system` does, deaf to Stop meanwhile."""
    rank = psutil.Process()
    for child in rank.children(recursive=True):
        with contextlib.suppress(psutil.Error):
            # A loader's workers, forked or spawned, may be needed by later cells.
            command = child.cmdline()
            is_worker = command == rank.cmdline() or "multiprocessing" in str(command)
            if is_worker or child.create_time() < started_after - 1:  # Start times are coarse.
                continue
            if sys.platform == "win32":
                child.kill()
            else:
                child.send_signal(signal.SIGINT)


def _kill(process: BaseProcess) -> None:
    with contextlib.suppress(ValueError):  # Closed already.
        if process.pid and process.is_alive():
            kill_descendants(process.pid)
            process.kill()


def _acts_for_user(frame: FrameType) -> bool:
    module, folders = _module_of(frame), Path(frame.f_code.co_filename).parts
    is_standard = module.partition(".")[0] in sys.stdlib_module_names
    is_installed = "site-packages" in folders or "dist-packages" in folders
    return not (is_standard or is_installed) or module == "torch.multiprocessing.spawn"


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
