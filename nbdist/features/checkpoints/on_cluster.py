"""Fetching what `nbdist.save` left in the machines' outboxes, on a thread of its own."""

import contextlib
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Member, MemberId
from nbdist.cluster.roster_events import Admit, Readmit
from nbdist.disk import paths
from nbdist.disk.copying import Draft
from nbdist.errors import NbdistError, describe
from nbdist.features.checkpoints import messages as m
from nbdist.features.checkpoints.outbox import checkpoint_name
from nbdist.machine import whole_files
from nbdist.net.dispatcher import Caller
from nbdist.protocol.chunks import Entry
from nbdist.transfer.channel import BlockingChannel
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.files import FileSink, draft_for
from nbdist.transfer.messages import ReadChunk
from nbdist.wording import progress_line

_STALL_SECONDS = 2  # A save that writes nothing for so long has probably failed.


@dataclass
class _Tally:
    """Of one machine's outbox. A visit fetches all that had been announced when it began."""

    announced: int = 0
    fetched: int = 0
    awaited: dict[int, int] = field(default_factory=dict)  # By slot: its latest announcement.
    problems: dict[str, str] = field(default_factory=dict)  # By name, until that one arrives.


def install(host: ClusterHost) -> None:
    _Collector(host, host.folder)


class _Collector:
    def __init__(self, host: ClusterHost, folder: Path) -> None:
        self._host, self._messenger, self._folder = host, host.messenger, folder
        self._tallies: dict[MemberId, _Tally] = {}
        self._senders: dict[str, MemberId] = {}  # By name: whose checkpoint is here now.
        self._saving: dict[str, tuple[Member, m.Saving]] = {}  # By file: the latest word of it.
        self._progress = ""
        self._bell = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="nbdist-checkpoints", daemon=True)
        host.listen(Admit, lambda it: self._announce(it.member))  # It may hold some from before.
        host.listen(Readmit, lambda _: self._bell.set())
        host.on(m.Saving, self._on_saving)
        host.on(m.Saved, self._on_saved)
        host.on(m.AskArrival, self._on_ask)
        host.on_close(self._close)

    # The I/O thread.

    def _announce(self, member: Member) -> None:
        self._tallies.setdefault(member.id, _Tally()).announced += 1
        self._bell.set()
        if self._thread.ident is None:
            self._thread.start()

    def _on_saving(self, saving: m.Saving, caller: Caller) -> None:
        self._saving[saving.file] = self._host.membership.member_of(caller.rank), saving
        self._bell.set()

    def _on_saved(self, _: m.Saved, caller: Caller) -> None:
        member = self._host.membership.member_of(caller.rank)
        self._announce(member)
        outbox = self._tallies[member.id]
        outbox.awaited[self._host.membership.seats[caller.rank].slot] = outbox.announced

    def _on_ask(self, _: m.AskArrival, caller: Caller) -> None:
        outbox = self._tallies[self._host.membership.member_of(caller.rank).id]
        run = self._host.run_on(caller.rank)
        if outbox.fetched >= outbox.awaited.get(self._host.membership.seats[caller.rank].slot, 1):
            problems = list(outbox.problems.values())
            for problem in problems:  # The cell shows them instead.
                with contextlib.suppress(ValueError):
                    self._host.notices.remove(problem)
            caller.reply(m.Arrival(False, problems=problems))
        elif run and run.stopping:
            caller.reply(m.Arrival(False, problems=["A checkpoint is still on its way."]))
        else:
            caller.reply(m.Arrival(True, self._progress))

    def _close(self) -> None:
        self._bell.set()
        if self._thread.ident is not None:
            self._thread.join(1)  # So that it can remove a file that is half here.

    # Its own thread.

    def _serve(self) -> None:
        while not self._host.closed:
            self._bell.wait()
            self._bell.clear()
            for member in self._host.membership.machines:
                outbox = self._tallies.get(member.id, _Tally())
                announced = outbox.announced
                if outbox.fetched < announced and self._is_here(member):
                    if self._visit(member, outbox):
                        outbox.fetched = announced
                    self._progress = ""
            for file in list(self._saving):
                member, saving = self._saving[file]
                if not saving.saved and self._is_here(member):
                    with contextlib.suppress(Exception):  # A visit tries again, and says why.
                        self._collect_while_written(member, saving)
                    self._progress = ""
                del self._saving[file]

    def _is_here(self, member: Member) -> bool:
        now = self._host.membership.members.get(member.id)
        return now is not None and now.present and not self._host.closed

    def _visit(self, member: Member, outbox: _Tally) -> bool:
        """False if the machine went out of reach. Its return brings another visit."""
        try:
            names = self._messenger.ask_agent(member, m.ListCheckpoints())
        except Exception as error:
            if self._is_here(member):
                self._host.notices.append(f"Checkpoints could not be fetched: {describe(error)}")
            return self._is_here(member)
        known, outbox.problems = outbox.problems, {}
        for name in names:
            try:
                with new_transfer(self._messenger.to_agent(member)) as transfer:
                    self._collect(member, transfer, name)
            except Exception as error:
                if not self._is_here(member):
                    return False
                problem = outbox.problems[name] = (
                    f"{name} did not reach the notebook. {describe(error)} It is kept on "
                    f"{member.host.name}, and tried again at the next nbdist.save or %dist_init."
                )
                if problem != known.get(name):
                    self._host.notices.append(problem)
        return True

    def _collect(self, member: Member, transfer: int, name: str) -> None:
        name, as_held = checkpoint_name(name), name
        checkpoint = self._messenger.ask_agent(member, m.OpenCheckpoint(transfer, as_held))
        if checkpoint is None:
            return
        saved = self._on_our_clock(member, checkpoint.saved)
        if path := self._path_for(member, name, saved):
            self._fetch(member, transfer, replace(checkpoint.entry, path=path, executable=False))
            with contextlib.suppress(OSError):
                os.utime(self._folder / path, (saved, saved))
            if path == name:
                self._senders[name] = member.id
            else:
                self._host.notices.append(
                    f"{member.host.name} held an older {name}: it is here as {path}."
                )
        self._messenger.ask_agent(member, m.RemoveCheckpoint(transfer))

    def _collect_while_written(self, member: Member, saving: m.Saving) -> None:
        """So that the link does not wait for the disk. Anything unusual is left to a visit."""
        name, agent = checkpoint_name(saving.name), self._messenger.to_agent(member)
        target = paths.inside(self._folder, name)
        with new_transfer(agent) as transfer, contextlib.ExitStack() as ending:
            agent.ask(m.OpenUnfinished(transfer, saving.file))
            ending.callback((draft := draft_for(self._folder, name)).discard)
            saved = self._fetch_until_whole(member, transfer, saving.file, draft)
            digest = agent.ask(ReadChunk(transfer, draft.size, draft.digest.digest_size))
            is_newest = not target.is_file() or target.stat().st_mtime <= saved
            if is_newest and draft.seal(bytes(digest), flush=True):
                os.utime(draft.place, (saved, saved))
                whole_files.replace(draft.place, target)
                self._senders[name] = member.id
                agent.ask(m.RemoveCheckpoint(transfer))

    def _fetch_until_whole(self, member: Member, transfer: int, file: str, draft: Draft) -> float:
        """Returns when it was saved."""
        agent = self._messenger.to_agent(member)
        sink = BlockingChannel(lambda it: draft.add(it.data))

        def show(_: int) -> None:
            latest = self._saving[file][1]
            self._progress = progress_line(f"Sending {latest.name}", draft.size, latest.size)

        grew = time.monotonic()
        while True:
            _, saving = self._saving[file]
            if saving.size > draft.size:
                copy(transfer, agent, sink, saving.size - draft.size, show)
                grew = time.monotonic()
            elif saving.saved:
                return self._on_our_clock(member, saving.saved)
            elif time.monotonic() - grew > _STALL_SECONDS or self._host.closed:
                raise NbdistError(f"{saving.name} has stopped growing.")
            else:
                time.sleep(0.005)

    def _on_our_clock(self, member: Member, saved: float) -> float:
        return min(saved - self._host.clock_offset(member), time.time())

    def _path_for(self, member: Member, name: str, saved: float) -> str | None:
        """Where a checkpoint goes. Nowhere, if another machine has just sent a newer one."""
        target = paths.inside(self._folder, name)
        sender = self._senders.get(name)
        if sender == member.id or not target.is_file() or target.stat().st_mtime <= saved:
            return name
        if sender:
            return None
        path = PurePosixPath(name)
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(saved))
        return str(path.with_stem(f"{path.stem}-{stamp}"))

    def _fetch(self, member: Member, transfer: int, entry: Entry) -> None:
        done = 0

        def advance(size: int) -> None:
            nonlocal done
            done += size
            self._progress = progress_line(f"Sending {entry.path}", done, entry.size)

        # Flushed whatever its size, as the worker's copy goes next.
        with contextlib.closing(FileSink(self._folder, [entry], always_flush=True)) as sink:
            copy(transfer, self._messenger.to_agent(member), sink, sum(entry.parts), advance)
