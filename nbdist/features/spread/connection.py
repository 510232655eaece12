"""Python values and tensors between a model's ranks, on sends that do not wait for their recv."""

import contextlib
import io
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nbdist.errors import CollectiveError, CollectiveMismatch
from nbdist.group.transport.staging import memory_of

_VERSION = 1
_LENGTH = 4
_INLINE = 32 << 10  # A tensor up to this size travels inside the pickle.
_CPU = torch.device("cpu")
IN_STEP = "Every rank must use a spread model in the same way, and in the same order."


class Connection:
    """For one use of a model. Its own `tag` keeps out what an earlier, failed one left behind."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        tag: int,
        ranks: Sequence[int],
        activity: str,
        explain: Callable[[CollectiveError], Exception],
    ) -> None:
        self.rank, self.ranks, self.activity = group.rank(), ranks, activity
        self.others = [rank for rank in ranks if rank != self.rank]
        self._group, self._tag, self._explain = group, tag, explain
        self._sends: list[dist.Work] = []
        self._sizes: dict[tuple[str, int], _FrameSize] = defaultdict(_FrameSize)

    def send(self, ranks: Iterable[int], subject: str, value: Any) -> None:
        if not (ranks := list(ranks)):
            return
        file = io.BytesIO()
        pickler = _TensorPickler(file)
        pickler.dump((_VERSION, self.activity, subject, value))
        data = bytearray((_LENGTH + file.tell()).to_bytes(_LENGTH) + file.getvalue())
        with self._explained():
            while self._sends and self._sends[0].is_completed():
                self._sends.pop(0).wait()
            for rank in ranks:
                size = self._sizes["to", rank]
                whole = torch.frombuffer(data.ljust(size.expected, b"\0"), dtype=torch.uint8)
                frames = [whole[: size.expected], whole[size.expected :], *pickler.large]
                size.note(len(data))
                self._sends += [
                    self._group.send([frame], rank, self._tag) for frame in frames if frame.numel()
                ]

    def receive(self, rank: int, subject: str, device: torch.device = _CPU) -> Any:
        def fetch(shape: Sequence[int], dtype: torch.dtype, data: bytes | None = None) -> Tensor:
            tensor = torch.empty(shape, dtype=dtype, device=_CPU)
            if data is None:
                self._group.recv([tensor], rank, self._tag).wait()
            elif data:
                memory_of(tensor)[:] = data
            return tensor

        with self._explained():
            size = self._sizes["from", rank]
            data = bytes(memory_of(fetch([size.expected], torch.uint8)))
            size.note(length := int.from_bytes(data[:_LENGTH]))
            if length > len(data):
                data += memory_of(fetch([length - len(data)], torch.uint8))
            unpickler = _TensorUnpickler(data[_LENGTH:], lambda *it: fetch(*it).to(device))
            *heading, value = unpickler.load()
        if heading != [_VERSION, self.activity, subject]:
            raise CollectiveMismatch(
                f"Rank {rank} is in {heading[1]} (at its {heading[2]}), but rank {self.rank} is "
                f"in {self.activity} (at its {subject}). {IN_STEP}"
            )
        return value

    def broadcast(self, source: int, subject: str, value: Any, device: torch.device = _CPU) -> Any:
        if self.rank != source:
            return self.receive(source, subject, device)
        self.send(self.others, subject, value)
        return value

    def all_gather(self, subject: str, value: Any) -> dict[int, Any]:
        self.send(self.others, subject, value)
        return {
            rank: value if rank == self.rank else self.receive(rank, subject) for rank in self.ranks
        }

    def flush(self) -> None:
        with self._explained():
            while self._sends:
                self._sends.pop(0).wait()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except CollectiveError as error:
            raise self._explain(error) from None


class _FrameSize:
    """A recv must know its size, so both ends guess it alike. What is left over follows.

    Generating repeats two messages, and soon each goes in one frame with next to no padding.
    """

    def __init__(self) -> None:
        self._lengths = deque([_LENGTH] * 4, maxlen=4)

    @property
    def expected(self) -> int:
        return min(self._lengths[0], self._lengths[2], 2 * _INLINE) + 16

    def note(self, length: int) -> None:
        self._lengths.append(length)


class _TensorPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.large: list[Tensor] = []

    def persistent_id(self, item: Any) -> Any:
        if not isinstance(item, Tensor):
            return None
        copy = item.detach().to(_CPU, copy=True, memory_format=torch.contiguous_format)
        if copy.nbytes <= _INLINE:
            return tuple(copy.shape), copy.dtype, bytes(memory_of(copy))
        self.large.append(copy)
        return tuple(copy.shape), copy.dtype


class _TensorUnpickler(pickle.Unpickler):
    def __init__(self, data: bytes, fetch: Callable[..., Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._fetch = fetch

    def persistent_load(self, outline: Any) -> Tensor:
        return self._fetch(*outline)
