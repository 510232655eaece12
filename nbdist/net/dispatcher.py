"""Hands each packet to the handler of its tag, and each answer to the call that awaits it."""

import itertools
import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError, wait
from contextlib import suppress
from typing import Any, TypeVar

from nbdist.errors import NbdistError, describe
from nbdist.protocol.encoding import (
    FAILURE,
    REPLY,
    Message,
    Packet,
    pack_as,
    tag_of,
)

M = TypeVar("M", bound=Message)
R = TypeVar("R")

_MAX_REASON_CHARS = 100_000


class Caller:
    """Who sent a message, and the way to answer, now or later and from any thread."""

    def __init__(
        self, send: Callable[[bytes], None], slots: Sequence[int], call: int, rank: int = -1
    ) -> None:
        self._send, self._slots, self.call = send, slots, call
        self.rank = rank  # Known in the notebook only.

    def reply(self, value: object = None) -> None:
        """A value that cannot be sent fails the call, so that nobody waits for it."""
        if self.call:
            try:
                payload = pack_as(REPLY, value, self._slots, self.call)
            except NbdistError as error:
                self.fail(str(error))
            else:
                self._send(payload)

    def fail(self, reason: str) -> None:
        if self.call:
            self._send(pack_as(FAILURE, reason[:_MAX_REASON_CHARS], self._slots, self.call))

    def answer(self, work: Callable[[], object]) -> None:
        """Reply with what `work` returns, or fail with what it raises."""
        try:
            self.reply(work())
        except Exception as error:
            self.fail(describe(error))


class Dispatcher:
    def __init__(self) -> None:
        self._handlers: dict[str, tuple[Any, Callable[[Any, Caller], object]]] = {}
        self._pending: dict[tuple[int, Hashable], tuple[Future[Any], Any]] = {}
        self._lock = threading.RLock()
        # A random start, so that an answer meant for an earlier notebook matches nothing.
        self._calls = itertools.count(secrets.randbits(60) + 1)

    def on(self, form: type[M], handler: Callable[[M, Caller], object]) -> None:
        """Call `handler` on the I/O thread, where it must not block. It answers by itself."""
        self._handlers[tag_of(form)] = form, handler

    def serve(
        self,
        form: type[M],
        work: Callable[[M], object],
        run: Callable[[Callable[[], None]], object] = lambda task: task(),
    ) -> None:
        """Answer each such message with `work(message)`, on the thread that `run` chooses."""
        self.on(form, lambda message, caller: run(lambda: caller.answer(lambda: work(message))))

    def new_call(self) -> int:
        return next(self._calls)

    def expect(self, call: int, source: Hashable, form: Any) -> Future[Any]:
        """The answer of `source` to `call`, decoded as `form`. Cancel it to stop caring."""
        future: Future[Any] = Future()
        with self._lock:
            self._pending[call, source] = future, form
        future.add_done_callback(lambda _: self._forget(call, source))
        return future

    def _forget(self, call: int, source: Hashable) -> None:
        with self._lock:
            self._pending.pop((call, source), None)

    def abandon(self, source: Hashable, reason: str) -> None:
        """Fail the calls that `source` will never answer."""
        with self._lock:
            orphans = [future for key, (future, _) in self._pending.items() if key[1] == source]
        for future in orphans:
            with suppress(InvalidStateError):
                future.set_exception(NbdistError(reason))

    def dispatch(self, packet: Packet, source: Hashable, caller: Caller) -> None:
        if packet.tag in (REPLY, FAILURE):
            self._resolve(packet, source)
        elif packet.tag not in self._handlers:
            caller.fail(f"{packet.tag} is not understood: install one nbdist release everywhere.")
        else:
            form, handler = self._handlers[packet.tag]
            try:
                handler(packet.read(form), caller)
            except Exception as error:
                if not packet.call:
                    raise
                caller.fail(describe(error))

    def _resolve(self, packet: Packet, source: Hashable) -> None:
        if (pending := self._pending.get((packet.call, source))) is None:
            return
        future, form = pending
        with suppress(InvalidStateError):  # Cancelled meanwhile.
            try:
                if packet.tag == FAILURE:
                    raise NbdistError(packet.read(str))
                future.set_result(packet.read(form))
            except NbdistError as error:
                future.set_exception(NbdistError(str(error)))


def is_settled(future: Future[Any]) -> bool:
    """Waits, but only for a slice of time: Stop cannot break a lock's wait on Windows."""
    return future.done() or bool(wait([future], 0.05).done)


def result_of(future: Future[R], check: Callable[[], object] = lambda: None) -> R:
    """`check` may raise, to end the wait."""
    try:
        while not is_settled(future):
            check()
        return future.result()
    finally:
        future.cancel()
