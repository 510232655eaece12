"""What a cell's communication did and how long it took, in bounded memory."""

from nbdist.group.operations import Layout
from nbdist.group.rules.calls import Call
from nbdist.group.transport.reductions import as_tensor
from nbdist.machine import clock
from nbdist.protocol.reports import Operation, Sample, Timeline

_LISTED = 2000
_SAMPLED = 50
_SAMPLE_LENGTH = 16


def sample(layout: Layout) -> tuple[Sample, ...]:
    return tuple(
        Sample(
            shape,
            name,
            tuple(map(repr, as_tensor(data[: _SAMPLE_LENGTH * dtype.itemsize], dtype).tolist())),
        )
        for parts in layout
        for data, dtype, (name, shape) in parts[:_SAMPLE_LENGTH]
    )


class Recorder:
    """One cell's timeline, as it is being written."""

    def __init__(self, rank: int, capture: bool = False) -> None:
        self.ended: float | None = None
        self._rank = rank
        self._started = clock.now()
        self.samples_left = _SAMPLED if capture else 0
        self._count = 0
        self._waiting = self._transferring = 0.0
        self._operations: list[Operation] = []
        self._blocked: list[tuple[float, float, float]] = []

    def wants_samples(self) -> bool:
        """Ask once for each operation."""
        self.samples_left -= 1
        return self.samples_left >= 0

    def add(self, call: Call) -> None:
        self._count += 1
        if self._count > _LISTED:
            return
        ranks, now = call.ranks, clock.now()
        if not call.is_collective:
            ranks = (self._rank, ranks[0]) if call.kind == "send" else (ranks[0], self._rank)
        self._operations.append(
            Operation(
                key="{}/{}/{}".format(*call.key),
                kind=call.kind,
                ranks=ranks,
                where=call.where,
                called=call.called,
                matched=call.matched or now,
                done=now,
                nbytes=call.nbytes,
                asynchronous=call.asynchronous,
                root=call.root,
                reduction=call.reduction,
                failed=call.fault is not None,
                before=call.before,
                after=call.after,
            )
        )

    def add_wait(self, since: float, matched: float) -> None:
        now = clock.now()
        matched = min(max(matched or now, since), now)
        self._waiting += matched - since
        self._transferring += now - matched
        if len(self._blocked) < _LISTED:
            self._blocked.append((since, matched, now))

    def timeline(self) -> Timeline:
        return Timeline(
            self._started,
            self.ended or clock.now(),
            self._waiting,
            self._transferring,
            self._count,
            tuple(sorted(self._operations, key=lambda operation: operation.called)),
            tuple(self._blocked),
        )
