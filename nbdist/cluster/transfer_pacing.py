"""Pacing a transfer, and showing how far it is."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any, Self

from nbdist.cluster.messenger import Messenger
from nbdist.errors import Stopped
from nbdist.output.merge import Bundle
from nbdist.output.screen import Panel, Screen
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.wording import name_size, progress_line

# Enough to keep the link busy. The link itself lets Stop and status go first.
_WINDOW_BYTES = 4 * CHUNK_BYTES
_LEAST_BYTES = 16 * 1024  # What a request counts for, however small.
_QUIET_SECONDS = 0.5
_FRAME_SECONDS = 0.25
_TERMINAL_FRAME_SECONDS = 3  # There, each frame is another line.

Take = Callable[[Any], object]


class Window:
    """Requests in flight. Their answers are taken in order, and all of them before it closes."""

    def __init__(self, messenger: Messenger, advance: Callable[[int], object]) -> None:
        self._messenger, self._advance = messenger, advance
        self._flying: deque[tuple[Mapping[int, Future[Any]], int, Take | None]] = deque()
        self._bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            while self._flying and not failure:
                self._land()
        finally:
            # On a slow link, the next transfer would wait long behind what is left of this one.
            if left := [answer for answers, *_ in self._flying for answer in answers.values()]:
                self._messenger.give_up(left)

    def add(
        self, answers: Mapping[int, Future[Any]], size: int = 0, take: Take | None = None
    ) -> None:
        """`answers` are by rank. Returns when there is room for another request."""
        self._flying.append((answers, size, take))
        self._bytes += max(size, _LEAST_BYTES)
        while self._bytes >= _WINDOW_BYTES:
            self._land()

    def _land(self) -> None:
        answers, size, take = self._flying[0]
        landed = self._messenger.gather(answers, pulse=lambda: self._advance(0))
        self._flying.popleft()
        self._bytes -= max(size, _LEAST_BYTES)
        for answer in landed.values():
            if take:
                take(answer)
        self._advance(size)


class Progress:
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

    def finish_if_shown(self, text: str) -> None:
        if self._shown:
            self.finish(text)

    def finish(self, text: str) -> None:
        self._panel.show(Bundle.of_text(text))
