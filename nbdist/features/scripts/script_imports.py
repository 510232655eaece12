"""Giving a script the modules that lie beside it, and no other script's."""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType


@contextlib.contextmanager
def importing_from(folder: str) -> Iterator[None]:
    """A script in the working folder shares its modules with the cells. Others get their own."""
    home, working, path_before = Path(folder).resolve(), Path.cwd().resolve(), set(sys.path)
    apart = home != working
    importlib.invalidate_caches()
    cells_own = _loaded_from({working}) if apart else set()
    hidden = _unload({name for name in cells_own if _offers(folder, name)})
    loaded_before = set(sys.modules)
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
        if apart:
            added = {it: (working / it).resolve() for it in set(sys.path) - path_before}
            inside = {it: place for it, place in added.items() if place.is_relative_to(home)}
            # The working folder's too, since they may have imported the script's.
            _unload(_loaded_from({home, working, *inside.values()}) - loaded_before)
            sys.path[:] = [it for it in sys.path if it not in inside]
            sys.modules.update(hidden)


def _offers(folder: str, name: str) -> bool:
    spec = PathFinder.find_spec(name, [folder])
    return spec is not None and spec.has_location  # A bare folder of that name hides nothing.


def _loaded_from(folders: set[Path]) -> set[str]:
    """The top-level modules and packages that lie directly in these folders."""
    found = set()
    for name, module in list(sys.modules.items()):
        if "." in name or name in ("__main__", "nbdist") or type(module) is not ModuleType:
            continue
        facts = vars(module)  # Not getattr, which would wake lazy modules.
        places = [facts.get("__file__")]
        if "__path__" in facts:
            places = list(facts["__path__"] or ())
        if any(it and Path(os.path.dirname(it)).resolve() in folders for it in places):
            found.add(name)
    return found


def _unload(packages: set[str]) -> dict[str, ModuleType]:
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
