"""Changes to other people's code, made so that they can be undone."""

from contextlib import ExitStack
from typing import Any


class Patches(ExitStack):
    """`close` undoes them, the latest first. `callback` adds any other step to undo."""

    def set(self, owner: object, name: str, value: object) -> Any:
        """Returns what stood there before."""
        original = getattr(owner, name)
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # It came from the class.
            self.callback(delattr, owner, name)
        setattr(owner, name, value)
        return original
