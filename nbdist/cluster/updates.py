"""Giving this notebook's nbdist to the paired workers that have another."""

from functools import cache

import msgspec

from nbdist.machine import own_package
from nbdist.net import keys
from nbdist.protocol.frames import Hello
from nbdist.protocol.text import encode_escaping
from nbdist.protocol.updates import FROZEN, CodeOffer, CodeRequest

# Read now, because a `git pull` later on changes the files but not the code that this kernel runs.
_FILES = list(own_package.read_files())
DIGEST = own_package.digest_of(_FILES)

_BEFORE_UPDATES = (b"nbdist/1", b"nbdist/2")


_requirements = cache(own_package.requirements)
_package = cache(lambda: own_package.zip_of(_FILES))


class Updates:
    def __init__(self) -> None:
        self.notebook = ""  # As in `CodeOffer`.
        self.news: dict[bytes, str] = {}  # By a worker's key. Replaced whole, as others read it.
        self._failed: set[bytes] = set()  # The keys of workers that could not run our code.

    def answer(self, key: bytes, asked: memoryview) -> list[bytes]:
        """Raises ValueError for anything malformed."""
        try:
            request = msgspec.msgpack.decode(asked, type=CodeRequest)
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None
        host, is_current = keys.worker_name(key), DIGEST in request.have
        news = "" if is_current else f"{host} was sent this notebook's nbdist."
        if request.problem:
            self._failed.add(key)
            news = (
                f"{host} cannot run this notebook's nbdist, and keeps its old one. It tries again "
                f"for the next cluster.\n{request.problem}"
            )
        self.news = self.news | {key: news}
        offer = CodeOffer(DIGEST, _requirements(), self.notebook)
        return [FROZEN, encode_escaping(offer), b"" if is_current else _package()]

    def note_other_protocol(self, protocol: bytes, key: bytes, host: str) -> None:
        """A worker of any later release has a supervisor, which asks for this one by itself."""
        if protocol in _BEFORE_UPDATES:
            news = (
                "A machine with another nbdist release was turned away: install this one there. "
                f"{host} needs one last `git pull`, and its worker started again. "
                "From then on it follows the notebook by itself."
            )
            self.news = self.news | {key: news}

    def displaces(self, key: bytes, hello: Hello) -> bool:
        """Whether that agent was started for another notebook or other code, and must give way."""
        if hello.held and hello.held.used:  # Its variables matter more than an update.
            return bool(hello.notebook and self.notebook and hello.notebook != self.notebook)
        return bool(hello.digest) and (hello.notebook != self.notebook or self.is_due(key, hello))

    def is_due(self, key: bytes, hello: Hello) -> bool:
        """A local agent has no digest."""
        return hello.digest not in ("", DIGEST) and key not in self._failed
