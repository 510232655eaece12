"""The way to the process that holds the other end of a transfer."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Generator, Iterable
from typing import Any, TypeVar

from nbdist.disk.copying import Pulse
from nbdist.protocol.encoding import Message, Request

R = TypeVar("R")


class RequestChannel(ABC):
    # Requests in flight. 8 MiB keep 1 Gbit/s busy over a long round trip, and while a disk stalls.
    window = 8

    @abstractmethod
    def send(self, message: Message) -> None: ...

    @abstractmethod
    def call(self, request: Request[Any]) -> Any:
        """Gives what is pending, for `wait` and `cancel`."""

    @abstractmethod
    def wait(self, pending: Any, pulse: Pulse) -> Any: ...

    def cancel(self, calls: Collection[Any]) -> None:
        for call in calls:
            call.cancel()

    def ask(self, request: Request[R], pulse: Pulse = lambda: None) -> R:
        (answer,) = self.ask_each([request], pulse)
        return answer

    def ask_each(self, requests: Iterable[Request[R]], pulse: Pulse) -> Generator[R, None, None]:
        """The answers, in order. Closing it cancels the calls that are in flight."""
        calls: deque[Any] = deque()

        def oldest() -> R:
            answer = self.wait(calls[0], pulse)
            calls.popleft()
            return answer

        try:
            for request in requests:
                calls.append(self.call(request))
                if len(calls) == self.window:
                    yield oldest()
            while calls:
                yield oldest()
        finally:
            self.cancel(calls)


class BlockingChannel(RequestChannel):
    """To a function that answers one message at a time."""

    window = 1

    def __init__(self, answer: Callable[[Any], Any]) -> None:
        self._answer = answer

    def send(self, message: Message) -> None:
        self._answer(message)

    def call(self, request: Request[Any]) -> Any:
        return self._answer(request)

    def wait(self, pending: Any, pulse: Pulse) -> Any:
        return pending

    def cancel(self, calls: Collection[Any]) -> None:
        pass
