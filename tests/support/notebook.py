"""A real notebook kernel, driven and read the way Jupyter does it."""

import os
import queue
import re
import subprocess
import sys
import tempfile
import time
from collections import deque
from pathlib import Path

from jupyter_client import BlockingKernelClient
from jupyter_client.connect import write_connection_file

from nbdist.net.loop import BUG_NOTICE
from tests.support.waiting import HANG_SECONDS, START_SECONDS, wait_for

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_STARTS_RANKS = re.compile(r"%dist_(init|restart)|Cluster\(")
_AWAITS_A_START = re.compile(r"… waiting for .* to start\.")


class Cell:
    """A cell's outputs as they stand, with later updates applied."""

    def __init__(self, notebook, code=""):
        self._starts_ranks = bool(_STARTS_RANKS.search(code))
        self.outputs = []  # Each a dict of MIME types.
        self.error = None  # The exception's name.
        self.traceback = ""
        self.messages = 0
        self.done = False
        self._notebook = notebook
        self._open_line = None  # Its stream, and the number of outputs up to it.

    def add_stream(self, name, text):
        """The kernel flushes on a timer, which may fall in the middle of a print."""
        if self._open_line == (name, len(self.outputs)):
            text = self.outputs.pop()["text/plain"] + text
        self.outputs.append({"text/plain": text.removesuffix("\n")})
        self._open_line = None if text.endswith("\n") else (name, len(self.outputs))

    @property
    def text(self):
        # A wait's note, which only a slow moment brings, leaves an empty output behind.
        shown = filter(None, (each.get("text/plain") for each in self.outputs))
        return _COLOURS.sub("", "\n".join(shown))

    @property
    def patience(self):
        """Longer for a cell that starts ranks, or has had to wait for a replacement."""
        self._starts_ranks |= bool(_AWAITS_A_START.search(self.text))
        return max(self._notebook.patience, START_SECONDS if self._starts_ranks else 0)

    @property
    def lines(self):
        return self.text.splitlines()

    def wait(self, timeout=None):
        self._notebook.pump_until(lambda: self.done, "the cell to end", timeout, self)
        return self

    def wait_for_text(self, pattern, timeout=None):
        def found():
            match = re.search(pattern, self.text)
            assert match or not self.error, f"Failed before {pattern!r}:\n{self.traceback}"
            return match

        return self._notebook.pump_until(found, f"{pattern!r}", timeout, self)

    def stop(self):
        self._notebook.interrupt()
        return self.wait()

    def settle(self):
        """After Stop, wait for ranks that a busy machine kept from stopping in time.

        Returns all that the user read. A rank that really will not stop fails the test.
        """
        if "will not stop" not in self.wait().traceback:
            return self.traceback
        return f"{self.traceback}\n{self._notebook.run('%dist_wait').text}"


class Notebook:
    def __init__(self, folder, host=None, env=None, python=sys.executable, load=True):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.patience = HANG_SECONDS
        self.answers = []  # What the user types at the next prompts.
        self.prompts = []
        self.comm_messages = []
        self.messages = deque(maxlen=200)  # The latest, of every kind.
        self._host, self._python, self._load = host, python, load
        self._env = {"NBDIST_HOME": str(self.folder / ".nbdist")} | (env or {})
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self._cells, self._displays = {}, {}
        self._runtime = tempfile.TemporaryDirectory()
        folder = Path(self._runtime.name)
        # Unix sockets cross network namespaces, and cannot lose a race for a port.
        where = {"transport": "ipc", "ip": str(folder / "k")} if os.name == "posix" else {}
        file, _ = write_connection_file(str(folder / "kernel.json"), key=b"test", **where)
        command = [self._python, "-m", "ipykernel_launcher", "-f", file]
        env = os.environ | {"IPYTHONDIR": str(folder)} | self._env
        env.pop("PYTEST_CURRENT_TEST", None)
        options = {}
        if os.name == "nt":
            from jupyter_client.win_interrupt import create_interrupt_event

            self._interrupt_event = create_interrupt_event()
            env["JPY_INTERRUPT_EVENT"] = str(self._interrupt_event)
            options["close_fds"] = False
        self.process = subprocess.Popen(
            self._host.command(command) if self._host else command,
            cwd=self.folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            **options,
        )
        self.client = BlockingKernelClient(connection_file=file)
        self.client.load_connection_file()
        self.client.start_channels(hb=False)
        wait_for(self._is_listening, "the kernel to start", START_SECONDS)
        if self._load:
            self.run("%load_ext nbdist")

    def _is_listening(self):
        self.client.kernel_info()
        try:
            return self.client.get_iopub_msg(timeout=0.2)
        except queue.Empty:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.stop_channels()
        self._runtime.cleanup()

    def restart(self, env=None):
        self.kill()
        self._env |= env or {}
        self.start()

    def interrupt(self):
        if os.name == "nt":
            from jupyter_client.win_interrupt import send_interrupt

            send_interrupt(self._interrupt_event)
        else:
            self.process.send_signal(2)

    def begin(self, code, **options):
        cell = Cell(self, code)
        self._cells[self.client.execute(code, stop_on_error=False, **options)] = cell
        return cell

    def run(self, code, timeout=None):
        """Run a cell that must succeed."""
        cell = self.begin(code).wait(timeout)
        assert cell.error is None, f"{cell.text}\n{cell.traceback}"
        assert BUG_NOTICE not in cell.text, cell.text
        return cell

    def fail(self, code, error="RemoteError"):
        """Run a cell that must fail. Returns what the user reads."""
        cell = self.begin(code).wait()
        assert cell.error == error, f"{cell.error}: {cell.text}\n{cell.traceback}"
        return cell.traceback

    def on_ranks(self, code, flags=""):
        return self.run(f"%%distributed {flags}\n{code}")

    def pump_until(self, predicate, what, timeout=None, cell=None):
        began = time.monotonic()
        while not (value := predicate()):
            if time.monotonic() - began > (timeout or (cell or self).patience):
                shown = f" It shows:\n{cell.text[-2000:]}" if cell else ""
                raise AssertionError(f"Waited in vain for {what}.{shown}")
            assert self.process.poll() is None, "The kernel died."
            self._pump()
        return value

    def _pump(self):
        if self.answers and self.client.stdin_channel.msg_ready():
            self.prompts.append(self.client.get_stdin_msg()["content"]["prompt"])
            self.client.input(self.answers.pop(0))
        try:
            message = self.client.get_iopub_msg(timeout=0.02)
        except queue.Empty:
            while self.client.shell_channel.msg_ready():
                self.client.get_shell_msg()
            return
        kind, content = message["msg_type"], message["content"]
        cell = self._cells.get(message["parent_header"].get("msg_id")) or Cell(self)
        cell.messages += 1
        self.messages.append(message)
        display_id = content.get("transient", {}).get("display_id")
        if kind == "update_display_data":
            self._displays.get(display_id, {}).clear()
            self._displays.get(display_id, {}).update(content["data"])
        elif kind in ("display_data", "execute_result"):
            cell.outputs.append(content["data"])
            self._displays[display_id] = content["data"]
        elif kind == "stream":
            cell.add_stream(content["name"], content["text"])
        elif kind == "error":
            cell.error = content["ename"]
            cell.traceback = _COLOURS.sub("", "\n".join(content["traceback"]))
        elif kind == "status":
            cell.done |= content["execution_state"] == "idle"
        elif kind.startswith("comm_"):
            self.comm_messages.append(message)
