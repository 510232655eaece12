"""What ranks did in a copy that a scan cannot see, kept where all processes of a machine find it.

It is apart from the ledger, so that the user's code never waits for a scan.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from nbdist.features.share.ledger import explained_sqlite
from nbdist.features.share.rule import key_of

Kind = Literal[
    "began",  # This copy joined the share. It has no path.
    "cell",  # A cell began. Its path is the cell's name.
    "removed",  # A folder, with all that it held.
    "renamed",  # A folder lost this name.
    "moved",  # Since all ranks were last in step. Its path is the old name, a star, and the new.
    "placed",  # A file or folder was given this name.
    "made",  # A folder, even if it was there.
    "written",  # A file was begun afresh.
    "updated",  # A file was appended to, changed in place, or read and then written.
    "mapped",  # A file may change without a new time.
    "named",  # The user was told that a file waits.
]


class FileEvent(NamedTuple):
    path: str
    time: int  # In nanoseconds, on this machine's clock.


class FileEvents:
    """The latest event of each kind, for each path."""

    def __init__(self, ledger: str) -> None:
        self._file = Path(ledger).with_suffix(".events")
        self._database: sqlite3.Connection | None = None
        self._is_held = False

    @contextlib.contextmanager
    def held_open(self) -> Iterator[None]:
        """For many calls from one thread. Otherwise each call connects, which suits any thread."""
        was_held, self._is_held = self._is_held, True
        try:
            yield
        finally:
            self._is_held = was_held
            if self._database and not was_held:
                self._database.close()
                self._database = None

    def add(self, kind: Kind, path: str = "") -> None:
        key = "" if kind == "cell" else key_of(path)
        self._run("REPLACE INTO events VALUES (?, ?, ?, ?)", kind, key, path, time.time_ns())

    def drop(self, kind: Kind, path: str, until: int = 2**63 - 1) -> None:
        statement = "DELETE FROM events WHERE kind = ? AND key = ? AND time <= ?"
        self._run(statement, kind, key_of(path), until)

    def clear(self, kind: Kind, until: int) -> None:
        self._run("DELETE FROM events WHERE kind = ? AND time <= ?", kind, until)

    def all(self, kind: Kind) -> list[FileEvent]:
        rows = self._run("SELECT path, time FROM events WHERE kind = ? ORDER BY time", kind)
        return [FileEvent(*row) for row in rows]

    def time_of(self, kind: Kind, path: str = "") -> int:
        """0 if there was no such event."""
        rows = self._run("SELECT time FROM events WHERE kind = ? AND key = ?", kind, key_of(path))
        return rows[0][0] if rows else 0

    def has_moved(self, source: str, target: str) -> bool:
        """As when every machine writes a draft, and gives it the same final name."""
        return bool(self.time_of("moved", f"{source}*{target}"))

    def begin(self) -> None:
        """After time out of the share, only removals count, and the renames that limit them."""
        self._run("DELETE FROM events WHERE kind NOT IN ('removed', 'moved')")
        self.add("began")

    def _run(self, statement: str, *values: object) -> list[Any]:
        with explained_sqlite(self._file):
            if self._is_held:
                self._database = self._database or self._connect()
                return self._database.execute(statement, values).fetchall()
            with contextlib.closing(self._connect()) as database:
                return database.execute(statement, values).fetchall()

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self._file, 30, isolation_level=None)
        database.execute("PRAGMA synchronous = OFF")
        if database.execute("PRAGMA user_version").fetchone() == (0,):
            columns = "kind, key, path, time, PRIMARY KEY (kind, key)"
            database.execute(f"CREATE TABLE IF NOT EXISTS events ({columns})")
            database.execute("PRAGMA user_version = 1")
        return database
