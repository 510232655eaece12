"""The two ends of an encrypted connection: a server that checks keys, and its client."""

import contextlib
import enum
import errno
import select
import time
from collections.abc import Callable, Collection, Sequence
from socket import SO_ERROR, SOL_SOCKET, create_connection
from socket import socket as PlainSocket

import zmq
from zmq.utils.monitor import recv_monitor_message

from nbdist.errors import NbdistError
from nbdist.net.authenticator import Authenticator
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop, waiting_messages
from nbdist.protocol.frames import MAX_FRAME_BYTES

_ZEROMQ_GREETING = b"\xff"


def new_socket(context: zmq.Context, kind: int, max_frame: int = MAX_FRAME_BYTES) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.maxmsgsize = max_frame
    socket.sndhwm = 0  # Senders bound their own backlog; a full ZeroMQ queue would drop silently.
    return socket


class ServerSocket:
    """A listening socket that lets in only the public keys that `admits` accepts."""

    def __init__(
        self,
        loop: Loop,
        address: str,
        port: int,
        keys: KeyPair,
        admits: Callable[[bytes], bool],
        on_message: Callable[[bytes, bytes, list[zmq.Frame]], None],
        max_frame: int = MAX_FRAME_BYTES,
    ) -> None:
        """Port 0 takes a free one. `on_message` gets the sender's id, its key and the parts."""
        self._loop, self._admits, self._on_message = loop, admits, on_message
        # Its own context: the key check is per context, and ending one frees the port at once.
        self._context = zmq.Context()
        self._authenticator = Authenticator(self._context)
        self._socket = new_socket(self._context, zmq.ROUTER, max_frame)
        self._socket.curve_secretkey = keys.secret
        self._socket.curve_server = True
        self._socket.zap_domain = b"nbdist"
        self._socket.router_handover = True
        self._socket.router_mandatory = True
        try:
            self._socket.bind(f"tcp://{address}:{port or '*'}")
        except zmq.ZMQError as error:
            self._context.destroy()
            raise _cannot_listen(address, port, error) from None
        self.port = int(self._socket.getsockopt_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
        loop.watch(self._authenticator.socket, self._check_key)
        loop.watch(self._socket, self._read)

    def send(self, to: bytes, parts: Sequence[bytes | memoryview]) -> bool:
        """False if that peer is not connected."""
        try:
            self._socket.send_multipart([to, *parts], zmq.NOBLOCK)
        except zmq.ZMQError:
            return False
        return True

    def close(self) -> None:
        self._loop.unwatch(self._authenticator.socket)
        self._loop.unwatch(self._socket)
        self._context.destroy(linger=200)

    def _check_key(self) -> None:
        self._authenticator.take_request()
        self._authenticator.admit(self._admits, refuse_others=True)

    def _read(self) -> None:
        for sender, *parts in waiting_messages(self._socket):
            key = str(parts[0].get("User-Id"))
            self._on_message(sender.bytes, key.encode(), parts)


def _cannot_listen(address: str, port: int, error: zmq.ZMQError) -> NbdistError:
    if error.errno in (zmq.EADDRINUSE, errno.EACCES):
        return NbdistError(
            f"Port {port} is in use, perhaps by another notebook: run %dist_shutdown there, or "
            "choose another with --port (nbdist takes that port and the next)."
        )
    return NbdistError(
        f"Cannot listen on {address}:{port} ({error.strerror}): "
        "give one of this machine's addresses with --address."
    )


class DialResult(enum.Enum):
    """What became of an attempt to connect."""

    ADMITTED = enum.auto()
    REFUSED = enum.auto()  # Nothing listens there.
    SILENT = enum.auto()  # No answer at all, as behind a firewall.
    WRONG_KEY = enum.auto()  # Something listens, but not with the key that we expected.
    DENIED = enum.auto()  # It is the right listener, and it does not accept our key.


_ANSWERS = {
    zmq.EVENT_HANDSHAKE_SUCCEEDED: DialResult.ADMITTED,
    zmq.EVENT_CONNECT_RETRIED: DialResult.REFUSED,
    zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL: DialResult.WRONG_KEY,
    zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL: DialResult.WRONG_KEY,
    zmq.EVENT_HANDSHAKE_FAILED_AUTH: DialResult.DENIED,
}


class ClientSocket:
    """A socket that dials a server, and keeps dialling."""

    def __init__(
        self, address: str, port: int, their_key: bytes, keys: KeyPair, name: bytes = b""
    ) -> None:
        self.socket = new_socket(zmq.Context.instance(), zmq.DEALER)
        self.socket.curve_serverkey = their_key
        self.socket.curve_publickey, self.socket.curve_secretkey = keys
        self.socket.immediate = True
        self.socket.reconnect_ivl = 250
        if name:
            self.socket.routing_id = name
        self.events = self.socket.get_monitor_socket(sum(_ANSWERS))
        self.socket.connect(f"tcp://{address}:{port}")

    def answer(self, timeout: float) -> DialResult:
        """The outcome of the next attempt."""
        if not _readable(self.events, timeout):
            return DialResult.SILENT
        return _ANSWERS[recv_monitor_message(self.events)["event"]]  # type: ignore[index]

    def send(self, parts: Sequence[bytes | memoryview]) -> None:
        """Drops the message if the connection is down."""
        with contextlib.suppress(zmq.Again):
            self.socket.send_multipart(parts, zmq.NOBLOCK)

    def ask(self, parts: Sequence[bytes | memoryview], timeout: float) -> list[zmq.Frame] | None:
        if self.socket.poll(round(timeout * 1000), zmq.POLLOUT):
            self.send(parts)
            if _readable(self.socket, timeout):
                return self.socket.recv_multipart(copy=False)
        return None

    def close(self, linger: int = 0) -> None:
        self.socket.disable_monitor()
        self.events.close(0)
        self.socket.close(linger)


def greets(address: str, port: int, timeout: float) -> bool:
    """Whether what listens there speaks first, as a server does. Raises OSError if nothing does."""
    with create_connection((address, port), timeout) as connection, contextlib.suppress(OSError):
        return connection.recv(1) == _ZEROMQ_GREETING
    return False


def listening(endpoints: Collection[tuple[str, int]], timeout: float = 1) -> set[tuple[str, int]]:
    """Those that accept a connection first. It dials all at once, and sends nothing."""
    with contextlib.ExitStack() as stack:
        dialled = {}
        for endpoint in endpoints:
            probe = stack.enter_context(PlainSocket())
            probe.setblocking(False)
            if probe.connect_ex(endpoint) in (0, errno.EINPROGRESS, errno.EWOULDBLOCK):
                dialled[probe] = endpoint
        deadline, found = time.monotonic() + timeout, set[tuple[str, int]]()
        while dialled and not found and (left := deadline - time.monotonic()) > 0:
            _, done, failed = select.select([], dialled, dialled, left)
            for probe in {*done, *failed}:
                endpoint = dialled.pop(probe)
                if not probe.getsockopt(SOL_SOCKET, SO_ERROR):
                    found.add(endpoint)
        return found


def is_mute(address: str, port: int, timeout: float) -> bool:
    """Whether the port accepts a connection, and then closes it or does not greet."""
    try:
        return not greets(address, port, timeout)
    except OSError:
        return False


def _readable(socket: zmq.Socket, timeout: float) -> bool:
    deadline = time.monotonic() + timeout
    while not socket.poll(min(200, round(timeout * 1000))):  # Sliced for Ctrl-C on Windows.
        if time.monotonic() >= deadline:
            return False
    return True
