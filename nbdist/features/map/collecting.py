"""Copying the PCs' files of results to this disk as they grow, on a thread of its own."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from typing import BinaryIO

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member
from nbdist.cluster.roster_events import Admit, Readmit
from nbdist.disk.copying import explained
from nbdist.errors import NbdistError, describe
from nbdist.features.map import folders, records
from nbdist.features.map import messages as m
from nbdist.features.map.sweep import Sweep, has_ticket, this_laptop
from nbdist.net.dispatcher import Caller
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.ends import Sink

_VISIT_SECONDS = 2  # While nobody follows a map.
_POLL_SECONDS = 0.002


class _Appender(Sink):
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def write(self, offset: int, data: memoryview) -> None:
        self._file.write(data)


class Collector:
    """It unpacks nothing, so no code of the user's runs on its thread."""

    def __init__(self, host: ClusterHost, sweeps: Mapping[str, Sweep]) -> None:
        self._host, self._sweeps = host, sweeps
        self._asked = self._answered = 0
        self._problems: dict[str, str] = {}  # By key, from each machine's latest visit.
        self._bell, self._lock = threading.Event(), threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="nbdist-maps", daemon=True)
        for action in (Admit, Readmit):
            host.listen(action, lambda _: self._bell.set())
        host.on_close(self._bell.set)
        host.on(m.GetUntouched, self._tell_untouched)

    def ring(self) -> None:
        with self._lock:
            self._asked += 1
            self._bell.set()
            if self._thread.ident is None:
                self._thread.start()

    def catch_up(self, seconds: float = math.inf) -> bool:
        """Fetch all that the machines in reach have now. False if that takes too long."""
        self.ring()
        asked, deadline = self._asked, time.monotonic() + seconds
        while self._answered < asked and not self._host.closed:
            if time.monotonic() > deadline:
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def obstacles(self, sweep: Sweep) -> list[str]:
        """Why some of its machines may have results that are not here."""
        present = {it.key.hex() for it in self._host.membership.machines if it.present}
        return [
            f"{name} is out of reach" if key not in present else f"{name}: {self._problems[key]}"
            for key, name in sweep.ticket.machines.items()
            if key not in present or self._problems.get(key)
        ]

    def remove_tasks(self, sweep: Sweep) -> None:
        """From the PCs, where an unfinished map would keep them for ever."""
        removal = m.RemoveTasks(sweep.id, sweep.ticket.rounds)
        for member in self._host.membership.machines:
            if member.present and member.key.hex() in sweep.ticket.machines:
                self._host.messenger.send_agent(member, removal)

    def _tell_untouched(self, request: m.GetUntouched, caller: Caller) -> None:
        def find() -> list[int]:
            sweep = self._sweeps[request.sweep]
            self.catch_up()
            if obstacles := self.obstacles(sweep):  # A part of the file would hide the deadly task.
                raise NbdistError(obstacles[0])
            name = folders.results_name(request.round, request.rank)
            return sorted(set(request.hand) - records.begun_tasks(sweep.folder / name))

        threading.Thread(target=caller.answer, args=[find], name="nbdist-maps", daemon=True).start()

    def _serve(self) -> None:
        while not self._host.closed:
            self._bell.clear()
            asked = self._asked
            for member in self._host.membership.machines:
                if member.present and not member.local:  # Local ranks write to this disk.
                    try:
                        self._visit(member)
                        self._problems[member.key.hex()] = ""
                    except Exception as error:
                        self._problems[member.key.hex()] = describe(error).rstrip(".")
            self._answered = asked
            is_expecting = any(it.ticket.reported < 0 for it in list(self._sweeps.values()))
            self._bell.wait(_VISIT_SECONDS if is_expecting else None)

    def _visit(self, member: Member) -> None:
        agent = self._host.messenger.to_agent(member)

        def check_presence(*_: int) -> None:
            now = self._host.membership.members.get(member.id)
            if now is None or not now.present:
                raise NbdistError("it went out of reach")

        for sweep, sizes in agent.ask(m.ListResults(this_laptop()), check_presence).items():
            if not has_ticket(sweep):
                agent.send(m.RemoveSweep(sweep))
            elif sweep in self._sweeps:
                _fetch(agent, sweep, sizes, check_presence)


def _fetch(
    agent: RequestChannel, sweep: str, sizes: Mapping[str, int], pulse: Callable[..., None]
) -> None:
    here = folders.result_sizes(folder := folders.folder_of(sweep))
    for name, stop in sizes.items():
        folders.round_and_rank(name)  # Refuses any other name.
        if (start := here.get(name, 0)) < stop:
            with (
                explained("write", folder / name),
                open(folder / name, "ab") as file,
                new_transfer(agent) as transfer,
            ):
                agent.ask(m.OpenResults(transfer, sweep, name, start), pulse)
                copy(transfer, agent, _Appender(file), stop - start, pulse)
