"""`nbdist worker`: an agent in a terminal."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from pathlib import Path
from queue import SimpleQueue

from nbdist.agent.agent import Agent
from nbdist.agent.finding_notebook import find_notebook
from nbdist.agent.offer import Offer
from nbdist.errors import NbdistError
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.machine.addresses import is_local_name
from nbdist.machine.torch_build import missing_cuda_warning, require_torch
from nbdist.mains.agent_features import run_with_features
from nbdist.net import keys


def serve(
    endpoint: tuple[str, int] | None, code: str | None, offer: Offer, workdir: str | None
) -> int:
    require_torch()
    if workdir:
        _enter(Path(workdir).expanduser())
    # Ending like Ctrl-C tells the notebook at once that these ranks are gone.
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)
    terminal = _Terminal()
    if offer.device in ("auto", "cuda") and (warning := missing_cuda_warning()):
        terminal.say(f"Warning: {warning}")
    try:
        host = socket.gethostname()
        address, port, notebook_key = find_notebook(endpoint, code, host, terminal.say)
        outbox = Outbox.of_worker(notebook_key, port)
        for file, ticket in outbox.waiting_for_others().items():
            terminal.say(f"{ticket.name} waits for another laptop or --port, and stays as {file}.")
        name = endpoint[0] if endpoint and is_local_name(endpoint[0]) else ""
        agent = Agent(offer, address, port + 1, notebook_key, keys.identity(), terminal.say, name)
        run_with_features(agent, outbox)
    except KeyboardInterrupt:
        terminal.say("Stopped.")
    finally:
        terminal.close()
    return 0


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

    def __init__(self) -> None:
        self._lines: SimpleQueue[str | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._print, daemon=True)
        self._thread.start()

    def say(self, news: str) -> None:
        self._lines.put(f"{time.strftime('%H:%M:%S')}  {news}")

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(1)

    def _print(self) -> None:
        while line := self._lines.get():
            with contextlib.suppress(OSError, ValueError):
                print(line, flush=True)
