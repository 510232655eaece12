"""Handing the checkpoints in the outbox to the notebook, a chunk at a time."""

import os
from pathlib import Path
from typing import BinaryIO, NamedTuple

from nbdist.agent.agent_host import AgentHost
from nbdist.disk import copying
from nbdist.errors import NbdistError
from nbdist.features.checkpoints import messages as m
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.protocol.chunks import Entry


def install(host: AgentHost, outbox: Outbox) -> None:
    host.rank_environment |= outbox.as_environment()
    _Checkpoints(host, outbox)


class _Sending(NamedTuple):
    stream: BinaryIO  # Held open, so that it gets through however fast newer ones are saved.
    size: int
    file: Path
    older: list[Path]


class _Checkpoints:
    def __init__(self, host: AgentHost, outbox: Outbox) -> None:
        self._outbox = outbox
        self._sending: _Sending | None = None
        aside = host.own_thread("checkpoints")
        host.serve(m.ListCheckpoints, self._list, aside)
        host.serve(m.OpenCheckpoint, self._open, aside)
        host.serve(m.ReadCheckpoint, self._read, aside)
        host.serve(m.CloseCheckpoint, lambda it: self._close(it.delivered), aside)

    def _list(self, _: m.ListCheckpoints) -> list[str]:
        self._close(delivered=False)
        self._outbox.sweep()
        return list(dict.fromkeys(ticket.name for ticket in self._outbox.waiting().values()))

    def _open(self, request: m.OpenCheckpoint) -> m.Checkpoint | None:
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
                size = os.fstat(stream.fileno()).st_size
                self._sending = _Sending(stream, size, file, older)
                entry = Entry(request.name, size, copying.hash_stream(stream, size))
            return m.Checkpoint(entry, waiting[file].saved)

    def _read(self, request: m.ReadCheckpoint) -> memoryview:
        if self._sending is None:
            raise NbdistError("No checkpoint is open.")
        return copying.chunk_at(self._sending.stream, request.offset, self._sending.size)

    def _close(self, delivered: bool) -> None:
        if self._sending:
            (stream, _, file, older), self._sending = self._sending, None
            stream.close()
            for each in [*older, file] if delivered else []:
                self._outbox.remove(each)
            self._outbox.remove_if_replaced(file)
