"""The list of a cluster's shares, which the next kernel takes up."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import msgspec
from msgspec import Struct

from nbdist.disk.copying import explained
from nbdist.errors import NbdistError
from nbdist.machine.folders import config_folder
from nbdist.machine.whole_files import write_whole


class _Stored(Struct):
    version: int
    folders: dict[str, bytes] = {}  # By the share's name. A path need not be UTF-8.


class RememberedShares:
    """On the laptop, as a worker must not choose which of its folders are shared."""

    def __init__(self, working_folder: Path, port: int) -> None:
        name = hashlib.sha256(os.fsencode(working_folder) + b":%d" % port).hexdigest()
        self._file = config_folder() / "shares" / f"{name[:32]}.json"

    def load(self) -> dict[str, Path]:
        if not self._file.exists():
            return {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            stored = msgspec.json.decode(self._file.read_bytes(), type=_Stored)
            if stored.version == 1:
                return {name: Path(os.fsdecode(it)) for name, it in stored.folders.items()}
        raise NbdistError(
            f"The list of shared folders, {self._file}, is damaged or from a later nbdist "
            "release, so nothing is shared: run %dist_share again."
        )

    def save(self, folders: Mapping[str, Path]) -> None:
        with explained("record the shared folders in", self._file):
            if not folders:
                self._file.unlink(missing_ok=True)
                return
            data = msgspec.json.encode(_Stored(1, {n: os.fsencode(f) for n, f in folders.items()}))
            draft = self._file.with_suffix(f".{secrets.token_hex(4)}")
            write_whole(self._file, draft, lambda stream: stream.write(data))
