"""Which source files of its working folder a rank has imported, and what they held then."""

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from nbdist.features.files.messages import ModulesInUse, Source


def source_at(file: Path) -> Source:
    text = file.read_bytes().replace(b"\r\n", b"\n")  # Git on Windows changes line ends.
    return Source(hashlib.sha256(text).digest(), file.stat().st_mtime)


class Imported:
    def __init__(self, folder: Path, send: Callable[[ModulesInUse], object]) -> None:
        self._folder, self._send = folder, send
        self._seen = set(sys.modules)
        self._own: dict[str, tuple[object, str]] = {}  # By name: its spec, and its file's path.
        self._sources: dict[str, Source] = {}

    def report(self) -> None:
        """After each cell, so it looks only at what has changed."""
        # A reload gives a module a new spec.
        names = [name for name, (spec, _) in self._own.items() if _spec_of(name) is not spec]
        if len(self._seen) != len(sys.modules):
            before, self._seen = self._seen, set(sys.modules)
            names += self._seen - before
        sources = dict(self._sources)
        for name in names:
            if known := self._own.pop(name, None):
                sources.pop(known[1], None)
            with contextlib.suppress(OSError):
                if path := self._path_of(spec := _spec_of(name)):
                    sources[path], self._own[name] = source_at(self._folder / path), (spec, path)
        if sources != self._sources:
            self._sources = sources
            self.repeat()

    def repeat(self) -> None:
        self._send(ModulesInUse(self._sources))

    def _path_of(self, spec: object) -> str:
        file, prefix = getattr(spec, "origin", None), os.path.join(self._folder, "")
        if not isinstance(file, str) or not file.startswith(prefix) or not file.endswith(".py"):
            return ""
        path = file.removeprefix(prefix).replace(os.sep, "/")
        return "" if "site-packages/" in path or path.startswith(("nbdist/", ".")) else path


def _spec_of(name: str) -> object:
    module = sys.modules.get(name)  # Not getattr, which would wake lazy modules.
    return vars(module).get("__spec__") if type(module) is ModuleType else None
