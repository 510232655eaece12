"""`sys.stdout` and `sys.stderr` of a rank: prompt when output is rare, batched when it floods."""

import contextlib
import io
import os
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from itertools import groupby

from nbdist.errors import NbdistError
from nbdist.net.dispatcher import result_of
from nbdist.output.print_buffer import PrintBuffer, encode
from nbdist.protocol.messages import MayPrint, Text
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.output_hooks import OutputHooks

_BATCH_SECONDS = 0.02
_BURST = 20  # Messages that may leave at once before batching sets in.
_MAX_BATCH_CHARS = 128 * 1024
_PACE_CHARS = 128 * 1024


class PrintSender:
    def __init__(
        self,
        link: AgentLink,
        origin: Callable[[], int],
        output_hooks: OutputHooks,
        buffer: PrintBuffer,
    ) -> None:
        self.forked = False
        self._buffer = buffer
        self._link, self._origin, self._output_hooks = link, origin, output_hooks
        self._lock = threading.RLock()
        self._pending: list[tuple[int, str, str, int]] = []
        self._pending_chars = 0
        self._quiet_from = 0.0  # When the messages sent so far will have been paid off.
        self._timer_set = False
        self._unpaced = 0
        self._permit: Future[None] | None = None
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "forked", True))

    def write(self, stream: str, text: str) -> None:
        if any(take(stream, text) for take in self._output_hooks.text):
            return
        with self._lock:
            self._pending.append((self._origin(), stream, text, self._buffer.write(text)))
            self._pending_chars += len(text)
            if self._pending_chars > _MAX_BATCH_CHARS:
                self.flush()
            elif text.endswith("\n"):
                self.offer()
            if self._pending and not self._timer_set:
                self._link.loop.after(_BATCH_SECONDS, self._on_timer)
                self._timer_set = True
        self.pace(len(text))

    def pace(self, size: int) -> None:
        """After so much output, wait until the notebook has read what came before it."""
        self._unpaced += size
        if self._unpaced > _PACE_CHARS and threading.current_thread() is not self._link.thread:
            self._unpaced = 0
            earlier, self._permit = self._permit, self._link.call(MayPrint())
            if earlier:
                with contextlib.suppress(NbdistError):  # The notebook restarted.
                    result_of(earlier)

    def offer(self) -> None:
        """Send now, unless too much has been sent lately."""
        if self._quiet_from - time.monotonic() < _BURST * _BATCH_SECONDS:
            self.flush()

    def flush(self) -> None:
        with self._lock:
            pending, self._pending, self._pending_chars = self._pending, [], 0
            for (cell, stream), writes in groupby(pending, lambda write: write[:2]):
                _, _, pieces, ends = zip(*writes, strict=True)
                text, blocks = "".join(pieces), tuple(_blocks(pieces))
                position = ends[-1] - len(encode(text))
                for start in range(0, len(text), _MAX_BATCH_CHARS):
                    part = text[start : start + _MAX_BATCH_CHARS]
                    position += len(encode(part))
                    self._link.send(Text(cell, stream, part, () if start else blocks, position))
            if pending:
                now = time.monotonic()
                paid = max(self._quiet_from, now) + _BATCH_SECONDS
                self._quiet_from = min(paid, now + (_BURST + 1) * _BATCH_SECONDS)

    def _on_timer(self) -> None:
        with self._lock:
            self._timer_set = False
            self.flush()


def _blocks(pieces: Iterable[str]) -> Iterator[tuple[int, int]]:
    """The writes that hold several lines, such as a table, which merging then keeps whole."""
    end = 0
    for piece in pieces:
        end += len(piece)
        if "\n" in piece[1:-1]:
            yield end - len(piece.lstrip("\n")), end


class _Unclosable(io.FileIO):
    def close(self) -> None:
        """A wrapper that the user puts around it closes it when dropped."""


class Stream(io.TextIOBase):
    encoding = "utf-8"
    errors = "backslashreplace"

    def __init__(self, prints: PrintSender, name: str, descriptor: int) -> None:
        self.name = f"<{name}>"
        self.buffer = _Unclosable(descriptor, "wb", closefd=False)
        self._prints, self._stream = prints, name

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if self._prints.forked:  # A loader's worker may not touch its parent's socket.
            self.buffer.write(encode(text))
        elif text:
            self._prints.write(self._stream, text)
        return len(text)

    def flush(self) -> None:
        if not self._prints.forked:
            self._prints.offer()

    def fileno(self) -> int:
        return self.buffer.fileno()

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Later cells still need it."""

    def reconfigure(self, **settings: object) -> None:
        """Scripts ask for UTF-8 or line buffering, and already have both."""


def flush_streams() -> None:
    """The user may have put buffered streams of their own in place of ours."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
