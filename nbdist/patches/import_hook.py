"""Acting when a module is imported, which may be in the middle of any cell."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_actions: dict[str, list[Callable[[], object]]] = {}


def on_import(module: str, action: Callable[[], object]) -> Callable[[], None]:
    """Runs `action` after the module's own code, or at once if it is imported already.

    Returns what cancels it.
    """
    if sys.modules.get(module):
        action()
    if _ImportHook not in sys.meta_path:
        sys.meta_path.insert(0, _ImportHook)
    _actions.setdefault(module, []).append(action)
    return lambda: _actions[module].remove(action)


class _ImportHook:
    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if not _actions.get(name):
            return None
        others = sys.meta_path[sys.meta_path.index(_ImportHook) + 1 :]
        spec = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # A zip file has one loader for all its modules.
                    for action in list(_actions[name]):
                        action()

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
