"""Handing the checkpoints in the outbox to the notebook."""

import hashlib
import os
from pathlib import Path

from nbdist.agent.agent_host import AgentHost
from nbdist.disk import copying
from nbdist.features.checkpoints import messages as m
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.protocol.chunks import Entry
from nbdist.transfer.ends import Source


def install(host: AgentHost, outbox: Outbox) -> None:
    host.rank_environment |= outbox.as_environment()
    _Checkpoints(host, outbox)


class _CheckpointSource(Source):
    """A checkpoint and then its digest. Each read goes on where the last one ended."""

    def __init__(self, outbox: Outbox, file: Path) -> None:
        self._outbox, self._file = outbox, file
        # Held open, so that it gets through however fast newer ones are saved.
        self._stream = file.open("rb")
        self.size = os.fstat(self._stream.fileno()).st_size
        self._sent, self._beyond = hashlib.sha256(), 0

    def read(self, offset: int, size: int) -> memoryview:
        self._sent.update(data := self._stream.read(size))
        if missing := size - len(data):
            data += self._sent.digest()[self._beyond :][:missing]
            self._beyond += missing
        return memoryview(data)

    def close(self) -> None:
        self._stream.close()
        self._outbox.remove_if_unwanted(self._file)

    def remove(self) -> None:
        self._stream.close()
        self._outbox.remove_with_older(self._file)


class _Checkpoints:
    def __init__(self, host: AgentHost, outbox: Outbox) -> None:
        self._outbox, self._transfers = outbox, host.transfers
        self._aside = host.own_thread("checkpoints")
        host.serve(m.ListCheckpoints, self._list, self._aside)
        host.serve(m.OpenCheckpoint, self._open, self._aside)
        host.serve(m.OpenUnfinished, self._open_unfinished, self._aside)
        host.serve(m.RemoveCheckpoint, self._remove, self._aside)

    def _list(self, _: m.ListCheckpoints) -> list[str]:
        self._outbox.sweep()
        return list(dict.fromkeys(ticket.name for ticket in self._outbox.waiting().values()))

    def _open(self, request: m.OpenCheckpoint) -> m.Checkpoint | None:
        while True:
            waiting = self._outbox.waiting()
            named = [file for file, ticket in waiting.items() if ticket.name == request.name]
            if not named:
                return None
            file = named[-1]
            with copying.explained("read", file):
                try:
                    source = _CheckpointSource(self._outbox, file)
                except FileNotFoundError:  # A rank has just replaced it.
                    self._outbox.remove(file)
                    continue
                self._transfers.open(request.transfer, source, self._aside)
            return m.Checkpoint(Entry(request.name, source.size, b""), waiting[file].saved)

    def _open_unfinished(self, request: m.OpenUnfinished) -> None:
        file = self._outbox.folder / Path(request.file).name
        with copying.explained("read", file):
            source = _CheckpointSource(self._outbox, file)
        self._transfers.open(request.transfer, source, self._aside)

    def _remove(self, request: m.RemoveCheckpoint) -> None:
        self._transfers.get(request.transfer, _CheckpointSource).remove()
