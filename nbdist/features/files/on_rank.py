"""Making uploaded code take effect on a rank that has already imported it."""

import ast
import contextlib
import importlib
import importlib.util
import linecache
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from nbdist.errors import NbdistError, describe
from nbdist.features.files.hub import cache, loading
from nbdist.features.files.hub.messages import FindHubCache
from nbdist.features.files.imported import Imported
from nbdist.features.files.messages import ReloadModules, ReportModules
from nbdist.rank.rank_host import RankHost

_WATCH_SECONDS = 0.5


def install(host: RankHost) -> None:
    imported = Imported(host.folder, host.send)
    reloader = Reloader(host.folder, host.namespace, imported.is_outdated)

    def reload(request: ReloadModules) -> list[str]:
        try:
            return reloader.reload(request.paths)
        finally:
            imported.report()

    host.errands.serve(ReloadModules, "a module's reload", reload)
    host.shell.events.register("post_execute", imported.report)
    host.every(_WATCH_SECONDS, imported.notice_imports)
    host.on(ReportModules, lambda *_: imported.repeat())
    host.serve(FindHubCache, lambda _: str(cache.cache_folder()))
    loading.install(host.patches)


class Reloader:
    def __init__(
        self,
        folder: Path,
        namespace: dict[str, Any],
        is_outdated: Callable[[str], bool] = lambda path: False,
    ) -> None:
        self._folder, self._namespace, self._is_outdated = folder, namespace, is_outdated
        self._started = time.time_ns()
        self._stamps: dict[str, tuple[int, ...]] = {}  # Of each file, at its latest upload.
        self._changed: set[str] = set()  # Files whose modules are not among the owed yet.
        self._owed: set[str] = set()  # Modules whose reload has not succeeded yet.

    def reload(self, paths: list[str]) -> list[str]:
        """Reload the modules that changed, and after them the uploaded ones that import those."""
        importlib.invalidate_caches()
        for path in paths:
            with contextlib.suppress(FileNotFoundError):  # A rank's own code has deleted it.
                self._note_if_changed(file := _key(self._folder / path))
                if self._is_outdated(path):  # A shared file keeps its writer's time.
                    self._changed.add(file)
        changed = self._changed
        for file in changed:
            # Bytecode is matched to its source by size and whole seconds, so it can be stale.
            with contextlib.suppress(OSError):
                os.unlink(importlib.util.cache_from_source(file))
        if not changed and not self._owed:
            return []
        linecache.checkcache()
        modules = dict(self._uploaded_modules())
        imports = {name: set(_imports(it)) & modules.keys() for name, it in modules.items()}
        self._owed &= modules.keys()
        self._owed |= {name for name, it in modules.items() if _key(it.__file__) in changed}
        changed.clear()
        while users := {name for name in modules if imports[name] & self._owed} - self._owed:
            self._owed |= users
        reloaded = [name for name in _dependencies_first(imports) if name in self._owed]
        for name in reloaded:
            self._reload(modules[name])
            self._owed.discard(name)
        return reloaded

    def _note_if_changed(self, file: str) -> None:
        # Asked of the file itself: a local rank shares the notebook's folder, so nothing is sent.
        facts = os.stat(file)
        stamp = facts.st_ino, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns
        is_fresh = max(facts.st_mtime_ns, facts.st_ctime_ns) >= self._started
        if stamp != self._stamps[file] if file in self._stamps else is_fresh:
            self._changed.add(file)
        self._stamps[file] = stamp

    def _uploaded_modules(self) -> Iterator[tuple[str, ModuleType]]:
        names = {os.path.basename(file) for file in self._stamps}
        for name, module in list(sys.modules.items()):
            # Not getattr, which would wake lazy modules.
            facts = vars(module) if type(module) is ModuleType else {}
            file = os.path.normcase(facts.get("__file__") or "")
            candidate = facts.get("__spec__") and os.path.basename(file) in names
            if candidate and name == module.__spec__.name and _key(file) in self._stamps:  # type: ignore[union-attr]
                yield name, module

    def _reload(self, module: ModuleType) -> None:
        before = dict(vars(module))
        try:
            importlib.reload(module)
        except BaseException as error:  # Stop too.
            vars(module).clear()
            vars(module).update(before)
            raise NbdistError(
                f"{module.__name__} arrived, but its old code stays in use, as reloading it raised "
                f"{describe(error).rstrip('.: ')}. Mend it, and upload or share it again."
            ) from None
        # So that `from helpers import train` in an earlier cell gets the new code too.
        successors = {
            id(old): vars(module).get(name, old)
            for name, old in before.items()
            if isinstance(old, type | FunctionType) or hasattr(type(old), "cache_info")
        }
        for name, value in list(self._namespace.items()):
            self._namespace[name] = successors.get(id(value), value)


def _key(path: str | Path | None) -> str:
    return os.path.normcase(os.path.realpath(path or ""))


def _imports(module: ModuleType) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, ImportError):  # Its reload tells.
        for node in ast.walk(ast.parse(Path(module.__file__ or "").read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                written = "." * node.level + (node.module or "")
                source = importlib.util.resolve_name(written, module.__package__)
                for alias in node.names:
                    submodule = f"{source}.{alias.name}"
                    yield submodule if submodule in sys.modules else source


def _dependencies_first(imports: dict[str, set[str]]) -> list[str]:
    """Unlike graphlib, this puts up with modules that import each other."""
    seen: set[str] = set()

    def visit(name: str) -> Iterator[str]:
        if name not in seen:
            seen.add(name)
            for imported in sorted(imports[name]):
                yield from visit(imported)
            yield name

    return [each for name in imports for each in visit(name)]
