"""Getting a notebook's nbdist, and keeping each in a folder of its own."""

import hashlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path

import msgspec

from nbdist.agent.finding_notebook import NotebookAddress
from nbdist.errors import NbdistError
from nbdist.machine import own_package, whole_files
from nbdist.machine.folders import updates_folder
from nbdist.machine.processes import ProcessTree, python_running
from nbdist.net import keys
from nbdist.net.sockets import ClientSocket, DialResult
from nbdist.protocol.text import encode_escaping
from nbdist.protocol.updates import FROZEN, CodeOffer, CodeRequest

_DIAL_SECONDS = 5
_TRANSFER_SECONDS = 60
_KEPT_SECONDS = 30 * 24 * 3600
_PROBLEM_CHARS = 1500


def ask(notebook: NotebookAddress, request: CodeRequest) -> tuple[CodeOffer | None, bytes]:
    """The offer is None from a notebook that is too old to make one. Raises ConnectionError."""
    address, port, key = notebook
    with closing(ClientSocket(address, port + 1, key, keys.identity())) as client:
        is_in = client.answer(_DIAL_SECONDS) is DialResult.ADMITTED
        reply = is_in and client.ask([FROZEN, encode_escaping(request)], _TRANSFER_SECONDS)
    if not reply:
        raise ConnectionError(f"The notebook at {address}:{port} stopped answering.")
    if reply[0].bytes != FROZEN:
        return None, b""
    return msgspec.msgpack.decode(reply[1].buffer, type=CodeOffer), reply[2].bytes


def tell_problem(notebook: NotebookAddress, offer: CodeOffer, problem: str) -> None:
    with suppress(ConnectionError):
        ask(notebook, CodeRequest([offer.digest], problem[-_PROBLEM_CHARS:]))


class Copies:
    """The copies of nbdist that this Python can run. Safe from any thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # An update's folder holds what this Python lacks, so no other can use it.
        self._suffix = "-" + hashlib.sha256(os.fsencode(sys.prefix + sys.version)).hexdigest()[:8]

    def by_digest(self) -> dict[str, Path]:
        found = {}
        with suppress(NbdistError):  # `install` says so, if the folder is ever needed.
            for folder in updates_folder().glob(f"*{self._suffix}"):
                found[folder.name.removesuffix(self._suffix)] = folder
        # Read each time: a `git pull` may have changed the clone under us.
        return found | {own_package.digest_of(own_package.read_files()): own_package.ROOT}

    def install(self, offer: CodeOffer, package: bytes, in_use: Collection[Path]) -> Path:
        """The folder gets its name only once it is whole. Raises NbdistError."""
        folder = updates_folder() / f"{offer.digest}{self._suffix}"
        try:
            with self._lock:
                _remove_old(in_use)
                if not folder.exists():
                    _unpack(package, offer.requirements, folder)
        except (OSError, zipfile.BadZipFile) as error:
            if not folder.exists():  # Or another worker on this machine was quicker.
                raise NbdistError(f"It could not be saved in {folder.parent}: {error}") from None
        return folder


def _unpack(package: bytes, requirements: list[str], folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, "new")
        zipfile.ZipFile(io.BytesIO(package)).extractall(draft)
        command = [*python_running("nbdist.supervisor.dependencies"), str(draft), *requirements]
        tree = ProcessTree(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        output, _ = tree.process.communicate()
        tree.end()
        if tree.process.returncode:
            raise NbdistError(output.decode(errors="replace").strip())
        whole_files.replace(draft, folder)


def _remove_old(in_use: Collection[Path]) -> None:
    for folder in set(updates_folder().iterdir()).difference(in_use):
        with suppress(OSError):
            if time.time() - folder.stat().st_mtime > _KEPT_SECONDS:
                remove(folder)


def note_use(folder: Path) -> None:
    if folder != own_package.ROOT:
        with suppress(OSError):
            os.utime(folder)


def remove(folder: Path) -> None:
    """It loses its name first, so that a part of it is never taken for the whole."""
    if folder != own_package.ROOT:
        with suppress(OSError):
            shutil.rmtree(folder.rename(folder.with_suffix(f".{time.time_ns()}")))
