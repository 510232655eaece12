"""Which libraries a rank has imported, and at which versions."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import FunctionType, ModuleType

from packaging.utils import canonicalize_name

from nbdist.features.install.messages import CheckLibraries, LibrariesChecked, LibrariesInUse
from nbdist.machine.package_moves import JOURNAL
from nbdist.machine.packages import Package, installed_packages, modules_of
from nbdist.rank.rank_host import RankHost

_WATCH_SECONDS = 1


def install(host: RankHost) -> None:
    libraries = LoadedLibraries(host)
    host.shell.events.register("post_execute", libraries.report)
    host.every(_WATCH_SECONDS, libraries.watch)
    host.serve(CheckLibraries, libraries.check)


class LoadedLibraries:
    def __init__(self, host: RankHost) -> None:
        self._host, self._lock = host, threading.Lock()
        self._installed = installed_packages()
        self._folders = list(filter(None, sys.path))
        self._stamps = list(self._folder_stamps())
        self._loaded: dict[str, Package] = {}
        self._note_loaded()
        self._at_start = set(self._loaded)
        self._variables = set(host.namespace)
        self._named: set[str] = set()  # Top-level modules.
        self._watched = self._counted = len(sys.modules)
        self._sent = LibrariesInUse({}, [], {})

    def watch(self) -> None:
        """A cell may import and then train for hours. This waits for a pause in its imports."""
        before, self._watched = self._watched, len(sys.modules)
        if before == self._watched:
            self.report()

    def check(self, request: CheckLibraries) -> LibrariesChecked:
        self.report(anyway=True)
        installed, new = self._installed, set(request.new)
        # Libraries such as transformers look only once for the packages that they can use.
        unaware = [
            name
            for name in (installed.keys() & self._sent.named) - self._at_start
            if name not in self._sent.outdated
            if new and new & {canonicalize_name(it.name) for it in installed[name].all_needs()}
        ]
        return LibrariesChecked({name: it.version for name, it in installed.items()}, unaware)

    def report(self, anyway: bool = False) -> None:
        with self._lock:
            stamps, count = list(self._folder_stamps()), len(sys.modules)
            is_stale = (anyway or stamps != self._stamps) and not JOURNAL.exists()
            if not (self._note_variables() or anyway or is_stale or count != self._counted):
                return
            if is_stale:
                self._note_loaded()  # What it imported until now has the old version.
                self._installed, self._stamps = installed_packages(), stamps
                for folder in self._folders:  # A finder would miss a change within a clock tick.
                    sys.path_importer_cache.pop(folder, None)
            self._counted = count
            self._note_loaded()
            if (libraries := self._in_use()) != self._sent or anyway:
                self._sent = libraries
                self._host.send(libraries)

    def _folder_stamps(self) -> Iterator[int]:
        for folder in self._folders:
            with suppress(OSError):
                yield os.stat(folder).st_mtime_ns

    def _note_variables(self) -> bool:
        known, namespace = len(self._named), self._host.namespace
        new = set(namespace) - self._variables
        self._variables |= new
        for value in map(namespace.get, new):
            if issubclass(type(value), ModuleType):
                self._named.add(_facts(value).get("__name__", "").partition(".")[0])
            elif issubclass(type(value), type | FunctionType):
                self._named.add(str(getattr(value, "__module__", "")).partition(".")[0])
        return len(self._named) != known

    def _note_loaded(self) -> None:
        for name, package in self._installed.items():
            if name not in self._loaded and _is_imported(package):
                self._loaded[name] = package

    def _in_use(self) -> LibrariesInUse:
        named = [
            name
            for name, package in self._loaded.items()
            if any(it.partition(".")[0] in self._named for it in modules_of(package))
        ]
        versions = {
            name: package.version
            for name, package in self._loaded.items()
            if name in named or name not in self._at_start
        }
        outdated = {
            name: now.version
            for name, package in self._loaded.items()
            if (now := self._installed.get(name, package)).version != package.version
        }
        return LibrariesInUse(versions, named, outdated)


def _is_imported(package: Package) -> bool:
    """And not merely a module of the same name, from the working folder."""
    return any(
        str(_facts(sys.modules[name]).get("__file__")).startswith(str(package.folder))
        for name in modules_of(package)
        if name in sys.modules
    )


def _facts(module: object) -> dict[str, str]:
    try:
        return object.__getattribute__(module, "__dict__")  # getattr would wake a lazy module.
    except AttributeError:
        return {}
