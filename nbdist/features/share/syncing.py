"""Taking one copy's news to another, however the two are reached."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from nbdist.errors import NbdistError
from nbdist.features.share import messages as m
from nbdist.features.share import rule
from nbdist.features.share.rule import Rename, Version, in_order_of_deletion, removed_folder
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.copying import copy, new_transfer

T = TypeVar("T")

_PAGE = 1000
_CLOCK_READINGS = 5


@dataclass
class OneWaySync:
    """Brings the target up to date with the source, and keeps what came of that."""

    share: str
    source: RequestChannel
    target: RequestChannel
    chunk_bytes: int = CHUNK_BYTES
    on_progress: Callable[[int, int], object] = lambda done, total: None
    renames: list[Rename] = field(default_factory=list)  # Of all copies.
    changed: int = 0
    sent_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    lacks_files: bool = False  # Some problem is worse than a file that would not be deleted.
    waits: bool = False  # A program has a file open, so its news is to be offered again.
    has_news: bool = False  # The target made changes of its own.

    def run(self, since: int) -> int:
        """Returns the source's serial up to which the target is in step."""
        changes = self.source.ask(m.ListChanges(self.share, since))
        versions = changes.versions
        while not changes.complete:
            changes = self.source.ask(m.ListChanges(self.share, changes.until))
            versions += changes.versions
        versions = list(map(self._with_renames_in_mind, versions))
        # Folders, then files as they were written, and only then what these may have replaced.
        present = [it for it in versions if it.digest is not None]
        present.sort(key=lambda it: (1, it.modified) if it.digest else (0, len(it.path)))
        deleted = in_order_of_deletion([it for it in versions if it.digest is None])
        self._offer(present)
        blocked = [it for it in present if it.path in self.problems]
        if blocked:  # Only a deletion that may be in the way of a file goes ahead of it.
            names = {it.path.removesuffix("/") for it in blocked}
            self._offer([it for it in deleted if names.intersection(_and_folders(it.path))])
            self.problems.clear()
            self._offer(blocked)
        self.lacks_files = bool(self.problems)
        if not self.lacks_files:
            self._offer(self._on_targets_clock(deleted))
        return since if self.problems or self.waits else changes.until

    def _with_renames_in_mind(self, version: Version) -> Version:
        renames, folder = rule.renames_in_the_way(version, self.renames), removed_folder(version)
        if folder and any(f"*{it.copy}" not in version.clock for it in renames):
            self.notes.append(
                f"One rank removed {folder} while another renamed it or a part of it, so the "
                "renamed copy may lack files. Put dist.barrier() before the rename."
            )
        return rule.harmless(version) if renames else version

    def _on_targets_clock(self, deleted: list[Version]) -> list[Version]:
        """The target is asked first, so a delay makes a removal seem earlier, and take less."""
        if not any(map(removed_folder, deleted)):
            return deleted
        ask = m.ReadClock(self.share)
        offset = max(self.target.ask(ask) - self.source.ask(ask) for _ in range(_CLOCK_READINGS))
        return [
            replace(it, modified=it.modified + offset) if removed_folder(it) else it
            for it in deleted
        ]

    def _offer(self, versions: list[Version]) -> None:
        spans: list[m.Span] = []
        for page in _pages(versions):
            wants = self._take(self.target.ask(m.Consider(self.share, page)))
            starts = [0] * len(wants)
            if any(want.held for want in wants):
                starts = self.source.ask(m.MatchBeginnings(self.share, wants))
            spans += map(m.Span, (want.version for want in wants), starts)
        total = self.sent_bytes + sum(span.size for span in spans)

        def advance(size: int) -> None:
            self.sent_bytes += size
            self.on_progress(self.sent_bytes, total)

        for batch in _pages(spans):
            self._send(batch, advance)

    def _send(self, spans: list[m.Span], advance: Callable[[int], None]) -> None:
        with new_transfer(self.source, self.target) as transfer:
            self.source.ask(m.OfferSpans(self.share, transfer, spans))
            self.target.ask(m.ExpectSpans(self.share, transfer, spans))
            size, get_receipt = sum(it.size for it in spans), m.GetReceipt(self.share, transfer)
            try:
                copy(transfer, self.source, self.target, size, advance, self.chunk_bytes)
            except NbdistError:
                with contextlib.suppress(NbdistError):  # It tells of conflicts in the first files.
                    self._take(self.target.ask(get_receipt, lambda: advance(0)))
                raise
            self._take(self.target.ask(get_receipt))

    def _take(self, receipt: m.Receipt) -> list[m.Want]:
        self.changed += receipt.changed
        self.notes += receipt.notes
        self.problems |= receipt.problems
        self.refused += receipt.refused
        self.waits |= bool(receipt.waiting)
        self.has_news |= receipt.has_news
        return receipt.wants


def _pages(items: list[T]) -> list[list[T]]:
    return [items[first : first + _PAGE] for first in range(0, len(items), _PAGE)]


def _and_folders(path: str) -> list[str]:
    names = path.removesuffix("/").split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]
