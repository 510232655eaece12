"""`nbdist worker`: a supervisor, in a terminal or in the background."""

import _thread
import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from nbdist.agent.finding_notebook import IDLE_ROUND_SECONDS, ROUND_SECONDS, find_notebook
from nbdist.agent.offer import Offer
from nbdist.errors import NbdistError
from nbdist.machine.addresses import is_local_name
from nbdist.machine.torch_build import missing_cuda_warning, require_torch
from nbdist.net import keys
from nbdist.supervisor import at_login
from nbdist.supervisor.supervisor import Supervisor
from nbdist.supervisor.watching import NotebookWatcher

Endpoint = tuple[str, int]

_RETIREMENT_SECONDS = 2


def serve(endpoint: Endpoint | None, code: str | None, offer: Offer, workdir: str | None) -> int:
    _prepare(workdir)
    # Ending like Ctrl-C tells the notebook at once that these ranks are gone.
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    is_in_background = bool(os.environ.pop(at_login.VARIABLE, ""))
    terminal = _Terminal("%Y-%m-%d %H:%M:%S" if is_in_background else "%H:%M:%S")
    if offer.device in ("auto", "cuda") and (warning := missing_cuda_warning()):
        terminal.say(f"Warning: {warning}")
    name = endpoint[0] if endpoint and is_local_name(endpoint[0]) else ""
    supervisor = Supervisor(offer, name, terminal.say, may_give_up=not is_in_background)
    try:
        if is_in_background:
            at_login.take_over()
            threading.Thread(target=_retire_when_replaced, args=[supervisor], daemon=True).start()
        _supervise(supervisor, endpoint, code, terminal.say)
    except KeyboardInterrupt:
        terminal.say("Stopped.")
    finally:
        with contextlib.suppress(KeyboardInterrupt):  # The agents end with this process anyway.
            supervisor.close()
        terminal.close()
    return 0


def start_at_login(
    endpoint: Endpoint | None, code: str | None, workdir: str | None, arguments: list[str]
) -> int:
    """It pairs first, as the background has nobody to ask for a code."""
    _prepare(workdir)
    if code or not keys.notebook_keys(""):
        try:
            find_notebook(endpoint, code, socket.gethostname(), print)
        except KeyboardInterrupt:
            raise NbdistError("Stopped before pairing, so nothing starts at login.") from None
    print(at_login.turn_on(arguments))
    return 0


def _supervise(
    supervisor: Supervisor, endpoint: Endpoint | None, code: str | None, say: Callable[[str], None]
) -> None:
    first = find_notebook(endpoint, code, socket.gethostname(), say)
    supervisor.serve(first)
    watcher = NotebookWatcher(first, endpoint[1] if endpoint else None, say)
    while True:
        time.sleep(IDLE_ROUND_SECONDS if supervisor.is_idle else ROUND_SECONDS)
        supervisor.check()
        for notebook in watcher.find(supervisor.serves):
            supervisor.serve(notebook)


def _retire_when_replaced(supervisor: Supervisor) -> None:
    while not (at_login.is_retired() and supervisor.retire()):
        time.sleep(_RETIREMENT_SECONDS)
    _thread.interrupt_main()


def _prepare(workdir: str | None) -> None:
    require_torch()
    if workdir:
        _enter(Path(workdir).expanduser())


def _enter(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        raise NbdistError(
            f"Cannot work in {folder} ({error.strerror}): give another --workdir."
        ) from None


class _Terminal:
    """Prints on a thread: a click in a Windows console blocks printing, and a pipe may close."""

    def __init__(self, time_format: str) -> None:
        self._time_format = time_format
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._print, daemon=True)
        self._thread.start()

    def say(self, news: str) -> None:
        self._lines.put(f"{time.strftime(self._time_format)}  {news}")

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _print(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError, ValueError):
                print(line, flush=True)
