"""Messages to another rank that belong to no call, and are heard whatever that rank is doing.

A notice is heard before any collective that its sender calls after it can complete there.
"""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from nbdist.group.coordinator import Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.rules.messages import Message, Notice
from nbdist.protocol import encoding

M = TypeVar("M", bound=encoding.Message)


class Notices:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._handlers: dict[str, tuple[Any, Callable[[int, Any], object]]] = {}
        self._deliver_others, coordinator.deliver = coordinator.deliver, self._receive

    def on(self, form: type[M], handler: Callable[[int, M], object]) -> None:
        """`handler` is given the sender too. It runs on any thread, with the group's lock."""
        self._handlers[encoding.tag_of(form)] = form, handler

    def send(self, ranks: Iterable[int], message: encoding.Message) -> None:
        """Never blocks. It arrives once, unless the rank is gone. This rank may be among them."""
        notice, coordinator = Notice(encoding.pack(message)), self._coordinator
        with held_interrupts, coordinator.lock:
            for rank in ranks:
                if rank == coordinator.rank:
                    self._receive(rank, notice)
                else:
                    coordinator.send(rank, notice)

    def _receive(self, rank: int, message: Message) -> None:
        if type(message) is not Notice:
            self._deliver_others(rank, message)
        elif (packet := encoding.unpack(message.packed)).tag in self._handlers:
            form, handler = self._handlers[packet.tag]
            handler(rank, packet.read(form))
