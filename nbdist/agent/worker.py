"""`nbdist worker`: an agent in a terminal."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

from nbdist.agent.agent import Agent
from nbdist.agent.dialler import find_notebook
from nbdist.agent.offer import Offer
from nbdist.errors import NbdistError
from nbdist.machine.torch_build import missing_cuda_warning
from nbdist.wire import keys


def serve(address: str, port: int, code: str | None, offer: Offer, workdir: str | None) -> int:
    if workdir:
        _enter(Path(workdir).expanduser())
    # Ending like Ctrl-C tells the notebook at once that these ranks are gone.
    for name in ("SIGINT", "SIGTERM", "SIGBREAK"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    if offer.device in ("auto", "cuda") and (warning := missing_cuda_warning()):
        _say(f"Warning: {warning}")
    try:
        notebook_key = find_notebook(address, port, code, socket.gethostname(), _say)
        Agent(offer, address, port + 1, notebook_key, keys.identity(), _say).run()
    except KeyboardInterrupt:
        _say("Stopped.")
    return 0


def _enter(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        os.chdir(folder)
    except OSError as error:
        raise NbdistError(
            f"Cannot work in {folder} ({error.strerror}): give another --workdir."
        ) from None


def _say(news: str) -> None:
    line = f"{time.strftime('%H:%M:%S')}  {news}"
    encoding = sys.stdout.encoding or "utf-8"  # A redirected Windows console is not UTF-8.
    print(line.encode(encoding, "backslashreplace").decode(encoding), flush=True)
