"""Changing a library's module as it is imported, which may be in the middle of any cell."""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

from nbdist.patches import Patches

Changes = Mapping[str, Callable[[ModuleType], None]]  # By the module's full name.


def after_import(patches: Patches, changes: Changes) -> None:
    finder = _ChangingFinder(changes)
    sys.meta_path.insert(0, finder)
    patches.callback(sys.meta_path.remove, finder)


class _ChangingFinder(MetaPathFinder):
    def __init__(self, changes: Changes) -> None:
        self._changes = changes

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._changes else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_change(module: ModuleType) -> None:
                execute(module)
                self._changes[name](module)

            spec.loader.exec_module = execute_and_change  # type: ignore[method-assign]
        return spec
