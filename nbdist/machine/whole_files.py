"""Giving a file its name only once it is whole."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

_RENAME_PATIENCE_SECONDS = 2


def write_whole(target: Path, draft: Path, write: Callable[[BinaryIO], object]) -> None:
    try:
        with draft.open("xb") as stream:
            write(stream)
        replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def write_lasting(target: Path, draft: Path, data: bytes) -> None:
    """Whole, and on the disk before it returns, so that it outlasts a power cut."""

    def write(stream: BinaryIO) -> None:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())

    write_whole(target, draft, write)
    with suppress(OSError):  # The name is in the folder, which Windows cannot open.
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def replace(source: Path, target: Path) -> None:
    deadline = time.monotonic() + _RENAME_PATIENCE_SECONDS
    while True:
        try:
            return os.replace(source, target)
        except PermissionError:  # On Windows, a virus scanner holds new files for a moment.
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.05)
