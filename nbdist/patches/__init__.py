"""Changes to other people's code. Each has a row in `table.py`, and can be undone."""

import functools
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType
from typing import Any

from nbdist.patches import checking, import_hook
from nbdist.patches.table import TARGETS


class Patches(ExitStack):
    """`close` undoes them, the latest first. `callback` adds any other step to undo."""

    def set(self, owner: object, name: str, value: object) -> Any:
        """Returns what stood there before. A function takes over its name and signature."""
        if target := checking.target_of(owner, name):
            checking.check(target)
        else:
            warnings.warn(f"Add {name} of {owner} to nbdist/patches/table.py.", stacklevel=1)
        original = getattr(owner, name)
        if isinstance(value, FunctionType):
            functools.update_wrapper(value, original, updated=())
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # It came from the class.
            self.callback(delattr, owner, name)
        setattr(owner, name, value)
        return original

    def around(self, instance: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Patch one object's method, which a subclass may have overridden. Called as by `wrap`."""
        self.set(instance, name, functools.partial(wrapper, getattr(instance, name)))

    def wrap(self, path: str, wrapper: Callable[..., Any]) -> None:
        """Patch a function of the table once its module is imported, which this never does.

        `wrapper` is given the original, and then the call's arguments. If the library no longer
        has the function, that is reported, and its import goes on.
        """
        target = TARGETS[path]

        def patch() -> None:
            def call(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            checking.check(target)
            if hasattr(owner := checking.owner_of(target), target.name):
                original = self.set(owner, target.name, call)

        self.callback(import_hook.on_import(target.module, patch))

    def check_table(self) -> None:
        """Report each row that does not fit its library, now or when that is imported."""
        for target in TARGETS.values():
            for module in {target.library, target.module}:
                check = functools.partial(checking.check, target)
                self.callback(import_hook.on_import(module, check))
