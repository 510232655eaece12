"""Showing how far a transfer is, and saying what Stop left behind."""

import time
from collections.abc import Callable
from typing import Self

from nbdist.errors import Stopped
from nbdist.output.merge import Bundle
from nbdist.output.screen import Panel, Screen
from nbdist.wording import name_size, progress_line

_QUIET_SECONDS = 0.5
_FRAME_SECONDS = 0.25
_TERMINAL_FRAME_SECONDS = 3  # There, each frame is another line.


class ProgressPanel:
    """A bar that appears if the work takes a while, and gives way to one closing line."""

    def __init__(self, screen: Screen, what: str, if_stopped: str) -> None:
        self.total = 0
        self.name_total: Callable[[int], str] = name_size
        self.if_stopped = if_stopped
        self._panel, self._what = screen.panel(), what
        self._pause = _TERMINAL_FRAME_SECONDS if type(self._panel) is Panel else _FRAME_SECONDS
        self._done = 0
        self._shown = False
        self._next_frame = time.monotonic() + max(_QUIET_SECONDS, self._pause)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self.finish_if_shown(f"{self._what}: not finished.")
        if isinstance(error, KeyboardInterrupt):
            raise Stopped(f"KeyboardInterrupt: stopped. {self.if_stopped}") from None

    def advance(self, size: int = 0) -> None:
        self._done += size
        if time.monotonic() >= self._next_frame:
            self._next_frame, self._shown = time.monotonic() + self._pause, True
            bar = progress_line(self._what, self._done, self.total, self.name_total)
            self._panel.show(Bundle.of_text(bar if self.total else f"{self._what}…"))

    def reach(self, done: int) -> None:
        self.advance(done - self._done)

    def finish_if_shown(self, text: str) -> None:
        if self._shown:
            self.finish(text)

    def finish(self, text: str) -> None:
        self._panel.show(Bundle.of_text(text))
