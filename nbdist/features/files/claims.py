"""Keeping a notebook from replacing the files of another, which works in the same folder.

Each of a worker's agents records what its notebook has uploaded, where the others can read it.
"""

import contextlib
import hashlib
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from nbdist.agent.agent_host import AgentHost
from nbdist.disk.copying import PARTIAL_SUFFIX, explained
from nbdist.disk.paths import inside
from nbdist.errors import NbdistError
from nbdist.features.files.messages import ClaimFiles
from nbdist.machine.folders import config_folder
from nbdist.machine.whole_files import write_whole
from nbdist.protocol.supervision import AgentState
from nbdist.wording import notebook_title


class _Claimed(Struct):
    origins: dict[str, str]  # As in `ClaimFiles`.
    version: Literal[1] = 1


class Claims:
    def __init__(self, host: AgentHost, notebook: str, port: int) -> None:
        self._host, self._file = host, self._file_of(host, notebook, port)
        self._origins: dict[str, str] = {}
        with contextlib.suppress(OSError):
            self._file.unlink()  # An earlier agent's, whose ranks have ended.

    def claim(self, request: ClaimFiles) -> None:
        replaced = [it for it in request.changed if inside(self._host.folder, it).exists()]
        for other in self._host.other_agents:
            if other.ranks and replaced:
                self._check(other, {path: request.origins[path] for path in replaced})
        if not request.origins.items() <= self._origins.items():
            self._origins |= request.origins
            text, draft = (
                msgspec.json.encode(_Claimed(self._origins)),
                self._file.with_suffix(PARTIAL_SUFFIX),
            )
            with explained("write", self._file):
                self._file.parent.mkdir(exist_ok=True)
                write_whole(self._file, draft, lambda file: file.write(text))

    def _check(self, other: AgentState, replaced: dict[str, str]) -> None:
        """Two notebooks of one project upload the same file, and either may bring its next edit."""
        theirs = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            text = self._file_of(self._host, other.notebook, other.port).read_bytes()
            theirs = msgspec.json.decode(text, type=_Claimed).origins
        shared = [it for it, laptop in other.shares if self._host.shares.get(it) != laptop]
        for path, origin in replaced.items():
            is_shared = any(map(inside(self._host.folder, path).is_relative_to, shared))
            if theirs.get(path, origin) != origin or (is_shared and path not in self._origins):
                raise NbdistError(
                    f"Another notebook ({notebook_title(other.notebook, other.port)}) uses its own "
                    f"{path} in {self._host.folder}, so nothing was uploaded: choose another name "
                    "with --as, or end that notebook's ranks."
                )

    @staticmethod
    def _file_of(host: AgentHost, notebook: str, port: int) -> Path:
        name = hashlib.sha256(ascii((str(host.folder), notebook, port)).encode()).hexdigest()[:20]
        return config_folder() / "uploads" / f"{name}.json"
