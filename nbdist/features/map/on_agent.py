"""Taking in a map's tasks, and handing out its results, also when the ranks are busy or dead."""

import contextlib

from nbdist.agent.agent_host import AgentHost
from nbdist.disk.copying import explained
from nbdist.features.map import folders
from nbdist.features.map import messages as m
from nbdist.transfer.ends import Source
from nbdist.transfer.files import FileSink


def install(host: AgentHost) -> None:
    aside = host.own_thread("maps")

    def expect(request: m.ExpectTasks) -> None:
        folder = folders.folder_of(request.sweep)
        folders.remove_tasks(folder, keep=request.file.path)  # On the laptop, that is the source.
        host.transfers.open(request.transfer, FileSink(folder, [request.file]), aside)

    host.serve(m.ExpectTasks, expect, aside)
    host.serve(m.ListResults, _list, aside)
    host.serve(m.OpenResults, lambda it: host.transfers.open(it.transfer, _Tail(it), aside))
    host.serve(m.RemoveTasks, _remove_tasks, aside)
    host.serve(m.RemoveSweep, lambda it: folders.remove(it.sweep), aside)


def _list(request: m.ListResults) -> dict[str, dict[str, int]]:
    sweeps = folders.sweeps_of(request.laptop)
    return {sweep: folders.result_sizes(folders.folder_of(sweep)) for sweep in sweeps}


def _remove_tasks(request: m.RemoveTasks) -> None:
    with contextlib.suppress(OSError):
        (folders.folder_of(request.sweep) / folders.tasks_name(request.round)).unlink()


class _Tail(Source):
    def __init__(self, request: m.OpenResults) -> None:
        folders.round_and_rank(request.name)  # Refuses any other name.
        self._path, self._start = folders.folder_of(request.sweep) / request.name, request.start

    def read(self, offset: int, size: int) -> memoryview:
        with explained("read", self._path), open(self._path, "rb") as file:
            file.seek(self._start + offset)
            return memoryview(file.read(size))
