"""IPython's debugger, blind to the kernel around the user's code."""

from types import FrameType
from typing import Any

from IPython.core.debugger import InterruptiblePdb

from nbdist.group.callsite import cell_number_of


def _is_plumbing(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(("nbdist.", "IPython.", "ipykernel."))


def _runs_for_the_user(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") != "__main__":
        if _is_plumbing(frame):
            return False
        frame = frame.f_back
    return True


def _is_statement(frame: FrameType) -> bool:
    """IPython runs each statement of a cell as a call of its own."""
    code = frame.f_code
    return code.co_name == "<module>" and cell_number_of(code.co_filename) is not None


class RankDebugger(InterruptiblePdb):
    _has_paused = False

    def user_call(self, frame: FrameType, arguments: Any) -> None:
        if not _is_statement(frame):
            super().user_call(frame, arguments)

    def user_return(self, frame: FrameType, value: Any) -> None:
        if not _is_statement(frame):
            super().user_return(frame, value)
        elif not self._has_paused:  # That statement was breakpoint() itself.
            self.interaction(frame, None)

    def stop_here(self, frame: FrameType) -> bool:
        return _runs_for_the_user(frame) and super().stop_here(frame)

    def get_stack(self, *args: Any, **kwargs: Any) -> tuple[list[tuple[FrameType, int]], int]:
        stack, position = super().get_stack(*args, **kwargs)
        in_cell = [cell_number_of(frame.f_code.co_filename) is not None for frame, _ in stack]
        if not any(in_cell):
            return stack, position
        shown = [entry for entry in stack[in_cell.index(True) :] if not _is_plumbing(entry[0])]
        return shown, len(shown) - 1

    def interaction(self, frame: FrameType | None, cause: Any) -> None:
        self._has_paused, self._stopped = True, False
        super().interaction(frame, cause)
        if self._stopped:  # Some IPython releases swallow it, and the cell would run on.
            raise KeyboardInterrupt

    def _cmdloop(self) -> None:
        try:
            self.cmdloop()
        except KeyboardInterrupt:
            self._stopped = True
