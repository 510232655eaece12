"""The agent's part in uploads and downloads. It never unpickles what it moves."""

from functools import partial

from nbdist.agent.agent_host import AgentHost
from nbdist.disk import copying
from nbdist.errors import NbdistError
from nbdist.features.files import messages as m
from nbdist.net.switchboard import Caller
from nbdist.protocol.chunks import Entry, Listing


def install(host: AgentHost) -> None:
    _Files(host)


class _Files:
    def __init__(self, host: AgentHost) -> None:
        folder = host.folder
        self._folder, self._inbox = folder, copying.Inbox(folder)
        self._dropped: float = 0  # Transfers up to this one have ended.
        self._aside = host.own_thread("files")
        host.serve(m.ListFiles, self._list, self._aside)
        host.serve(m.CompareFiles, self._compare, self._aside)
        host.serve(m.WriteFile, self._write, self._aside)
        host.serve(
            m.ReadFile, lambda it: copying.read_chunk(folder, it.entry, it.offset), self._aside
        )
        host.on(m.DropFiles, self._drop)
        host.on(m.ResetFiles, self._reset)

    def _check(self, transfer: int) -> None:
        if transfer <= self._dropped:
            raise NbdistError("The transfer was stopped.")

    def _list(self, request: m.ListFiles) -> Listing:
        from nbdist.disk.listing import list_files  # Most agents never need pathspec.

        return list_files(self._folder, [request.path], partial(self._check, request.transfer))

    def _compare(self, request: m.CompareFiles) -> list[Entry]:
        pulse = partial(self._check, request.transfer)
        return [it for it in request.entries if not copying.is_current(self._folder, it, pulse)]

    def _write(self, chunk: m.WriteFile) -> None:
        self._check(chunk.transfer)
        self._inbox.write(chunk.entry, chunk.offset, chunk.data)

    def _drop(self, drop: m.DropFiles, _: Caller) -> None:
        self._dropped = drop.transfer
        self._aside(self._inbox.close)

    def _reset(self, *_: object) -> None:
        def start_afresh() -> None:
            self._inbox.close()
            self._dropped = 0

        self._dropped = float("inf")
        self._aside(start_afresh)
