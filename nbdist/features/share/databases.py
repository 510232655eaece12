"""An SQLite database and its journals travel as one file, which holds what is committed."""

import contextlib
import os
import shutil
import sqlite3
from pathlib import Path

from nbdist.features.share.open_files import OpenFiles

_JOURNALS = "-wal", "-journal"
COMPANIONS = *_JOURNALS, "-shm"  # What SQLite adds to a database's name.


def companions_of(file: Path) -> list[str]:
    """The endings of those that are there. Empty unless `file` is a database."""
    found = [it for it in COMPANIONS if os.path.isfile(f"{file}{it}")]
    if found:
        with contextlib.suppress(OSError), OpenFiles().read(file) as stream:
            return found if stream.read(16) in (b"", b"SQLite format 3\0") else []
    return []


def journal_stamps(file: Path) -> tuple[int, ...]:
    """The size and time of each journal that holds something."""
    stamps: tuple[int, ...] = ()
    for ending in companions_of(file):
        with contextlib.suppress(FileNotFoundError):
            if ending in _JOURNALS and (facts := os.stat(f"{file}{ending}")).st_size:
                stamps += facts.st_size, facts.st_mtime_ns
    return stamps


def take_snapshot(file: Path, snapshot: Path) -> None:
    """SQLite opens only copies, so that the database's own program never meets a lock."""
    snapshot.parent.mkdir(exist_ok=True)
    for ending in "", *_JOURNALS:
        (target := Path(f"{snapshot}{ending}")).unlink(missing_ok=True)
        with (
            contextlib.suppress(FileNotFoundError),
            OpenFiles().read(Path(f"{file}{ending}")) as source,
            target.open("wb") as copy,
        ):
            shutil.copyfileobj(source, copy)
    try:
        with contextlib.closing(sqlite3.connect(snapshot)) as database:
            database.execute("PRAGMA schema_version")  # Reading it applies the journal.
    except sqlite3.Error as error:
        raise OSError(0, str(error)) from None
