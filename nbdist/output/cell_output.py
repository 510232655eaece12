"""All the ranks' output in one cell. The I/O thread writes it while another draws it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from nbdist.output.merge import Bundle, Item, itemise, merge, with_leaders_bars
from nbdist.output.transcript import Entry, Line, Transcript

_LINES_PER_RANK = 2000
_LINES_IN_ALL = 16_000
_CHARS_PER_LINE = 100


class CellOutput:
    def __init__(
        self,
        ranks: Sequence[int],
        log_of: Callable[[int], str],
        leader: Callable[[], int | None] | None = None,
    ) -> None:
        """With a `leader`, that rank's bars stand for those of all."""
        self._leader = leader
        self.version = 0
        self.listeners: list[Callable[[], None]] = []  # Told of each change.
        self._log_of = log_of
        self._lines = max(200, min(_LINES_PER_RANK, _LINES_IN_ALL // max(1, len(ranks))))
        self._transcripts: dict[int, Transcript] = {}
        self._figure: Callable[[], Bundle] | None = None
        self._lock = threading.Lock()

    @contextmanager
    def editing(self, rank: int) -> Iterator[Transcript]:
        with self._lock:
            if rank not in self._transcripts:
                self._transcripts[rank] = Transcript(self._lines, self._lines * _CHARS_PER_LINE)
            yield self._transcripts[rank]
            self.version += 1
        self._announce()

    def update(
        self, rank: int, data: dict[str, Any], metadata: dict[str, Any], display_id: str
    ) -> None:
        """Replace that rank's display, if it is in this cell."""
        with self._lock:
            transcript = self._transcripts.get(rank)
            if not (transcript and transcript.update(data, metadata, display_id)):
                return
            self.version += 1
        self._announce()

    @property
    def is_cut(self) -> bool:
        with self._lock:
            return any(transcript.cut for transcript in self._transcripts.values())

    @property
    def is_blank(self) -> bool:
        with self._lock:
            return not (self._figure or any(it.head for it in self._transcripts.values()))

    def figure(self) -> Bundle | None:
        return self._figure() if self._figure else None

    def merged(self) -> list[Bundle]:
        """Text and rich displays in turns, beginning with text."""
        displays: dict[str, Bundle] = {}
        with self._lock:
            items = {
                rank: self._items(rank, transcript.head, transcript.cut, transcript.tail, displays)
                for rank, transcript in self._transcripts.items()
            }
        return self._merge(items, displays)

    def set_figure(self, draw: Callable[[], Bundle]) -> None:
        """Give the cell a picture of all ranks, or say that it has changed. Drawn when shown."""
        with self._lock:
            self._figure = draw
            self.version += 1
        self._announce()

    def text(self) -> str:
        return "\n".join(bundle.text for bundle in (self.figure(), *self.merged()) if bundle)

    def text_of(self, rank: int) -> str:
        """One rank's output, without labels."""
        with self._lock:
            transcript = self._transcripts.get(rank) or Transcript()
            return "\n".join(entry.text for entry in (*transcript.head, *transcript.tail))

    def position(self) -> dict[int, int]:
        """A `seen` that takes in everything so far."""
        with self._lock:
            return {rank: transcript.serial for rank, transcript in self._transcripts.items()}

    def take_new(self, seen: dict[int, int], unfinished_too: bool) -> str:
        return "\n".join(bundle.text for bundle in self.take_new_bundles(seen, unfinished_too))

    def take_new_bundles(self, seen: dict[int, int], unfinished_too: bool) -> list[Bundle]:
        """For a screen that cannot redraw: what follows `seen`, which it advances."""
        displays: dict[str, Bundle] = {}
        by_place: dict[int, dict[int, list[Item]]] = {}  # Ranks get ahead of each other.
        with self._lock:
            for rank, transcript in self._transcripts.items():
                last = seen.get(rank, 0)
                head, tail = (
                    [entry for entry in part if entry.serial > last]
                    for part in (transcript.head, transcript.tail)
                )
                missed = transcript.cut if tail and tail[0] is transcript.tail[0] else 0
                newest = tail or head
                if not unfinished_too and newest and _is_unfinished(newest[-1]):
                    newest.pop()
                if head or tail:
                    seen[rank] = max(entry.serial for entry in (*head, *tail))
                    items = self._items(rank, head, missed, tail, displays)
                    by_place.setdefault(last, {})[rank] = items
        return [it for place in sorted(by_place) for it in self._merge(by_place[place], displays)]

    def _merge(self, items: dict[int, list[Item]], displays: dict[str, Bundle]) -> list[Bundle]:
        if self._leader and (leader := self._leader()) is not None:
            items = with_leaders_bars(items, displays, leader)
        return merge(items, displays)

    def _announce(self) -> None:
        for listener in self.listeners:
            listener()

    def _items(
        self,
        rank: int,
        head: Sequence[Entry],
        cut: int,
        tail: Sequence[Entry],
        displays: dict[str, Bundle],
    ) -> list[Item]:
        if not cut:
            return itemise(rank, (*head, *tail), displays)
        notice = Item(f"… {cut:,} lines cut here; the full log is {self._log_of(rank)}", "", rank)
        return [*itemise(rank, head, displays), notice, *itemise(rank, tail, displays)]


def _is_unfinished(entry: Entry) -> bool:
    return isinstance(entry, Line) and not entry.complete
