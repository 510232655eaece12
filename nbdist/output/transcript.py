"""One rank's output in one cell: a small terminal that keeps a beginning and an end."""

import re
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

_CONTROL = re.compile(r"(\r?\n|\r|\x08|\x1b\[[0-9]?[AK]|\x1b\[\?25[hl])")
_MAX_LINE_CHARS = 20_000
_REACHABLE_LINES = 64  # How far up a progress bar may move the cursor.
_RICH_BYTES_PER_CHAR = 100  # Pictures are large, but each takes little room on the page.


@dataclass(eq=False, slots=True)
class Line:
    serial: int
    stream: str
    continues: bool  # It was printed in one piece with the line above, as a table's rows are.
    text: str = ""
    redrawn: bool = False  # A progress bar, which is its rank's own even when others look alike.
    complete: bool = False
    kept: bool = True

    @property
    def cost(self) -> int:
        return len(self.text)


@dataclass(eq=False, slots=True)
class Rich:
    serial: int
    data: dict[str, Any]
    metadata: dict[str, Any]
    id: str
    kept: bool = True
    identity: str = field(init=False)

    def __post_init__(self) -> None:
        # A figure's or a table's plain text may hold a memory address, which differs by rank.
        richer = {kind: value for kind, value in self.data.items() if kind != "text/plain"}
        self.identity = repr(sorted((richer or self.data).items()))

    @property
    def is_live(self) -> bool:
        return bool(self.id) or "application/vnd.jupyter.widget-view+json" in self.data

    @property
    def is_text(self) -> bool:
        return self.data.keys() <= {"text/plain"}

    @property
    def text(self) -> str:
        return str(self.data.get("text/plain", ""))

    @property
    def cost(self) -> int:
        return len(self.identity) // (1 if self.is_text else _RICH_BYTES_PER_CHAR)


Entry = Line | Rich


@dataclass
class _Cursor:
    stream: str
    lines: deque[Line] = field(default_factory=lambda: deque(maxlen=_REACHABLE_LINES))
    up: int = 0  # 1 is the newest line; 0 is the line below it, which does not exist yet.
    column: int = 0
    returned: bool = False
    in_block: bool = False


class Transcript:
    def __init__(self, max_lines: int = 2000, max_chars: int = 200_000) -> None:
        self.head: list[Entry] = []
        self.tail: deque[Entry] = deque()
        self.cut = 0  # Entries dropped between the two.
        self._max_lines, self._max_chars = max_lines, max_chars
        self._cost = 0
        self.serial = 0
        self._cursors: dict[str, _Cursor] = {}
        self._clear_pending = False
        self._has_display_ids = False

    def write(self, stream: str, text: str, blocks: Iterable[tuple[int, int]] = ()) -> None:
        """`blocks` are the stretches of `text` whose lines were printed in one piece."""
        self._clear_if_pending()
        cursor, done = self._cursor_of(stream), 0
        for start, end in blocks:
            second_line = text.find("\n", start, end) + 1 or end
            self._write(cursor, text[done:second_line])
            self.write_line(stream, text[second_line:end], continues=True)
            done = end
        self._write(cursor, text[done:])

    def write_line(self, stream: str, text: str, continues: bool) -> None:
        cursor = self._cursor_of(stream)
        cursor.in_block = continues
        self._write(cursor, text)
        cursor.in_block = False

    def _cursor_of(self, stream: str) -> _Cursor:
        return self._cursors.get(stream) or self._cursors.setdefault(stream, _Cursor(stream))

    def _write(self, cursor: _Cursor, text: str) -> None:
        pieces = _CONTROL.split(self._skip_flood(cursor, text))
        for position, piece in enumerate(pieces):
            if position % 2:
                self._obey(cursor, piece)
            else:
                while piece:
                    piece = self._put(cursor, piece)

    def display(self, data: dict[str, Any], metadata: dict[str, Any], display_id: str) -> None:
        self._clear_if_pending()
        self._has_display_ids |= bool(display_id)
        entry = Rich(self._next_serial(), data, metadata, display_id)
        if entry.is_text and not display_id and len(entry.text) > _MAX_LINE_CHARS:
            # As lines, so that it can be cut.
            self.write("result", entry.text + "\n", [(0, len(entry.text))])
        else:
            self._append(entry)

    def update(self, data: dict[str, Any], metadata: dict[str, Any], display_id: str) -> bool:
        """False if this transcript has no such display."""
        if not self._has_display_ids:
            return False
        shown = [e for e in (*self.head, *self.tail) if isinstance(e, Rich) and e.id == display_id]
        for entry in shown:
            self._cost -= entry.cost
            entry.data, entry.metadata = data, metadata
            entry.__post_init__()
            self._cost += entry.cost
        return bool(shown)

    def clear(self, wait: bool = False) -> None:
        self._clear_pending = wait
        if not wait:
            self.head, self.tail, self.cut, self._cost = [], deque(), 0, 0
            self._cursors.clear()

    def _clear_if_pending(self) -> None:
        if self._clear_pending:
            self.clear()

    def _skip_flood(self, cursor: _Cursor, text: str) -> str:
        """Count, without building them, the lines that this same text would push out again."""
        keep = self._max_lines // 2
        if not self.cut or text.count("\n") <= keep + 1 or "\x1b[A" in text:
            return text
        first, *middle = text.split("\n")
        skipped = len(middle) - keep - 1
        self.cut += skipped
        return "\n".join([first, *middle[skipped:]])

    def _obey(self, cursor: _Cursor, control: str) -> None:
        if control.endswith("\n"):
            self._line_at(cursor).complete = True
            cursor.up, cursor.column, cursor.returned = cursor.up - 1, 0, False
        elif control == "\r":
            cursor.column, cursor.returned = 0, True
        elif control == "\x08":
            cursor.column = max(0, cursor.column - 1)
        elif control.endswith("A"):
            cursor.up = min(len(cursor.lines), cursor.up + int(control[2:-1] or 1))
        elif control.endswith("K") and cursor.up:
            line = self._line_at(cursor)
            self._rewrite(
                line, line.text[: cursor.column] if control in ("\x1b[K", "\x1b[0K") else ""
            )

    def _put(self, cursor: _Cursor, text: str) -> str:
        """Write what fits on the line, and return the rest."""
        line, start = self._line_at(cursor), cursor.column
        fits = text[: _MAX_LINE_CHARS - start]
        line.redrawn |= cursor.returned
        cursor.column += len(fits)
        self._rewrite(line, line.text[:start] + fits + line.text[cursor.column :])
        if len(fits) < len(text):
            self._obey(cursor, "\n")
        return text[len(fits) :]

    def _line_at(self, cursor: _Cursor) -> Line:
        if not cursor.up:
            cursor.lines.append(Line(self._next_serial(), cursor.stream, cursor.in_block))
            cursor.up = 1
            self._append(cursor.lines[-1])
        line = cursor.lines[-cursor.up]
        if not line.kept:  # A bar that is still moving matters more than the lines since.
            line.kept = True
            self.cut -= 1
            self._append(line)
        return line

    def _rewrite(self, line: Line, text: str) -> None:
        self._cost += len(text) - len(line.text)
        line.text = text

    def _next_serial(self) -> int:
        self.serial += 1
        return self.serial

    def _append(self, entry: Entry) -> None:
        has_room = len(self.head) < self._max_lines // 2 and self._cost < self._max_chars // 2
        (self.head if has_room and not self.tail else self.tail).append(entry)
        self._cost += entry.cost
        while len(self.tail) > 1 and (
            len(self.head) + len(self.tail) > self._max_lines or self._cost > self._max_chars
        ):
            dropped = self.tail.popleft()
            dropped.kept = False
            self._cost -= dropped.cost
            self.cut += 1
