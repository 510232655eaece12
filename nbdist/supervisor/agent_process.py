"""One notebook's agent, as its supervisor sees it."""

import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import msgspec

from nbdist.agent.finding_notebook import NotebookAddress
from nbdist.machine import own_package
from nbdist.machine.processes import ProcessTree, python_running
from nbdist.protocol.supervision import (
    AGENT_MAIN,
    AgentLaunch,
    AgentNews,
    AgentState,
    Order,
    Report,
    StopAgent,
)

_decoder = msgspec.json.Decoder(Report)


class AgentProcess:
    def __init__(self, notebook: NotebookAddress) -> None:
        self.notebook = notebook
        self.state: AgentState | None = None  # Until it is up.
        self.root = own_package.ROOT  # Where its nbdist is.
        self.early_output = ""  # Why it did not come up, if it did not.
        self._orders: SimpleQueue[Order | None] = SimpleQueue()
        self._tree: ProcessTree | None = None

    def is_for(self, key: bytes, port: int) -> bool:
        return (self.notebook.key, self.notebook.port) == (key, port)

    def tell(self, order: Order) -> None:
        """Never blocks, even if the agent is frozen."""
        self._orders.put(order)

    def stop(self, seconds: float) -> None:
        """Ending by itself, it tells its notebook at once that its ranks are gone."""
        self.tell(StopAgent())
        if tree := self._tree:
            try:
                tree.process.wait(seconds)
            except subprocess.TimeoutExpired:
                tree.process.kill()

    def run(self, root: Path, launch: AgentLaunch, on_report: Callable[[Report], None]) -> int:
        """Until it ends. Gives its exit status."""
        self.root, self.early_output, self._orders = root, "", SimpleQueue()
        self.tell(launch)
        env = os.environ | {"PYTHONIOENCODING": "utf-8"}
        if root != own_package.ROOT:  # For the ranks and their children too.
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(root), env.get("PYTHONPATH")]))
        self._tree = tree = ProcessTree(
            python_running(AGENT_MAIN, root),
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        threading.Thread(target=_write, args=[tree.process, self._orders], daemon=True).start()
        try:
            assert tree.process.stdout
            with tree.process.stdout as lines:
                for line in lines:
                    self._read(line, on_report)
            return tree.process.wait()
        finally:
            tree.end()
            self._orders.put(None)

    def _read(self, line: bytes, on_report: Callable[[Report], None]) -> None:
        try:
            report = _decoder.decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError):  # Such as a traceback.
            text = line.decode(errors="replace").rstrip()
            if self.state:
                on_report(AgentNews(text))
            else:
                self.early_output += f"{text}\n"
            return
        if isinstance(report, AgentState):
            self.state = report
        on_report(report)


def _write(process: "subprocess.Popen[bytes]", orders: SimpleQueue[Order | None]) -> None:
    assert process.stdin
    with suppress(OSError), process.stdin as pipe:
        while order := orders.get():
            pipe.write(msgspec.json.encode(order) + b"\n")
            pipe.flush()
