"""Uploading files to the machines, and downloading them."""

import contextlib
import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.roster_events import Admit
from nbdist.cluster.transfer_pacing import Progress, Window
from nbdist.cluster.working_folders import by_working_folder, works_in
from nbdist.disk import copying, paths
from nbdist.errors import NbdistError
from nbdist.features.files import messages as m
from nbdist.features.files.old_modules import OldModules
from nbdist.features.files.parcel import Parcel, pack_parcel
from nbdist.output.merge import group_equal
from nbdist.protocol.chunks import CHUNK_BYTES, Entry, Listing
from nbdist.protocol.encoding import Request
from nbdist.ranks import RankSpec, name_ranks, name_with_hosts
from nbdist.wording import name_size

_BATCH = 1000
_IF_STOPPED = "Each file is whole, either old or new; running it again sends only the rest."


R = TypeVar("R")


def install(host: ClusterHost) -> "Files":
    # An earlier notebook may have ended in mid-transfer.
    host.listen(Admit, lambda it: host.messenger.send_agent(it.member, m.ResetFiles()))
    return Files(host)


class Files:
    def __init__(self, host: ClusterHost) -> None:
        self._host, self._messenger = host, host.messenger
        self._transfers = itertools.count(1)
        self._old_modules = OldModules(host)
        self._copies: set[tuple[str, bytes]] = set()  # What uploads put in the first folder.

    def upload(self, typed: list[str | Path], name: str | None = None) -> None:
        if not typed:
            raise NbdistError("Name what to upload, as in `%dist_upload helpers.py data`.")
        if name is not None and len(typed) > 1:
            raise NbdistError(
                "--as names one path or pattern, as in `%dist_upload ~/photos --as data`."
            )
        ranks = self._host.select(None, idle=False)
        progress = Progress(self._host.screen, "Uploading", _IF_STOPPED)
        machines = self._machines(ranks)
        with progress, self._transfer(list(machines)) as transfer:
            parcel = pack_parcel(typed, name, progress.advance)
            wanted = {rank: self._wanted(rank, transfer, parcel) for rank in machines}
            for rank in wanted:
                if works_in(self._host.attendance.member_of(rank), self._host.folder):
                    self._spare_originals(parcel, wanted[rank], progress)
            progress.total = sum(entry.size for each in wanted.values() for entry in each)
            for rank, entries in wanted.items():
                self._send(rank, transfer, parcel, entries, progress)
            news = {
                each: _summary("Uploaded", wanted[rank], parcel.entries)
                for rank, there in machines.items()
                for each in there
            }
            lines = [f"[{name_ranks(who)}] {text}" for who, text in group_equal(news)]
            progress.if_stopped = "The files arrived, but old code may be in use: upload again."
            sources = {
                paths.portable(it.path): parcel.place_of(it)
                for it in parcel.entries
                if it.path.endswith(".py")
            }
            lines += self.reload(ranks, sources)
        progress.finish("\n".join(lines + _left_out(parcel.ignored)))

    def download(self, typed: str | Path, spec: RankSpec, to: str | Path) -> None:
        machines = self._machines(self._host.select(spec, idle=False))
        path, target = os.fspath(typed), Path(os.fspath(to).replace("\\", "/"))
        progress = Progress(self._host.screen, f"Downloading {path}", _IF_STOPPED)
        with progress, self._transfer(list(machines)) as transfer:
            request = m.ListFiles(transfer, path)
            listings = self._messenger.gather({r: self._ask(r, request) for r in machines})
            plans, lines = [], []
            for rank, listing in listings.items():
                self._check_listing(rank, path, listing)
                shown = target / f"rank{rank}" if len(machines) > 1 else target
                folder = shown.expanduser().absolute()
                wanted = [
                    it
                    for it in listing.entries
                    if not copying.is_current(folder, it, progress.advance)
                ]
                plans.append((rank, folder, wanted))
                progress.total += sum(entry.size for entry in wanted)
                place = f" into {shown}" if shown != Path() else ""
                summary = _summary("Downloaded", wanted, listing.entries, place)
                lines += [f"[{name_ranks(machines[rank])}] {summary}", *_left_out(listing.ignored)]
            for rank, folder, wanted in plans:
                self._fetch(rank, folder, wanted, progress)
        progress.finish("\n".join(lines))

    def _machines(self, ranks: list[int]) -> dict[int, list[int]]:
        return by_working_folder(self._host.attendance, ranks)

    def _ask(self, rank: int, request: Request[R]) -> Future[R]:
        return self._messenger.call_agent(self._host.attendance.member_of(rank), request)

    @contextlib.contextmanager
    def _transfer(self, ranks: list[int]) -> Iterator[int]:
        transfer = next(self._transfers)
        try:
            yield transfer
        finally:
            for rank in ranks:
                self._messenger.send_agent(
                    self._host.attendance.member_of(rank), m.DropFiles(transfer)
                )

    def _wanted(self, rank: int, transfer: int, parcel: Parcel) -> list[Entry]:
        member, entries = self._host.attendance.member_of(rank), parcel.entries
        if member.local and Path(member.host.folder) == parcel.folder and not parcel.originals:
            return []
        wanted = []
        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            differing = set(self._messenger.ask_agent(member, m.CompareFiles(transfer, batch)))
            # Only ever our own entries, whatever the other side asks for.
            wanted += [entry for entry in batch if entry in differing]
        return wanted

    def _spare_originals(self, parcel: Parcel, entries: list[Entry], progress: Progress) -> None:
        """After `%cd` or with `--as`, an upload may replace only what earlier ones made."""
        first = self._host.folder
        for entry in entries:
            path = paths.portable(entry.path)
            if os.path.isfile(first / path):
                digest = copying.describe_file(first, path, progress.advance).digest
                if (path, digest) not in self._copies:
                    raise NbdistError(
                        f"{parcel.place_of(entry)} would overwrite {first / path} on this machine, "
                        f"so nothing was uploaded. The ranks here work in {first}: rename one of "
                        "the two files, or %cd back there and give the path from that folder."
                    )
        self._copies.update((paths.portable(entry.path), entry.digest) for entry in entries)

    def _send(
        self, rank: int, transfer: int, parcel: Parcel, entries: list[Entry], progress: Progress
    ) -> None:
        with Window(self._messenger, progress.advance) as window:
            for entry in entries:
                for offset in copying.offsets(entry.size):
                    data = parcel.read(entry, offset)
                    chunk = m.WriteFile(transfer, entry, offset, data)
                    window.add({rank: self._ask(rank, chunk)}, len(data))

    def _fetch(self, rank: int, folder: Path, entries: list[Entry], progress: Progress) -> None:
        inbox = copying.Inbox(folder)
        with contextlib.closing(inbox), Window(self._messenger, progress.advance) as window:
            for entry in entries:
                for offset in copying.offsets(entry.size):
                    chunk = self._ask(rank, m.ReadFile(entry, offset))
                    size = min(CHUNK_BYTES, entry.size - offset)
                    window.add({rank: chunk}, size, partial(inbox.write, entry, offset))

    def _check_listing(self, rank: int, typed: str, listing: Listing) -> None:
        """A machine may send only what was asked for."""
        host = self._host.attendance.member_of(rank).host
        asked = posixpath.normpath(unicodedata.normalize("NFC", typed).replace("\\", "/")).lower()
        stem = re.split(r"[*?\[]", f"{asked}/")[0]  # Up to its first wildcard.
        root = host.folder.replace("\\", "/").lower()
        for entry in listing.entries:
            path = paths.portable(entry.path).lower()
            spellings = f"{path}/", posixpath.join(root, path, "")
            if asked != "." and not any(each.startswith(stem) for each in spellings):
                raise NbdistError(
                    f"rank {rank} ({host.name}) offered {entry.path} for {typed}, "
                    f"so nothing was copied: give the path from {host.folder}."
                )

    def reload(self, ranks: list[int], sources: Mapping[str, Path]) -> list[str]:
        """`sources` are the laptop's files, by their paths on the ranks. Gives lines to show."""
        if not sources:
            return []
        self._old_modules.originals |= sources
        with self._messenger.passing_stop_to(ranks):
            answers = self._messenger.call(ranks, m.ReloadModules(list(sources)))
            busy = [rank for rank in ranks if self._host.run_on(rank)]
            for rank in busy:
                self._old_modules.expect_reload(rank, answers[rank])
                answers.pop(rank).add_done_callback(partial(self._note_late_reload, rank))
            modules = self._messenger.gather(answers)
        reloaded = {rank: ", ".join(names) for rank, names in modules.items()}
        lines = [f"[{name_ranks(who)}] Reloaded {it}." for who, it in group_equal(reloaded) if it]
        if busy:
            lines.append(f"[{name_ranks(busy)}] Changed modules reload when the running cell ends.")
        return lines

    def _note_late_reload(self, rank: int, answer: Future[Any]) -> None:
        if error := answer.exception():
            who = name_with_hosts([rank], self._host.attendance.host_names)
            self._host.notices.append(f"{who}: {error}")


def _summary(verb: str, sent: list[Entry], listed: list[Entry], place: str = "") -> str:
    if not listed:
        return "There were no files to copy."
    if not sent:
        return f"Already up to date: {_name_files(listed)}."
    size, same = name_size(sum(entry.size for entry in sent)), len(listed) - len(sent)
    return f"{verb} {_name_files(sent)} ({size}){place}{f'; {same:,} unchanged' if same else ''}."


def _name_files(entries: list[Entry]) -> str:
    return entries[0].path if len(entries) == 1 else f"{len(entries):,} files"


def _left_out(ignored: list[str]) -> list[str]:
    named = ", ".join(ignored[:3]) + (" and more" if ignored[3:] else "")
    return [f"Left out by .gitignore, unless you name them: {named}"] if ignored else []
