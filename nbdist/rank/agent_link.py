"""A rank's connection to its agent, and through it to the notebook."""

import threading
from concurrent.futures import Future
from typing import TypeVar

import zmq

from nbdist.net.dispatcher import Caller, Dispatcher, result_of
from nbdist.net.loop import Loop, Task, waiting_messages
from nbdist.net.sockets import new_socket
from nbdist.protocol.encoding import Message, Request, pack, reply_type, unpack
from nbdist.protocol.launch import Launch
from nbdist.protocol.messages import NewNotebook
from nbdist.transfer.channel import RequestChannel
from nbdist.transfer.table import Transfers

R = TypeVar("R")


class AgentLink(RequestChannel):
    """Any thread may send. Handlers run on the listener's thread, even during a cell."""

    def __init__(self, launch: Launch) -> None:
        self.loop = Loop()
        self.dispatcher = Dispatcher()
        self.transfers = Transfers(self.dispatcher)
        self._slots = (launch.slot,)
        self._lock = threading.RLock()
        self.thread: threading.Thread | None = None
        context = zmq.Context()  # Not the shared one, which the user's code may end.
        self._outbound, self._inbound = (new_socket(context, zmq.DEALER) for _ in range(2))
        for socket, name in ((self._outbound, launch.outbound), (self._inbound, launch.inbound)):
            socket.routing_id = name
            socket.immediate = True  # So the first send waits until the agent can answer.
            socket.connect(launch.endpoint)
        self._inbound.send(b"")
        self.loop.watch(self._inbound, self._read)
        self.dispatcher.on(NewNotebook, self._forget_notebook)

    def _forget_notebook(self, *_: object) -> None:
        self.dispatcher.abandon(None, "The notebook restarted.")
        self.transfers.reset()

    def listen(self) -> None:
        # Made only now: ipykernel 6.29 never runs a thread that was made before the kernel.
        self.thread = threading.Thread(target=self.loop.run, name="nbdist-link", daemon=True)
        self.thread.start()

    def send(self, message: Message) -> None:
        self._send(pack(message, self._slots))

    def call(self, request: Request[R]) -> Future[R]:
        """Ask the notebook. The answer takes as long as the notebook is away."""
        call = self.dispatcher.new_call()
        payload = pack(request, self._slots, call)
        answer = self.dispatcher.expect(call, None, reply_type(type(request)))
        self._send(payload)
        return answer

    def wait(self, pending: Future[R], pulse: Task) -> R:
        return result_of(pending, pulse)

    def _send(self, payload: bytes) -> None:
        # One frame, so that Stop cannot fall between the parts of a message.
        with self._lock:
            self._outbound.send(payload, copy=False)

    def _read(self) -> None:
        for (frame,) in waiting_messages(self._inbound):
            packet = unpack(frame.buffer)
            self.dispatcher.dispatch(packet, None, Caller(self._send, self._slots, packet.call))
