"""Plays the notebook's part for a few real ranks."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist

from nbdist.protocol.reports import Cell, GroupReport, Timeline
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]
PATIENCE = 600  # Importing torch under Wine on a busy machine takes minutes.
# As a real rank starts.
START = "from nbdist.machine.processes import main_of; main_of('tests.group.rank')()"

_numbers = itertools.count(1)


class RankProcess:
    def __init__(self, python=sys.executable, env=None, device="cpu"):
        filters = "ignore::FutureWarning," + os.environ.get("PYTHONWARNINGS", "")
        quiet = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": filters}
        self._process = subprocess.Popen(
            [python, "-c", START, device],
            cwd=ROOT,
            env=os.environ | quiet | (env or {}),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._pending = {}
        self.alive = True
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self._process.stdout:
            number, value, failure = json.loads(line)
            if failure:
                self._pending.pop(number).set_exception(RuntimeError(failure))
            else:
                self._pending.pop(number).set_result(value)
        self.alive = False
        for future in list(self._pending.values()):
            future.set_exception(RuntimeError("The rank's process ended."))

    def ask(self, method, *arguments):
        number = next(_numbers)
        future = self._pending[number] = Future()
        self._process.stdin.write(msgspec.json.encode([number, method, arguments]) + b"\n")
        self._process.stdin.flush()
        return future

    def call(self, method, *arguments):
        return self.ask(method, *arguments).result(PATIENCE)

    def is_usable(self):
        if self.alive and self._pending:  # A failed test has left it in a cell.
            self.end()
        return self.alive

    def end(self):
        """The rank exits at once, without a goodbye, as if it had been killed."""
        self.alive = False
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(20)
        self._process.kill()
        self._reader.join(5)


class Pool:
    """Processes shared between tests, because importing torch takes seconds."""

    def __init__(self, python=sys.executable, env=None, devices=("cpu",)):
        """The processes take the `devices` in turn."""
        self._python, self._env, self._devices = python, env, devices
        self._processes = {}

    def take(self, count):
        for place, device in zip(range(count), itertools.cycle(self._devices)):
            if place not in self._processes or not self._processes[place].is_usable():
                self._processes[place] = RankProcess(self._python, self._env, device)
        return [self._processes[place] for place in range(count)]

    def close(self):
        for process in self._processes.values():
            process.end()


@dataclass
class Ending:
    """How a cell ended on one rank. `result` is its variable of that name."""

    result: Any
    error: str
    message: str
    traceback: str
    report: GroupReport


def ending(future):
    reply = future.result(PATIENCE)
    report = msgspec.convert(reply["report"], GroupReport)
    return Ending(reply["result"], *(reply["error"] or ["", "", ""]), report)


class Ranks:
    """A cluster made of the given processes."""

    def __init__(self, processes, transport, plain=False, reroute=None, apart=False):
        """`reroute(rank, peer)` may change where `rank` dials that peer.

        Ranks that are `apart` each have a loopback address of their own, as if on a network.
        """
        self.processes = list(processes)
        self.transport, self.plain, self.size = transport, plain, len(self.processes)
        self._reroute = reroute or (lambda rank, peer: peer)
        listener = socket.create_server(("127.0.0.1", 0))
        self._port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            "127.0.0.1",
            self._port,
            is_master=True,
            use_libuv=False,
            master_listen_fd=listener.detach(),
        )
        opening = [
            at.ask("open", rank, self.size, self._port, f"127.0.0.{rank + 2 if apart else 1}")
            for rank, at in enumerate(processes)
        ]
        self.peers = [future.result(PATIENCE) for future in opening]
        assert not any(self.connect())
        if transport:
            self.form()

    def __getitem__(self, rank):
        return self.processes[rank]

    def everywhere(self, method, *arguments):
        asked = [process.ask(method, *arguments) for process in self.processes if process.alive]
        return [future.result(PATIENCE) for future in asked]

    def connect(self):
        present = [peer for peer in self.peers if self[peer["rank"]].alive]
        asked = [
            process.ask("connect", [self._reroute(rank, peer) for peer in present], 20)
            for rank, process in enumerate(self.processes)
            if process.alive
        ]
        return [future.result(PATIENCE) for future in asked]

    def form(self):
        self.everywhere("form", self.transport, f"generation-{next(_numbers)}", self.plain)

    def replace(self, rank, process):
        self.processes[rank] = process
        self.peers[rank] = process.call("open", rank, self.size, self._port)
        self.connect()
        self.form()

    def start(self, code, ranks=None, capture=False):
        """Returns a future for each rank, to pass to `ending`. The cell is always "cell 7"."""
        cell = Cell(next(_numbers), 7, tuple(ranks or range(self.size)), capture)
        code = textwrap.dedent(code).lstrip("\n")
        return [self[rank].ask("cell", code, cell) for rank in cell.ranks]

    def attempt(self, code, ranks=None, capture=False):
        return [ending(future) for future in self.start(code, ranks, capture)]

    def run(self, code, ranks=None, capture=False):
        """The cell must succeed. Returns each rank's `result`."""
        endings = self.attempt(code, ranks, capture)
        problems = [end.traceback or end.report.error for end in endings]
        assert not any(problems), "\n".join(problems)
        return [end.result for end in endings]

    def wait_until_blocked(self, rank):
        return wait_for(lambda: self[rank].call("waiting"), f"rank {rank} to block")

    def wait_until_moving(self, rank):
        wait_for(lambda: self[rank].call("is_moving"), f"rank {rank} to move data")

    def take_the_store_away(self):
        del self._store

    def timeline(self, rank):
        return msgspec.convert(self[rank].call("timeline"), Timeline)

    def sums_are_right(self):
        """Both ways in which data travels: inside the check, and through the transport."""
        results = self.run("""
            small, large = torch.full((2,), rank + 1.0), torch.full((100_000,), rank + 1.0)
            dist.all_reduce(small)
            dist.all_reduce(large)
            result = torch.cat([small, large]).unique().tolist()
        """)
        return results == [[self.size * (self.size + 1) / 2]] * self.size
