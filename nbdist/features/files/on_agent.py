"""The agent's part in uploads, downloads and checkpoints. It never unpickles what it moves."""

import os
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO, NamedTuple

from nbdist.disk import copying
from nbdist.errors import NbdistError
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.net.loop import Loop
from nbdist.net.switchboard import Caller, Switchboard
from nbdist.protocol import transfers as t


def install(loop: Loop, board: Switchboard, outbox: Outbox) -> None:
    # Once a block this large has been freed, glibc reuses the memory of relayed chunks, instead
    # of returning it to the system and faulting it in again for each.
    bytes(8 * t.CHUNK_BYTES)
    _Files(board, Path.cwd())
    _Checkpoints(board, outbox)


def _own_thread(name: str) -> Callable[[Callable[[], None]], None]:
    """Runs tasks in order, off the loop. Unlike an executor's, it never delays Ctrl-C."""
    tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()

    def serve() -> None:
        while True:
            tasks.get()()

    threading.Thread(target=serve, name=name, daemon=True).start()
    return tasks.put


class _Files:
    def __init__(self, board: Switchboard, folder: Path) -> None:
        self._folder, self._inbox = folder, copying.Inbox(folder)
        self._dropped: float = 0  # Transfers up to this one have ended.
        self._aside = _own_thread("nbdist-files")
        board.serve(t.ListFiles, self._list, self._aside)
        board.serve(t.CompareFiles, self._compare, self._aside)
        board.serve(t.WriteFile, self._write, self._aside)
        board.serve(
            t.ReadFile, lambda it: copying.read_chunk(folder, it.entry, it.offset), self._aside
        )
        board.on(t.DropFiles, self._drop)
        board.on(t.ResetFiles, self._reset)

    def _check(self, transfer: int) -> None:
        if transfer <= self._dropped:
            raise NbdistError("The transfer was stopped.")

    def _list(self, request: t.ListFiles) -> t.Listing:
        from nbdist.disk.listing import list_files  # Most agents never need pathspec.

        return list_files(self._folder, [request.path], partial(self._check, request.transfer))

    def _compare(self, request: t.CompareFiles) -> list[t.Entry]:
        pulse = partial(self._check, request.transfer)
        return [it for it in request.entries if not copying.is_current(self._folder, it, pulse)]

    def _write(self, chunk: t.WriteFile) -> None:
        self._check(chunk.transfer)
        self._inbox.write(chunk.entry, chunk.offset, chunk.data)

    def _drop(self, drop: t.DropFiles, _: Caller) -> None:
        self._dropped = drop.transfer
        self._aside(self._inbox.close)

    def _reset(self, *_: object) -> None:
        def start_afresh() -> None:
            self._inbox.close()
            self._dropped = 0

        self._dropped = float("inf")
        self._aside(start_afresh)


class _Sending(NamedTuple):
    stream: BinaryIO  # Held open, so that it gets through however fast newer ones are saved.
    file: Path
    older: list[Path]


class _Checkpoints:
    def __init__(self, board: Switchboard, outbox: Outbox) -> None:
        self._outbox = outbox
        self._sending: _Sending | None = None
        aside = _own_thread("nbdist-checkpoints")
        board.serve(t.ListCheckpoints, self._list, aside)
        board.serve(t.OpenCheckpoint, self._open, aside)
        board.serve(t.ReadCheckpoint, self._read, aside)
        board.serve(t.CloseCheckpoint, lambda it: self._close(it.delivered), aside)

    def _list(self, _: t.ListCheckpoints) -> list[str]:
        self._close(delivered=False)
        self._outbox.sweep()
        return list(dict.fromkeys(ticket.name for ticket in self._outbox.waiting().values()))

    def _open(self, request: t.OpenCheckpoint) -> t.Checkpoint | None:
        self._close(delivered=False)
        while True:
            waiting = self._outbox.waiting()
            named = [file for file, ticket in waiting.items() if ticket.name == request.name]
            if not named:
                return None
            *older, file = named
            with copying.explained("read", file):
                try:
                    stream = file.open("rb")
                except FileNotFoundError:  # A rank has just replaced it.
                    self._outbox.remove(file)
                    continue
                self._sending = _Sending(stream, file, older)
                size = os.fstat(stream.fileno()).st_size
                entry = t.Entry(request.name, size, copying.hash_stream(stream, size))
            return t.Checkpoint(entry, waiting[file].saved)

    def _read(self, request: t.ReadCheckpoint) -> bytes:
        if self._sending is None:
            raise NbdistError("No checkpoint is open.")
        self._sending.stream.seek(request.offset)
        return self._sending.stream.read(t.CHUNK_BYTES)

    def _close(self, delivered: bool) -> None:
        if self._sending:
            (stream, file, older), self._sending = self._sending, None
            stream.close()
            for each in [*older, file] if delivered else []:
                self._outbox.remove(each)
            self._outbox.remove_if_replaced(file)
