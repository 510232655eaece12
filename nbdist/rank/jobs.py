"""nbdist's own work that runs as a cell does, such as a script or a benchmark."""

from collections.abc import Callable
from typing import Any, TypeVar

from nbdist.protocol.encoding import Job, tag_of, unpack
from nbdist.protocol.text import encode_escaping

J = TypeVar("J", bound=Job[Any])


class Jobs:
    def __init__(self) -> None:
        self._workers: dict[str, tuple[Any, Callable[[Any], object]]] = {}

    def serve(self, form: type[J], work: Callable[[J], object]) -> None:
        self._workers[tag_of(form)] = form, work

    def run(self, packed: bytes) -> bytes:
        """Returns the result, encoded."""
        packet = unpack(packed)
        form, work = self._workers[packet.tag]
        return encode_escaping(work(packet.read(form)))
