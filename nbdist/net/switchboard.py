"""Messages, calls and replies between the notebook, an agent and its ranks.

A message is any msgspec Struct, known by its class name. Each feature keeps its messages in a
module of its own and registers handlers for them on a `Switchboard`.
"""

import itertools
import secrets
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from nbdist.errors import NbdistError
from nbdist.protocol.frames import MAX_FRAME_BYTES

M = TypeVar("M", bound=Struct)
T = TypeVar("T")

_REPLY, _FAILURE = "reply", "failure"
_MAX_PAYLOAD_BYTES = MAX_FRAME_BYTES - 1024  # Encryption adds a little.
_MAX_REASON_CHARS = 100_000


class Unreadable(NbdistError):
    """A message is not of the form that its name promises."""


class Packet(Struct, array_like=True):
    kind: str
    body: Raw
    slots: tuple[int, ...]  # The machine's ranks that it is for, or from. None: the agent itself.
    call: int  # Not zero when an answer is due, and in that answer.

    def read(self, form: type[T]) -> T:
        try:
            return msgspec.msgpack.decode(self.body, type=form)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise Unreadable(
                f"A message ({self.kind}) could not be read ({error}): "
                "install one nbdist release everywhere."
            ) from None


_decoder = msgspec.msgpack.Decoder(Packet)


def pack(message: Struct, slots: Sequence[int] = (), call: int = 0) -> bytes:
    return _pack(type(message).__name__, message, slots, call)


def _pack(kind: str, body: object, slots: Sequence[int], call: int) -> bytes:
    """Every message passes here. An oversized one would close its link, and be resent for ever."""
    try:
        payload = msgspec.msgpack.encode((kind, body, slots, call))
    except UnicodeEncodeError as error:
        around = error.object[max(error.start - 20, 0) : error.start + 20]
        raise NbdistError(
            f"The text {around!r} cannot be sent, as {error.object[error.start]!r} is only half "
            "of a character (a lone surrogate): delete it, or type it again."
        ) from None
    except (msgspec.EncodeError, TypeError, OverflowError, RecursionError) as error:
        raise NbdistError(
            f"A message ({kind}) cannot be sent ({describe(error)}): use plainer values."
        ) from None
    if len(payload) > _MAX_PAYLOAD_BYTES:
        raise NbdistError(
            f"That is too large to send at once ({len(payload) / 2**20:.0f} MiB; it must be under "
            f"{MAX_FRAME_BYTES // 2**20}): move data with %dist_push, %dist_pull or a collective."
        )
    return payload


def unpack(payload: bytes | memoryview) -> Packet:
    return _decoder.decode(payload)


class Caller:
    """Who sent a message, and the way to answer, now or later and from any thread."""

    def __init__(
        self, send: Callable[[bytes], None], slots: Sequence[int], call: int, rank: int = -1
    ) -> None:
        self._send, self._slots, self._call = send, slots, call
        self.rank = rank  # Known in the notebook only.

    def reply(self, value: object = None) -> None:
        if self._call:
            try:
                payload = _pack(_REPLY, value, self._slots, self._call)
            except NbdistError as error:
                self.fail(str(error))
            else:
                self._send(payload)

    def fail(self, reason: str) -> None:
        if self._call:
            reason = sendable(reason[:_MAX_REASON_CHARS])
            self._send(_pack(_FAILURE, reason, self._slots, self._call))

    def answer(self, work: Callable[[], object]) -> None:
        """Reply with what `work` returns, or fail with what it raises."""
        try:
            self.reply(work())
        except Exception as error:
            self.fail(describe(error))


def describe(error: BaseException) -> str:
    return str(error) if isinstance(error, NbdistError) else f"{type(error).__name__}: {error}"


def sendable(text: str) -> str:
    """`text` without lone surrogates, which UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


class _Pending(Future[T], Generic[T]):
    def __init__(self, form: Any) -> None:
        super().__init__()
        self.form = form


class Switchboard:
    """Hands each packet to its handler, and each answer to the call that awaits it."""

    def __init__(self) -> None:
        self._handlers: dict[str, tuple[Any, Callable[[Any, Caller], object]]] = {}
        self._pending: dict[tuple[int, Hashable], _Pending[Any]] = {}
        self._lock = threading.RLock()
        # A random start, so that an answer meant for an earlier notebook matches nothing.
        self._calls = itertools.count(secrets.randbits(60) + 1)

    def on(self, form: type[M], handler: Callable[[M, Caller], object]) -> None:
        """Call `handler` on the I/O thread, where it must not block. It answers by itself."""
        self._handlers[form.__name__] = form, handler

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
        future: _Pending[Any] = _Pending(form)
        with self._lock:
            self._pending[call, source] = future
        future.add_done_callback(lambda _: self._forget(call, source))
        return future

    def _forget(self, call: int, source: Hashable) -> None:
        with self._lock:
            self._pending.pop((call, source), None)

    def abandon(self, source: Hashable, reason: str) -> None:
        """Fail the calls that `source` will never answer."""
        with self._lock:
            orphans = [future for key, future in self._pending.items() if key[1] == source]
        for future in orphans:
            with suppress(InvalidStateError):
                future.set_exception(NbdistError(reason))

    def dispatch(self, packet: Packet, source: Hashable, caller: Caller) -> None:
        if packet.kind in (_REPLY, _FAILURE):
            self._resolve(packet, source)
        elif packet.kind not in self._handlers:
            caller.fail(f"{packet.kind} is not understood: install one nbdist release everywhere.")
        else:
            form, handler = self._handlers[packet.kind]
            try:
                handler(packet.read(form), caller)
            except Exception as error:
                if not packet.call:
                    raise
                caller.fail(describe(error))

    def _resolve(self, packet: Packet, source: Hashable) -> None:
        future = self._pending.get((packet.call, source))
        if future is None:
            return
        with suppress(InvalidStateError):  # Cancelled meanwhile.
            try:
                if packet.kind == _FAILURE:
                    raise NbdistError(packet.read(str))
                future.set_result(packet.read(future.form))
            except NbdistError as error:
                future.set_exception(NbdistError(str(error)))


def result_of(future: Future[T], check: Callable[[], object] = lambda: None) -> T:
    """Wait in slices, since Stop cannot break a lock's wait on Windows. `check` may raise."""
    try:
        while True:
            with suppress(TimeoutError):
                future.exception(0.05)
                return future.result()
            check()
    finally:
        future.cancel()
