"""Taking one copy's news to another, however the two are reached."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from msgspec.structs import replace

from nbdist.disk.copying import Pulse
from nbdist.features.share import messages as m
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.receiving import Receiver
from nbdist.features.share.rule import Version, in_order_of_deletion, removed_folder
from nbdist.protocol.encoding import Request

R = TypeVar("R")

_PAGE = 1000
_LEAST_BYTES = 4096  # What a span counts for, however small.
_CLOCK_READINGS = 5


class Side(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


class Desk:
    """The side of a copy on this machine."""

    def __init__(self, copy: Copy, pulse: Pulse, guarded: bool) -> None:
        self.copy, self.receiver, self._pulse = copy, Receiver(copy, pulse, guarded), pulse

    def __call__(self, request: Request[Any], /) -> Any:
        match request:
            case m.Scan(_, amid_writes):
                return self.copy.scan(self._pulse, amid_writes)
            case m.ListChanges(_, since):
                return self.copy.changes(since, self._pulse)
            case m.ReadClock():
                return time.time_ns()
            case m.MatchBeginnings(_, wants):
                with self.copy.turn(self._pulse):
                    return [self.copy.common_beginning(want, self._pulse) for want in wants]
            case m.Read(_, spans):
                with self.copy.turn(self._pulse):
                    return [self.copy.read(span) for span in spans]
            case m.Consider(_, versions):
                return self.receiver.consider(versions)
            case m.Write(_, spans, data):
                return self.receiver.write(spans, data)

    def close(self) -> None:
        self.receiver.close()
        self.copy.ledger.close()


@dataclass
class Carriage:
    """One trip, and what came of it."""

    share: str
    source: Side
    target: Side
    batch_bytes: int
    on_progress: Callable[[int, int], object] = lambda done, total: None
    changed: int = 0
    sent_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)
    refused: list[str] = field(default_factory=list)
    lacks_files: bool = False  # Some problem is worse than a file that would not be deleted.
    waits: bool = False  # A program has a file open, so its news is to be offered again.
    has_news: bool = False  # The target made changes of its own.

    def carry(self, since: int) -> int:
        """Returns the source's serial up to which the target is in step."""
        changes = self.source(m.ListChanges(self.share, since))
        versions = changes.versions
        while not changes.complete:
            changes = self.source(m.ListChanges(self.share, changes.until))
            versions += changes.versions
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

    def _on_targets_clock(self, deleted: list[Version]) -> list[Version]:
        """The target is asked first, so a delay makes a removal seem earlier, and take less."""
        if not any(map(removed_folder, deleted)):
            return deleted
        ask = m.ReadClock(self.share)
        offset = max(self.target(ask) - self.source(ask) for _ in range(_CLOCK_READINGS))
        return [
            replace(it, modified=it.modified + offset) if removed_folder(it) else it
            for it in deleted
        ]

    def _offer(self, versions: list[Version]) -> None:
        wants, starts = [], []
        for first in range(0, len(versions), _PAGE):
            page = self._take(self.target(m.Consider(self.share, versions[first : first + _PAGE])))
            wants += page
            grown = any(want.held for want in page)
            starts += self.source(m.MatchBeginnings(self.share, page)) if grown else [0] * len(page)
        total = self.sent_bytes + sum(want.version.size for want in wants) - sum(starts)
        for spans in self._batches(wants, starts):
            data = self.source(m.Read(self.share, spans))
            self._take(self.target(m.Write(self.share, spans, data)))
            self.sent_bytes += sum(span.length for span in spans)
            self.on_progress(self.sent_bytes, total)

    def _batches(self, wants: list[m.Want], starts: list[int]) -> Iterator[list[m.Span]]:
        batch: list[m.Span] = []
        room = self.batch_bytes
        for want, start in zip(wants, starts, strict=True):
            size = want.version.size
            for offset in range(start, max(size, start + 1), self.batch_bytes):
                length = min(self.batch_bytes, size - offset)
                if batch and length > room:
                    yield batch
                    batch, room = [], self.batch_bytes
                if want.version.path in self.problems:
                    break
                batch.append(m.Span(want.version, start, offset, length))
                room -= max(length, _LEAST_BYTES)
        if batch:
            yield batch

    def _take(self, receipt: m.Receipt) -> list[m.Want]:
        self.changed += receipt.changed
        self.notes += receipt.notes
        self.problems |= receipt.problems
        self.refused += receipt.refused
        self.waits |= bool(receipt.waiting)
        self.has_news |= receipt.has_news
        return receipt.wants


def _and_folders(path: str) -> list[str]:
    names = path.removesuffix("/").split("/")
    return ["/".join(names[:depth]) for depth in range(1, len(names) + 1)]
