"""Every error that nbdist raises."""

from collections.abc import Sequence


class NbdistError(Exception):
    """A problem whose message says what happened and what to do."""

    def _render_traceback_(self) -> list[str]:
        # IPython's hook: nbdist's own frames would only bury the message.
        return [f"{type(self).__name__}: {self}"]


class RemoteError(NbdistError):
    """A cell failed on the ranks. `ranks` holds those that caused it."""

    def __init__(self, message: str, ranks: Sequence[int] = (), rendered: str = "") -> None:
        super().__init__(message)
        self.ranks = tuple(ranks)
        self._rendered = rendered

    def _render_traceback_(self) -> list[str]:
        return self._rendered.splitlines() or super()._render_traceback_()


class Stopped(KeyboardInterrupt):
    """The user stopped a cell. The message says where that left the ranks."""

    def _render_traceback_(self) -> list[str]:
        return str(self).splitlines()


Stopped.__name__ = "KeyboardInterrupt"  # Jupyter clients know a stopped cell by this name.


class CollectiveError(RuntimeError):
    """Raised on a rank when a collective, a send or a recv cannot complete."""


class CollectiveMismatch(CollectiveError):
    """The ranks asked for different things, so no data moved."""


class CollectiveAbandoned(CollectiveError):
    """A rank that the operation needs will never take part in it."""


class Deadlock(CollectiveError):
    """The ranks wait for each other in a circle."""


def first_line(error: BaseException) -> str:
    """torch's C++ adds its own stack to an error's message."""
    return str(error).strip().partition("\n")[0]


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, NbdistError) else f"{type(error).__name__}: {error}"
