"""The list of renames that replace this Python's packages, and undoing those that were cut short.

It uses the standard library alone: any package that nbdist needs may be the one that is missing.
"""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nbdist.machine import whole_files

# In the environment, so that files move by being renamed. Short, as Windows limits a path's length.
SCRATCH = Path(sys.prefix, ".nbdist")
JOURNAL = SCRATCH / "moves.json"
LOCK = Path(sys.prefix, ".nbdist.lock")
LOCK_SECONDS = 0.1  # Between two tries.


def recover() -> None:
    """Wait for an installation that is moving files, or undo one that was killed at it."""
    with suppress(OSError):  # The next installation tries again, and says what stands in the way.
        while JOURNAL.exists():
            with try_lock() as is_ours:
                if is_ours:
                    return undo(JOURNAL)
            time.sleep(LOCK_SECONDS)


@contextmanager
def try_lock() -> Iterator[bool]:
    """False while another process installs into this Python."""
    with LOCK.open("ab") as file:  # Closing it frees the lock, and so does a kill.
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            is_ours = False
        else:
            is_ours = True
        yield is_ours


def undo(journal: Path) -> None:
    """Those of its renames that were made, if any. It may itself be cut short and run again."""
    moves = []
    with suppress(FileNotFoundError, ValueError):  # A power cut can leave it empty.
        moves = json.loads(journal.read_bytes())["moves"]
    for source, target in reversed(moves):
        if os.path.lexists(target) and not os.path.lexists(source):
            move(target, source)
        remove_empty_folders([target])  # At once: an old file or folder may need that name.
    journal.unlink(missing_ok=True)


def move(source: str, target: str) -> None:
    os.makedirs(os.path.dirname(target), exist_ok=True)
    whole_files.replace(Path(source), Path(target))


def remove_empty_folders(files: Iterable[str]) -> None:
    """Python would import one as a package."""
    for folder in sorted(set(map(os.path.dirname, files)), reverse=True):
        with suppress(OSError):
            os.removedirs(folder)
