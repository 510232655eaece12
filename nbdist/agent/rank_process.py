"""One rank's process, as its agent sees it."""

import codecs
import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import psutil

from nbdist.machine.processes import (
    ProcessTree,
    describe_exit,
    python_running,
    raise_descriptor_limit,
)
from nbdist.net.loop import Loop, Task
from nbdist.protocol.launch import Launch
from nbdist.protocol.messages import Died, Load
from nbdist.protocol.reports import Cell

_STREAMS = ("stdout", "stderr")
_LAST_OUTPUT_CHARS = 3000
_CELL_FRAME = re.compile(r'"<ipython-input-([0-9]+)-\w+>", line ([0-9]+)')


def split_markers(data: bytes, marker: bytes) -> tuple[bytes, int, bytes]:
    """The output without its markers, their number, and an ending that may begin another."""
    count = data.count(marker)
    data = data.replace(marker, b"")
    start = data.rfind(marker[:1], -len(marker))
    if start >= 0 and marker.startswith(data[start:]):
        return data[:start], count, data[start:]
    return data, count, b""


class RankProcess:
    """Its callbacks run on the loop. Native output is read here, where a crash cannot lose it."""

    def __init__(
        self,
        loop: Loop,
        launch: Launch,
        env: dict[str, str],
        on_text: Callable[["RankProcess", str, str, Task], None],
        on_death: Callable[["RankProcess", Died], None],
    ) -> None:
        self.launch, self.env = launch, env
        self.pid = 0  # Known once it is ready. On Windows the process we start is only a launcher.
        self.cell: Cell | None = None  # Its latest.
        self.running = False
        self.errand = ""
        self.broken_cuda = False
        self.used = False  # It may hold variables.
        self.interrupt_seen = True
        self._loop, self._on_text, self._on_death = loop, on_text, on_death
        self._last_output = ""
        self._markers = dict.fromkeys(_STREAMS, 0)
        self._after_markers: list[Task] = []
        descriptor, launch.crash_file = tempfile.mkstemp(prefix="nbdist-crash-")
        os.close(descriptor)
        self._print_file = tempfile.NamedTemporaryFile(prefix="nbdist-print-")  # noqa: SIM115
        launch.print_file = self._print_file.name
        self.printed = b""  # Its PrintBuffer's content, once it has ended.
        self.heard = 0  # How much of that it has sent.
        self._crash_line = ""
        raise_descriptor_limit()  # The agent's own, which the rank inherits.
        self._tree = ProcessTree(
            python_running("nbdist.mains.rank_main"),
            env=env | launch.as_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
        )
        self._readers = [
            _start_thread(self._read, name, getattr(self._tree.process, name)) for name in _STREAMS
        ]
        _start_thread(self._await_exit)

    def begin(self, cell: Cell) -> None:
        self.cell, self.running, self.used = cell, True, True
        self._last_output = ""

    def when_output_is_read(self, task: Callable[[], None]) -> None:
        """Run `task` once all that the rank wrote before its cell ended has been passed on."""
        tasks = self._after_markers = [task]
        self._settle()
        # The markers never come if the cell closed every descriptor.
        self._loop.after(1, lambda: self._settle(force=self._after_markers is tasks))

    def when_end_is_passed_on(self, task: Task) -> None:
        """Native output names no cell, so a queued one must not begin before then."""
        if self._after_markers:
            self._after_markers.append(task)
        else:
            task()

    def signal_if_deaf(self) -> None:
        """Code that holds the GIL starves the rank's own listener, but may still heed a signal."""
        if sys.platform != "win32" and (self.running or self.errand) and not self.interrupt_seen:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._tree.process.pid, signal.SIGINT)

    def load(self) -> Load:
        return Load(self._memory(), errand=self.errand, broken_cuda=self.broken_cuda)

    def _memory(self) -> int:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).memory_info().rss if self.pid else 0
        return 0

    def end(self) -> None:
        self._tree.end()
        with contextlib.suppress(OSError):
            report = Path(self.launch.crash_file)
            if frame := _CELL_FRAME.search(report.read_text(errors="replace")):
                self._crash_line = f" in cell {frame[1]}, line {frame[2]}"
            report.unlink()
        if not self._print_file.closed:
            with contextlib.suppress(OSError), self._print_file:
                self.printed = self._print_file.read()

    def _settle(self, force: bool = False) -> None:
        if self._after_markers and (force or all(self._markers.values())):
            tasks, self._after_markers = self._after_markers, []
            self._markers = dict.fromkeys(_STREAMS, 0)
            for task in tasks:
                task()

    def _read(self, stream: str, pipe: IO[bytes]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        room = threading.Semaphore(4)  # A flood must wait in the pipe, not in our memory.
        held = b""
        with pipe:
            while data := pipe.read(65536):
                data, markers, held = split_markers(held + data, self.launch.marker)
                text = decoder.decode(data, final=markers > 0)
                room.acquire()
                self._loop.post(partial(self._on_output, stream, text, markers, room))

    def _on_output(self, stream: str, text: str, markers: int, room: threading.Semaphore) -> None:
        if text:
            self._last_output = (self._last_output + text)[-_LAST_OUTPUT_CHARS:]
            self._on_text(self, stream, text, room.release)
        else:
            room.release()
        self._markers[stream] += markers
        self._settle()

    def _await_exit(self) -> None:
        status = self._tree.process.wait()
        self._loop.post(self.end)  # Its children hold the pipes open.
        for reader in self._readers:
            reader.join(0.3)

        def report() -> None:
            how = describe_exit(status) + self._crash_line
            self._on_death(self, Died(how, self._last_output, crashed=True))

        self._loop.post(report)


def _start_thread(work: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread
