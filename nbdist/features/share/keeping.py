"""One share as the notebook keeps it: rounds of visits to the machines' copies."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nbdist.cluster.attendance import Member, MemberId
from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.working_folders import works_in
from nbdist.errors import NbdistError, describe
from nbdist.features.share import messages as m
from nbdist.features.share.carrying import Carriage, Desk, Side
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.ledger import ledger_file
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.protocol.encoding import Request
from nbdist.ranks import name_with_hosts
from nbdist.wording import first_few

_PASSES = 4  # Each spreads what the receivers themselves changed in the one before.

# By path from the working folder: the place on the laptop, and the digest.
Modules = Mapping[str, tuple[Path, bytes | None]]


@dataclass
class _Stop:
    """A copy, for the length of a round."""

    who: str
    side: Side
    state: m.State
    member: Member | None = None  # None for the laptop's.


@dataclass
class Round:
    """What a round is to do, and what came of it."""

    machines: list[Member]  # One for each working folder in reach.
    scanned: Collection[MemberId | None]  # Those that may have news. None is the laptop.
    updated: Collection[MemberId]  # Those that are given news. The others are amid a cell.
    on_progress: Callable[[int, int], object] = lambda done, total: None
    sent: int = 0
    fetched: int = 0
    has_news: bool = False  # A receiver made changes of its own in this pass.
    laptop_lags: bool = False  # It could not take all that the machines have.
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # Said again until they are mended.
    failures: dict[MemberId | None, str] = field(default_factory=dict)  # Copies that were missed.


class Share:
    """Only one thread visits."""

    def __init__(self, host: ClusterHost, name: str, folder: Path) -> None:
        self.name, self.folder, self.files = name, folder, 0
        self.modules: Modules = {}
        self.ended = False
        self.without: tuple[str, ...] = ()  # The next round takes it up.
        self._host, self._messenger = host, host.messenger
        self._desk: Desk | None = None
        self._sites: dict[MemberId, m.Site] = {}
        self._states: dict[MemberId, m.State] = {}
        self._heard: dict[tuple[str, str], int] = {}  # Serials, by source and target.
        self._withheld: set[str] = set()  # What ranks changed and the laptop does not take.
        self._listed = -1

    def site_of(self, member: Member) -> m.Site | None:
        if self._desk and self._is_laptops(member):
            return self._desk.copy.site
        return self._sites.get(member.id)

    def close(self) -> None:
        if self._desk:
            self._desk.close()

    def visit(self, trip: Round) -> None:
        try:
            laptop, machines = self._scan(trip)
            for _ in range(_PASSES):
                trip.has_news = False
                self._pass(trip, laptop, machines)
                if not trip.has_news:
                    break
                for stop in machines:
                    stop.state.serial = sys.maxsize  # Unknown, until its next scan.
            self._take_stock()
        except (NbdistError, OSError) as error:
            trip.failures[None] = describe(error)
        finally:
            if self._desk:
                self._desk.receiver.close()

    def _is_laptops(self, member: Member) -> bool:
        first = self._host.folder
        return works_in(member, first) and Path(os.path.realpath(first / self.name)) == self.folder

    def _pulse(self) -> None:
        if self.ended or self._host.closed:
            raise NbdistError("The share has ended.")

    def _open(self) -> Desk:
        if self._desk is None or self._desk.copy.site.without != self.without:
            self.close()
            site = m.Site(self.name, str(self.folder), str(ledger_file(self.folder)), self.without)
            self._desk, desk = None, Desk(Copy(site), self._pulse, guarded=True)
            desk.copy.open(self._pulse, laptop=True, trusted=True)
            desk.receiver.sweep()
            self._desk = desk
        return self._desk

    def _open_on(self, member: Member, laptop: Copy) -> bool:
        """Whether it had to."""
        known, without = self._sites.get(member.id), laptop.site.without
        if known and known.without == without:
            return False
        resumed, ours = bool(known or member.hello.held), works_in(member, self._host.folder)
        request = m.Open(self.name, laptop.ledger.copy, without, resumed, ours)
        self._sites[member.id] = self._messenger.ask_agent(member, request)
        return True

    def _scan(self, trip: Round) -> tuple[_Stop, list[_Stop]]:
        desk, scans, stops = self._open(), {}, []
        members = [it for it in trip.machines if not self._is_laptops(it)]
        for member in members:
            try:
                opened = self._open_on(member, desk.copy)
            except NbdistError as error:
                trip.failures[member.id] = str(error)
                continue
            if opened or member.id in trip.scanned or member.id not in self._states:
                request = m.Scan(self.name, amid_writes=member.id not in trip.updated)
                scans[member.id] = self._messenger.call_agent(member, request)
        own = [it.id for it in trip.machines if self._is_laptops(it)]
        if None in trip.scanned or any(it in trip.scanned and it in trip.updated for it in own):
            state = desk(m.Scan(self.name, amid_writes=any(it not in trip.updated for it in own)))
        else:  # Whatever arrives is checked against the disk all the same.
            state = m.State(desk.copy.ledger.copy, desk.copy.ledger.serial, self.files, [])
        laptop = _Stop("the laptop", desk, state)
        trip.notes += laptop.state.notes
        for member in members:
            try:
                if scan := scans.get(member.id):
                    (self._states[member.id],) = self._messenger.gather(
                        {member.ranks[0]: scan}
                    ).values()
            except NbdistError as error:
                trip.failures[member.id] = str(error)
            if member.id not in trip.failures:
                who = name_with_hosts(member.ranks, dict.fromkeys(member.ranks, member.host.name))
                state = self._states[member.id]
                trip.notes += [f"{who}: {note}" for note in state.notes]
                state.notes = []
                stops.append(_Stop(who, partial(self._ask, member), state, member))
        return laptop, stops

    def _ask(self, member: Member, request: Request[Any]) -> Any:
        self._pulse()
        return self._messenger.ask_agent(member, request)

    def _pass(self, trip: Round, laptop: _Stop, machines: list[_Stop]) -> None:
        for machine in machines:
            trip.fetched += self._carry(trip, machine, laptop)
        laptop.state.serial = self._open().copy.ledger.serial
        for machine in machines:
            if machine.member and machine.member.id in trip.updated:
                trip.sent += self._carry(trip, laptop, machine)
                # What the laptop may not or cannot hold goes straight from one machine to another.
                is_lacking = self._withheld or trip.laptop_lags
                if is_lacking and not works_in(machine.member, self._host.folder):
                    for other in machines:
                        self._carry(trip, other, machine)

    def _carry(self, trip: Round, source: _Stop, target: _Stop) -> int:
        pair = source.state.copy, target.state.copy
        members = [it.member.id for it in (target, source) if it.member]
        since = self._heard.get(pair, 0)
        if source is target or since >= source.state.serial or trip.failures.keys() & members:
            return 0
        carriage = Carriage(self.name, source.side, target.side, CHUNK_BYTES, trip.on_progress)
        try:
            self._heard[pair] = carriage.carry(since)
        except NbdistError as error:
            trip.failures[members[0]] = str(error)
        trip.has_news |= carriage.has_news
        trip.laptop_lags |= target.member is None and bool(carriage.problems or carriage.waits)
        trip.notes += [f"On {target.who}: {note}" for note in carriage.notes]
        trip.problems += [f"On {target.who}: {it}" for it in list(carriage.problems.values())[:3]]
        files = [it for it in carriage.refused if it not in self._withheld and it[-1] != "/"]
        self._withheld.update(carriage.refused)
        if files:
            shown = first_few(list(map(self._open().copy.shown, files)))
            trip.notes.append(
                f"{source.who} changed {shown}, but a share changes no module, notebook or hidden "
                "file on the laptop. %dist_download fetches one."
            )
        return carriage.changed

    def _take_stock(self) -> None:
        copy = self._open().copy
        if self._listed != copy.ledger.serial:
            self._listed, files = copy.ledger.serial, copy.ledger.holdings.values()
            self.files = sum(bool(it.stamp) for it in files)
            self.modules = {
                copy.shown(it.version.path): (self.folder / it.path, it.version.digest)
                for it in files
                if it.stamp and it.path.endswith(".py")
            }
