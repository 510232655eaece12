"""Messages between ranks as tensors, on any process group: torch's own as well as nbdist's."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist

from nbdist.errors import NbdistError, describe
from nbdist.protocol.encoding import Message, Request, reply_type
from nbdist.protocol.text import encode_escaping

T = TypeVar("T")

_FIRST_BYTES = 1024  # A gather of what fits here takes one call, and anything longer two.


class GroupCarrier:
    # Sends block, so only one request is in flight, and large chunks make up for that.
    CHUNK_BYTES = 8 * 2**20

    def __init__(
        self, group: dist.ProcessGroup, members: Sequence[int], device: torch.device, tag: int
    ) -> None:
        """It calls the group's own methods, so torch need not know of the group."""
        self._group, self._members, self._device, self._tag = group, members, device, tag

    def gather(self, value: T) -> dict[int, T]:
        def swap(data: bytes, size: int) -> list[bytearray]:
            tensor = self._tensor(data.ljust(size, b"\0"))
            parts = [torch.empty_like(tensor) for _ in self._members]
            self._group.allgather([parts], [tensor]).wait()
            return [_bytes_of(part) for part in parts]

        data = encode_escaping(value)
        framed = len(data).to_bytes(8, "big") + data
        parts = swap(framed[:_FIRST_BYTES], _FIRST_BYTES)
        ends = [8 + int.from_bytes(part[:8], "big") for part in parts]
        if max(ends) > _FIRST_BYTES:
            parts = swap(framed, max(ends))
        return {
            rank: msgspec.msgpack.decode(part[8:end], type=type(value))
            for rank, part, end in zip(self._members, parts, ends, strict=True)
        }

    def ask(self, rank: int, message: Message) -> Any:
        """`rank` must be in `serve`."""
        self._send(rank, message)
        failure, answer = self._receive(rank, tuple[str, msgspec.Raw])
        if failure:
            raise NbdistError(f"rank {rank}: {failure}")
        form = reply_type(type(message)) if isinstance(message, Request) else None
        return msgspec.msgpack.decode(answer, type=form)

    def hang_up(self, rank: int) -> None:
        self._send(rank, None)

    def serve(self, rank: int, forms: Any, answer: Callable[[Any], object]) -> None:
        """Answer `rank` until it hangs up. `forms` is the union of what it may send."""
        while message := self._receive(rank, forms | None):
            try:
                reply = "", answer(message)
            except (NbdistError, OSError) as error:
                reply = describe(error), None
            self._send(rank, reply)

    def _send(self, rank: int, value: object) -> None:
        data = encode_escaping(value)
        for part in (len(data).to_bytes(8, "big"), data):
            self._group.send([self._tensor(part)], self._members.index(rank), self._tag).wait()

    def _receive(self, rank: int, form: Any) -> Any:
        size = int.from_bytes(self._take(rank, 8), "big")
        return msgspec.msgpack.decode(self._take(rank, size), type=form)

    def _take(self, rank: int, size: int) -> bytearray:
        tensor = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._group.recv([tensor], self._members.index(rank), self._tag).wait()
        return _bytes_of(tensor)

    def _tensor(self, data: bytes) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._device)


def _bytes_of(tensor: torch.Tensor) -> bytearray:
    data = bytearray(len(tensor))
    torch.frombuffer(data, dtype=torch.uint8).copy_(tensor)
    return data
