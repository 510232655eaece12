"""One share as the notebook keeps it: rounds of visits to the machines' copies."""

import os
import sys
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member, MemberId
from nbdist.cluster.working_folders import works_in
from nbdist.errors import NbdistError, describe
from nbdist.features.share import messages as m
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.head_start import HeadStart
from nbdist.features.share.ledger import ledger_file
from nbdist.features.share.replica import Replica
from nbdist.features.share.rule import Rename
from nbdist.features.share.syncing import OneWaySync
from nbdist.ranks import name_with_hosts
from nbdist.transfer.channel import BlockingChannel, RequestChannel
from nbdist.wording import first_few

_PASSES = 4  # Each spreads what the receivers themselves changed in the one before.

# By path from the working folder: the place on the laptop, and the digest.
Modules = Mapping[str, tuple[Path, bytes | None]]


@dataclass
class _Participant:
    """A copy, for the length of a round."""

    who: str
    channel: RequestChannel
    state: m.State
    member: Member | None = None  # None for the laptop's.


@dataclass
class Round:
    """What a round is to do, and what came of it."""

    machines: list[Member]  # One for each working folder in reach.
    scanned: Collection[MemberId | None]  # Those that may have news. None is the laptop.
    updated: Collection[MemberId]  # Those that are given news. The others are amid a cell.
    on_progress: Callable[[int, int], object] = lambda done, total: None
    at_rest: bool = False  # No cell runs or waits.
    renames: list[Rename] = field(default_factory=list)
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
        self._replica: Replica | None = None
        self._sites: dict[MemberId, m.Site] = {}
        self._states: dict[MemberId, m.State] = {}
        self._heard: dict[tuple[str, str], int] = {}  # Serials, by source and target.
        self._withheld: set[str] = set()  # What ranks changed and the laptop does not take.
        self._listed = -1

    def site_of(self, member: Member) -> m.Site | None:
        if self._replica and self._is_laptops(member):
            return self._replica.copy.site
        return self._sites.get(member.id)

    def close(self) -> None:
        if self._replica:
            self._replica.close()

    def visit(self, visit: Round) -> None:
        try:
            with ExitStack() as ending:
                laptop, machines = self._scan(visit, ending)
                visit.renames = [it for each in (laptop, *machines) for it in each.state.renames]
                for _ in range(_PASSES):
                    visit.has_news = False
                    self._pass(visit, laptop, machines)
                    if not visit.has_news:
                        break
                    for participant in machines:
                        participant.state.serial = sys.maxsize  # Unknown, until its next scan.
            self._take_stock()
        except (NbdistError, OSError) as error:
            visit.failures[None] = describe(error)
        finally:
            if self._replica:
                self._replica.receiver.close()

    def _is_laptops(self, member: Member) -> bool:
        first = self._host.folder
        return works_in(member, first) and Path(os.path.realpath(first / self.name)) == self.folder

    def _pulse(self) -> None:
        if self.ended or self._host.closed:
            raise NbdistError("The share has ended.")

    def _open(self) -> Replica:
        if self._replica is None or self._replica.copy.site.without != self.without:
            self.close()
            site = m.Site(self.name, str(self.folder), str(ledger_file(self.folder)), self.without)
            self._replica, replica = None, Replica(Copy(site), self._pulse, guarded=True)
            replica.copy.open(self._pulse, laptop=True, trusted=True)
            replica.receiver.sweep()
            self._replica = replica
        return self._replica

    def _open_on(self, member: Member, laptop: Copy) -> bool:
        """Whether it had to."""
        known, without = self._sites.get(member.id), laptop.site.without
        if known and known.without == without:
            return False
        resumed, ours = bool(known or member.hello.held), works_in(member, self._host.folder)
        request = m.Open(self.name, laptop.ledger.copy, without, resumed, ours)
        self._sites[member.id] = self._messenger.ask_agent(member, request)
        return True

    def _scan(self, visit: Round, ending: ExitStack) -> tuple[_Participant, list[_Participant]]:
        replica, scans, participants = self._open(), {}, []
        members = [it for it in visit.machines if not self._is_laptops(it)]
        for member in members:
            try:
                opened = self._open_on(member, replica.copy)
            except NbdistError as error:
                visit.failures[member.id] = str(error)
                continue
            if opened or member.id in visit.scanned or member.id not in self._states:
                request = m.Scan(self.name, member.id not in visit.updated, visit.at_rest)
                scans[member.id] = self._messenger.call_agent(member, request)
        own = [it.id for it in visit.machines if self._is_laptops(it)]
        if None in visit.scanned or any(it in visit.scanned and it in visit.updated for it in own):
            targets = [
                it for it in members if it.id in visit.updated and it.id not in visit.failures
            ]
            if targets:
                head_start = HeadStart(self.name, self._messenger.to_agent(targets[0]), ending)
                replica.copy.while_hashing = head_start.while_hashing
            try:
                amid_writes = any(it not in visit.updated for it in own)
                state = replica(m.Scan(self.name, amid_writes, visit.at_rest))
            finally:
                replica.copy.while_hashing = None
        else:  # Whatever arrives is checked against the disk all the same.
            ledger = replica.copy.ledger
            state = m.State(ledger.copy, ledger.serial, [], replica.copy.renames())
        laptop = _Participant("the laptop", BlockingChannel(replica), state)
        visit.notes += laptop.state.notes
        for member in members:
            try:
                if scan := scans.get(member.id):
                    (self._states[member.id],) = self._messenger.gather(
                        {member.ranks[0]: scan}
                    ).values()
            except NbdistError as error:
                visit.failures[member.id] = str(error)
            if member.id not in visit.failures:
                who = name_with_hosts(member.ranks, dict.fromkeys(member.ranks, member.host.name))
                state = self._states[member.id]
                visit.notes += [f"{who}: {note}" for note in state.notes]
                state.notes = []
                participants.append(
                    _Participant(who, self._messenger.to_agent(member), state, member)
                )
        return laptop, participants

    def _pass(self, visit: Round, laptop: _Participant, machines: list[_Participant]) -> None:
        for machine in machines:
            visit.fetched += self._sync(visit, machine, laptop)
        laptop.state.serial = self._open().copy.ledger.serial
        for machine in machines:
            if machine.member and machine.member.id in visit.updated:
                visit.sent += self._sync(visit, laptop, machine)
                # What the laptop may not or cannot hold goes straight from one machine to another.
                is_lacking = self._withheld or visit.laptop_lags
                if is_lacking and not works_in(machine.member, self._host.folder):
                    for other in machines:
                        self._sync(visit, other, machine)

    def _sync(self, visit: Round, source: _Participant, target: _Participant) -> int:
        pair = source.state.copy, target.state.copy
        members = [it.member.id for it in (target, source) if it.member]
        since = self._heard.get(pair, 0)
        if source is target or since >= source.state.serial or visit.failures.keys() & members:
            return 0

        def on_progress(done: int, total: int) -> None:
            self._pulse()
            visit.on_progress(done, total)

        sync = OneWaySync(
            self.name,
            source.channel,
            target.channel,
            on_progress=on_progress,
            renames=visit.renames,
        )
        try:
            self._heard[pair] = sync.run(since)
        except NbdistError as error:
            visit.failures[members[0]] = str(error)
        visit.has_news |= sync.has_news
        visit.laptop_lags |= target.member is None and bool(sync.problems or sync.waits)
        visit.notes += [f"On {target.who}: {note}" for note in sync.notes]
        visit.problems += [f"On {target.who}: {it}" for it in list(sync.problems.values())[:3]]
        files = [it for it in sync.refused if it not in self._withheld and it[-1] != "/"]
        self._withheld.update(sync.refused)
        if files:
            shown = first_few(list(map(self._open().copy.shown, files)))
            visit.notes.append(
                f"{source.who} changed {shown}, but a share changes no module, notebook or hidden "
                "file on the laptop. %dist_download fetches one."
            )
        return sync.changed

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
