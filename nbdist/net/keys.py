"""This machine's lasting key, and the machines that it has paired with.

Each record is a file of its own, so several agents and notebooks can share the folder.
"""

import contextlib
import json
import os
import struct
import tempfile
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
import zmq
from msgspec import Struct
from zmq.utils import z85

from nbdist.errors import NbdistError
from nbdist.machine import whole_files
from nbdist.machine.folders import PRIVATE_MODE, config_folder

FORMAT = 1


class KeyPair(NamedTuple):
    """CURVE keys, in Z85."""

    public: bytes
    secret: bytes

    @classmethod
    def random(cls) -> "KeyPair":
        return cls(*zmq.curve_keypair())

    @classmethod
    def from_secret(cls, secret: bytes) -> "KeyPair":
        return cls(zmq.curve_public(secret), secret)


class _Record(Struct, kw_only=True):
    version: int = FORMAT


class _Identity(_Record):
    secret: str

    def __post_init__(self) -> None:
        _check_key(self.secret)


class _Worker(_Record):
    host: str


class PairedNotebook(_Record):
    key: str
    address: str

    def __post_init__(self) -> None:
        _check_key(self.key)


def _check_key(text: str) -> None:
    with contextlib.suppress(KeyError, struct.error):
        if len(z85.decode(text.encode())) == 32:
            return
    raise ValueError("not a CURVE key")


R = TypeVar("R", bound=_Record)


def identity() -> KeyPair:
    path = config_folder() / "identity.json"
    if not path.exists():
        _write(path, _Identity(secret=KeyPair.random().secret.decode()), replace=False)
    return KeyPair.from_secret(_read(path, _Identity).secret.encode())


def remember_worker(key: bytes, host: str) -> None:
    _write(_path("workers", key), _Worker(host=host))


def knows_worker(key: bytes) -> bool:
    return _path("workers", key).exists()


def worker_name(key: bytes) -> str:
    with contextlib.suppress(NbdistError):
        return _read(_path("workers", key), _Worker).host
    return "A machine"


def forget_workers() -> int:
    paths = list((config_folder() / "workers").glob("*.json"))
    for path in paths:
        path.unlink(missing_ok=True)
    return len(paths)


def remember_notebook(key: bytes, address: str) -> None:
    _write(_path("notebooks", key), PairedNotebook(key=key.decode(), address=address))


def knows_notebook(key: bytes) -> bool:
    return _path("notebooks", key).exists()


def notebook_keys(address: str) -> list[bytes]:
    """All of them, the likeliest first: a laptop's address changes with the network."""
    known = [_read(path, PairedNotebook) for path in (config_folder() / "notebooks").glob("*.json")]
    return [each.key.encode() for each in sorted(known, key=lambda it: it.address != address)]


def _path(folder: str, key: bytes) -> Path:
    return config_folder() / folder / f"{key.hex()}.json"


def _write(path: Path, record: _Record, replace: bool = True) -> None:
    try:
        path.parent.mkdir(mode=PRIVATE_MODE, parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent)  # Readable by the user alone.
        with open(descriptor, "wb") as file:
            file.write(msgspec.json.encode(record))
        if replace:
            whole_files.replace(Path(draft), path)
            return
        with contextlib.suppress(FileExistsError):  # Another process won the race.
            (os.rename if os.name == "nt" else os.link)(draft, path)
        Path(draft).unlink(missing_ok=True)
    except OSError as error:
        raise NbdistError(
            f"Cannot save {path} ({error.strerror}): set NBDIST_HOME to a folder you can write to."
        ) from None


def _read(path: Path, form: type[R]) -> R:
    try:
        stored = json.loads(path.read_bytes())  # Unlike msgspec, it takes Notepad's encodings.
        if msgspec.convert(stored, _Record).version > FORMAT:
            raise NbdistError(f"{path} was written by a newer nbdist: upgrade this one.")
        return msgspec.convert(stored, form)
    except (OSError, ValueError, msgspec.ValidationError):
        raise NbdistError(
            f"{path} cannot be read: delete it and pair the machines again."
        ) from None
