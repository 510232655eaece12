"""`nbdist worker` as a user runs it, and clusters of such workers around a notebook."""

import os
import random
import re
import socket
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from nbdist.protocol.supervision import AGENT_MAIN
from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.waiting import START_SECONDS, WINE_SECONDS, wait_for

JOIN_LINE = r"nbdist worker (\S+) --code (\S+)"
SUM = "total = torch.tensor([rank + 1.0]); dist.all_reduce(total); print(int(total))"
LARGE_SUM = "x = torch.full((300_000,), rank + 1.0); dist.all_reduce(x); print(x.unique())"


class Worker:
    """Works in `folder`, which also keeps its pairing, as if it were a machine of its own."""

    def __init__(self, folder, *arguments, host=None, python=sys.executable, env=None, start=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.output = ""
        command = [str(python), *(start or ("-m", "nbdist")), "worker", *arguments]
        home = self.folder.with_name(f"{self.folder.name}-home")
        self.process = subprocess.Popen(
            host.command(command) if host else command,
            cwd=self.folder,
            env=os.environ | {"NBDIST_HOME": str(home), "OMP_NUM_THREADS": "1"} | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _read(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output += line.decode(errors="replace")

    @property
    def agents(self):
        """Its agents' processes, the oldest first."""
        agents = []
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if AGENT_MAIN in " ".join(child.cmdline()):
                    agents.append(child)
        return sorted(agents, key=psutil.Process.create_time)

    def wait_for_text(self, pattern):
        what = f"the worker to say {pattern!r}"
        return wait_for(lambda: re.search(pattern, self.output), what, START_SECONDS)

    def exit_status(self):
        status = self.process.wait(60)
        self._reader.join(10)
        return status

    def kill(self):
        self.process.kill()
        self.process.wait()


def free_ports():
    """A free port whose successor is free too, below the range that systems hand out."""
    while True:
        port = random.SystemRandom().randrange(20000, 30000)
        with suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port


def init_line(remote, flags=""):
    return f"%dist_init --remote {remote} --address 127.0.0.1 --port {free_ports()} {flags}"


@contextmanager
def joined(notebook, init, folder, *options):
    """Run `init`, and a worker for each dict of options. Gives the workers, then the cell."""
    if any("python" in each for each in options):
        notebook.patience = WINE_SECONDS
    cell = notebook.begin(init)
    address, code = cell.wait_for_text(JOIN_LINE).groups()
    with ExitStack() as stack:
        workers = []
        for number, each in enumerate(options):
            settings = dict(each)
            arguments = [address, "--code", code, *settings.pop("arguments", ())]
            workers.append(
                stack.enter_context(Worker(folder / f"pc{number}", *arguments, **settings))
            )
        yield (*workers, cell.wait(240))


@contextmanager
def lan(folder, prepare=lambda *hosts: None, init="%dist_init --remote 2", pcs=2):
    """A notebook and its workers, each on a host of its own."""
    with network(1 + pcs) as hosts:
        prepare(*hosts)
        options = [{"host": host} for host in hosts[1:]]
        with (
            Notebook(folder / "laptop", host=hosts[0]) as notebook,
            joined(notebook, init, folder, *options) as (*notebook.workers, notebook.started),
        ):
            notebook.hosts, notebook.init = hosts, init
            yield notebook


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
