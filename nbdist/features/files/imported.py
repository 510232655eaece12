"""Which source files of its working folder a rank has imported, and what they held then."""

import contextlib
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType

from nbdist.features.files.messages import ModulesInUse, ModuleSource


def source_at(file: Path) -> ModuleSource:
    text = file.read_bytes().replace(b"\r\n", b"\n")  # Git on Windows changes line ends.
    return ModuleSource(hashlib.sha256(text).digest(), file.stat().st_mtime)


class Imported:
    def __init__(self, folder: Path, send: Callable[[ModulesInUse], object]) -> None:
        self._folder, self._send = folder, send
        self._lock, self._seen = threading.Lock(), set(sys.modules)
        self._own: dict[str, tuple[object, str]] = {}  # By name: its spec, and its file's path.
        self._sources: dict[str, ModuleSource] = {}

    def report(self) -> None:
        """After each cell and reload. A reload gives a module a new spec."""
        with self._lock:
            self._read(
                [name for name, (spec, _) in self._own.items() if _spec_of(name) is not spec]
            )
        self.notice_imports()

    def notice_imports(self) -> None:
        """Also during a cell, since the file may be edited before that ends."""
        with self._lock:
            if len(self._seen) != len(sys.modules):
                before, self._seen = self._seen, set(sys.modules)
                self._read(self._seen - before - self._own.keys())

    def is_outdated(self, path: str) -> bool:
        known = self._sources.get(path)
        return known is not None and known.digest != source_at(self._folder / path).digest

    def _read(self, names: Iterable[str]) -> None:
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
