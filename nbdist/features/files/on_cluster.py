"""Uploading files to the machines, and downloading them."""

import contextlib
import os
import posixpath
import re
import unicodedata
from collections.abc import Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.working_folders import by_working_folder, works_in
from nbdist.disk import copying, paths
from nbdist.errors import NbdistError
from nbdist.features.files import messages as m
from nbdist.features.files.hub.repository import parse_repository
from nbdist.features.files.hub.sending import upload_repository
from nbdist.features.files.old_modules import OldModules
from nbdist.features.files.upload import Upload, plan_upload, size_of
from nbdist.protocol.chunks import Entry, Listing
from nbdist.ranks import RankSpec, group_equal, name_ranks, name_with_hosts
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.files import FileSink
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import name_size

_BATCH = 1000
_IF_STOPPED = "Each file is whole, either old or new; running it again sends only the rest."


def install(host: ClusterHost) -> "Files":
    return Files(host)


class Files:
    def __init__(self, host: ClusterHost) -> None:
        self._host, self._messenger = host, host.messenger
        self._old_modules = OldModules(host)
        self._copies: set[tuple[str, bytes]] = set()  # What uploads put in the first folder.

    def upload(self, typed: list[str | Path], name: str | None = None) -> None:
        if not typed:
            raise NbdistError("Name what to upload, as in `%dist_upload helpers.py data`.")
        if name is not None and len(typed) > 1:
            raise NbdistError(
                "--as names one path or pattern, as in `%dist_upload ~/photos --as data`."
            )
        repositories = {it: parse_repository(os.fspath(it)) for it in typed}
        if name is not None and any(repositories.values()):
            raise NbdistError("A repository keeps its name in each machine's cache: drop --as.")
        if plain := [it for it, repository in repositories.items() if not repository]:
            self._upload_files(plain, name)
        for repository in filter(None, repositories.values()):
            upload_repository(self._host, repository)

    def _upload_files(self, typed: list[str | Path], name: str | None) -> None:
        ranks = self._host.select(None, idle=False)
        progress = ProgressPanel(self._host.screen, "Uploading", _IF_STOPPED)
        machines = self._machines(ranks)
        with progress, new_transfer(*map(self._agent_of, machines)) as transfer:
            upload = plan_upload(typed, name, progress.advance)
            wanted = {rank: self._wanted(rank, transfer, upload, progress) for rank in machines}
            for rank, entries in wanted.items():
                if works_in(self._host.membership.member_of(rank), self._host.folder):
                    self._spare_originals(upload, entries, progress)
                else:
                    changed = [paths.portable(it.path) for it in entries]
                    self._agent_of(rank).ask(m.ClaimFiles(upload.origins(), changed))
            progress.total = sum(map(size_of, wanted.values()))
            for rank, entries in wanted.items():
                upload.send(self._agent_of(rank), transfer, entries, progress)
            news = {
                each: _summary("Uploaded", wanted[rank], upload.entries)
                for rank, there in machines.items()
                for each in there
            }
            lines = [f"[{name_ranks(who)}] {text}" for who, text in group_equal(news)]
            progress.if_stopped = "The files arrived, but old code may be in use: upload again."
            sources = {
                paths.portable(it.path): upload.place_of(it)
                for it in upload.entries
                if it.path.endswith(".py")
            }
            lines += self.reload(ranks, sources)
        progress.finish("\n".join(lines + _left_out(upload.ignored)))

    def download(self, typed: str | Path, spec: RankSpec, to: str | Path) -> None:
        machines = self._machines(self._host.select(spec, idle=False))
        path, target = os.fspath(typed), Path(os.fspath(to).replace("\\", "/"))
        progress = ProgressPanel(self._host.screen, f"Downloading {path}", _IF_STOPPED)
        with progress, new_transfer(*map(self._agent_of, machines)) as transfer:
            request = m.ListFiles(transfer, path)
            listings = self._messenger.gather(
                {rank: self._agent_of(rank).call(request) for rank in machines}
            )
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
                progress.total += size_of(wanted)
                place = f" into {shown}" if shown != Path() else ""
                summary = _summary("Downloaded", wanted, listing.entries, place)
                lines += [f"[{name_ranks(machines[rank])}] {summary}", *_left_out(listing.ignored)]
            for rank, folder, wanted in plans:
                self._fetch(rank, transfer, folder, wanted, progress)
        progress.finish("\n".join(lines))

    def _machines(self, ranks: list[int]) -> dict[int, list[int]]:
        return by_working_folder(self._host.membership, ranks)

    def _agent_of(self, rank: int) -> RequestChannel:
        return self._messenger.to_agent(self._host.membership.member_of(rank))

    def _wanted(
        self, rank: int, transfer: int, upload: Upload, progress: ProgressPanel
    ) -> list[Entry]:
        member, entries = self._host.membership.member_of(rank), upload.entries
        if member.local and Path(member.host.folder) == upload.folder and not upload.originals:
            return []
        wanted = []
        for start in range(0, len(entries), _BATCH):
            batch = entries[start : start + _BATCH]
            differing = set(self._messenger.ask_agent(member, m.CompareFiles(transfer, batch)))
            # A file is hashed ahead only if one of its size is there. The link idles meanwhile.
            unsure = (it for it in batch if not it.digest and it not in differing)
            if hashed := {upload.hashed(it, progress.advance): it for it in unsure}:
                changed = self._messenger.ask_agent(member, m.CompareFiles(transfer, list(hashed)))
                differing.update(hashed[it] for it in changed if it in hashed)
            # Only ever our own entries, whatever the other side asks for.
            wanted += [entry for entry in batch if entry in differing]
        return wanted

    def _spare_originals(
        self, upload: Upload, entries: list[Entry], progress: ProgressPanel
    ) -> None:
        """After `%cd` or with `--as`, an upload may replace only what earlier ones made."""
        first = self._host.folder
        for entry in entries:
            path = paths.portable(entry.path)
            if os.path.isfile(first / path):
                digest = copying.describe_file(first, path, progress.advance).digest
                if (path, digest) not in self._copies:
                    raise NbdistError(
                        f"{upload.place_of(entry)} would overwrite {first / path} on this machine, "
                        f"so nothing was uploaded. The ranks here work in {first}: rename one of "
                        "the two files, or %cd back there and give the path from that folder."
                    )
        hashed = (upload.hashed(entry, progress.advance) for entry in entries)
        self._copies.update((paths.portable(it.path), it.digest) for it in hashed)

    def _fetch(
        self, rank: int, transfer: int, folder: Path, entries: list[Entry], progress: ProgressPanel
    ) -> None:
        agent = self._agent_of(rank)
        agent.ask(m.OfferFiles(transfer, entries), progress.advance)
        with contextlib.closing(FileSink(folder, entries)) as sink:
            copy(transfer, agent, sink, size_of(entries), progress.advance)

    def _check_listing(self, rank: int, typed: str, listing: Listing) -> None:
        """A machine may send only what was asked for."""
        host = self._host.membership.member_of(rank).host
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
            who = name_with_hosts([rank], self._host.membership.host_names)
            self._host.notices.append(f"{who}: {error}")


def _summary(verb: str, sent: list[Entry], listed: list[Entry], place: str = "") -> str:
    if not listed:
        return "There were no files to copy."
    if not sent:
        return f"Already up to date: {_name_files(listed)}."
    size, same = name_size(size_of(sent)), len(listed) - len(sent)
    return f"{verb} {_name_files(sent)} ({size}){place}{f'; {same:,} unchanged' if same else ''}."


def _name_files(entries: list[Entry]) -> str:
    return entries[0].path if len(entries) == 1 else f"{len(entries):,} files"


def _left_out(ignored: list[str]) -> list[str]:
    named = ", ".join(ignored[:3]) + (" and more" if ignored[3:] else "")
    return [f"Left out by .gitignore, unless you name them: {named}"] if ignored else []
