"""What one copy of a share holds. SQLite lets all processes of a machine take turns at it."""

import contextlib
import hashlib
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from nbdist.disk.copying import Pulse
from nbdist.errors import NbdistError
from nbdist.features.share.rule import Clock, Version, folders_above, key_of, merged, removed_folder
from nbdist.machine.folders import config_folder

FORMAT = 1
_SLICE_SECONDS = 0.1

Stamp = tuple[int, ...]  # Changes whenever a file does. A folder's is empty.


class LedgerEntry(Struct, array_like=True, frozen=True):
    version: Version
    path: str  # As this disk spells it.
    stamp: Stamp | None  # None if it is deleted, or out of the share's sight.
    own: bool = False  # A program on this machine wrote it.


_decode = msgspec.msgpack.Decoder(LedgerEntry | None).decode


def ledger_file(folder: Path, laptop: str = "") -> Path:
    """Outside the folder, which libraries list and delete. A worker has one for each laptop."""
    name = hashlib.sha256(os.fsencode(os.path.realpath(folder)) + laptop.encode()).hexdigest()
    return config_folder() / "shares" / f"{name[:32]}.sqlite"


@contextlib.contextmanager
def explained_sqlite(file: Path, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except sqlite3.Error as error:
        raise NbdistError(
            f"Cannot use the share's record, {file} ({error}): check the free space, or "
            f"delete that file{remedy}."
        ) from None


class Ledger:
    """Read and write it inside `turn`."""

    def __init__(self, file: Path) -> None:
        self.copy = ""  # Its name in clocks.
        self.serial = 0
        self.holdings: dict[str, LedgerEntry] = {}  # By key, in the order of their changes.
        self.stamps: dict[str, Stamp] = {}  # By path, of all that is in sight.
        self._serials: dict[str, int] = {}
        self._removals: dict[str, Clock] = {}  # By the folder's key.
        self._file, self._lock = file, threading.RLock()
        self._database: sqlite3.Connection | None = None

    def close(self) -> None:
        if self._database:
            self._database.close()

    @contextlib.contextmanager
    def turn(self, pulse: Pulse) -> Iterator[None]:
        """An error undoes nothing, as each entry tells of something that has happened on disk."""
        with explained_sqlite(self._file, " and share the folder again"), self._lock:
            database = self._connect()
            if database.in_transaction:  # This thread has the turn already.
                yield
                return
            try:
                while not _unless_busy(database, "BEGIN IMMEDIATE"):
                    pulse()
                self._catch_up(database)
                yield
            finally:
                while database.in_transaction:
                    _unless_busy(database, "COMMIT")

    def _connect(self) -> sqlite3.Connection:
        if self._database is None:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(
                self._file, _SLICE_SECONDS, isolation_level=None, check_same_thread=False
            )
        return self._database

    def _catch_up(self, database: sqlite3.Connection) -> None:
        (form,) = database.execute("PRAGMA user_version").fetchone()
        if form == 0:
            database.execute("CREATE TABLE copy (name TEXT)")
            database.execute("INSERT INTO copy VALUES ('')")
            database.execute("CREATE TABLE files (serial INTEGER PRIMARY KEY, key UNIQUE, holding)")
            database.execute(f"PRAGMA user_version = {FORMAT}")
        elif form != FORMAT:
            raise NbdistError(
                f"{self._file} is from a later nbdist release: upgrade, or delete it."
            )
        (self.copy,) = database.execute("SELECT name FROM copy").fetchone()
        news = "SELECT serial, key, holding FROM files WHERE serial > ? ORDER BY serial"
        for serial, key, packed in database.execute(news, [self.serial]).fetchall():
            self._remember(serial, key, _decode(packed))

    def rename_copy(self, prefix: str) -> None:
        self.copy = prefix + secrets.token_hex(6)
        self._connect().execute("UPDATE copy SET name = ?", [self.copy])

    def put(self, holding: LedgerEntry) -> None:
        self._write(key_of(holding.path), holding)

    def forget(self, key: str) -> None:
        self._write(key, None)

    def removals_over(self, path: str) -> Clock:
        return merged(*(self._removals.get(it, {}) for it in folders_above(key_of(path))))

    def inside(self, folder: str) -> list[LedgerEntry]:
        """What is in sight there, with the folder itself."""
        start = key_of(folder)
        found = (it for key, it in self.holdings.items() if key.startswith(start))
        return [it for it in found if it.stamp is not None]

    def since(self, serial: int) -> Iterator[tuple[int, LedgerEntry]]:
        if serial < self.serial:
            for key, holding in self.holdings.items():
                if self._serials[key] > serial:
                    yield self._serials[key], holding

    def _write(self, key: str, holding: LedgerEntry | None) -> None:
        row = self.serial + 1, key, msgspec.msgpack.encode(holding)
        self._connect().execute("INSERT OR REPLACE INTO files VALUES (?, ?, ?)", row)
        self._remember(self.serial + 1, key, holding)

    def _remember(self, serial: int, key: str, holding: LedgerEntry | None) -> None:
        if old := self.holdings.pop(key, None):
            self.stamps.pop(old.path, None)
        if holding:
            self._serials[key], self.holdings[key] = serial, holding
            if holding.stamp is not None:
                self.stamps[holding.path] = holding.stamp
            if folder := key_of(removed_folder(holding.version)):
                self._removals[folder] = merged(
                    self._removals.get(folder, {}), holding.version.clock
                )
        self.serial = serial


def _unless_busy(database: sqlite3.Connection, statement: str) -> bool:
    try:
        database.execute(statement)
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
            raise
        return False
    return True
