"""Sharing what each rank has learned: Streaming DiLoCo (arXiv 2501.18512), clocked by the link.

All ranks keep an equal copy of the weights, the base. In each round, every rank sends how its own
weights differ from the base in one fragment. Once a round is complete, all move the base alike,
and each moves its weights by that step, less what it had sent. What rounding to four bits lost
stays in the difference, and goes with the next delta. No sockets, threads or clocks are used.
"""

import math
import operator
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import chain

import torch
from torch import Tensor

from nbdist.features.together.messages import Delta
from nbdist.group.four_bits import pack, scales_of, unpack

_MOMENTUM, _MOST_MOMENTUM = 0.85, 0.7  # Two equal ranks get half of the first.
_WARM_UP = 500  # Steps. A long step early in training does harm that lasts.
_OFTEN, _SELDOM = 2, 8  # Steps between a fragment's rounds. With few, their delay makes it swing.
_FEWEST, _MOST = 4, 10  # Fragments.
_CHEAP = 1 << 14  # A round of so many values costs little more than a round of one.
_SMALLEST, _LARGEST = 1 << 10, 1 << 22  # Values in a fragment. The largest bounds the temporaries.
_IN_FLIGHT = 2  # One crosses the link while the next waits, so the link is never idle.
_STATE_SHARE = 0.05  # Of a card's free memory. A larger state lives on the host.

Rows = tuple[Tensor, slice]  # Some rows of a weight.


class NotFinite(Exception):
    """This rank's weights hold a NaN or an infinity, so nothing was packed."""


def shares(steps: Sequence[int], boldness: float) -> list[float]:
    """Equal ranks are averaged. A slow rank's steps count for less each: its weights were older.

    The mean of unequal ranks goes less far than the fastest did, and `boldness` makes that up.
    """
    if not any(steps):
        return [1 / len(steps)] * len(steps)
    trust = [math.sqrt(count) for count in steps]
    stretched = max(steps) / math.fsum(map(operator.mul, trust, steps))
    return [each * (boldness * stretched + (1 - boldness) / math.fsum(trust)) for each in trust]


def boldness_for(deltas: Collection[Delta]) -> float:
    """From 0 to 1: how safe a step beyond the mean is. It overshoots where all ranks agree."""
    if all(delta.is_last for delta in deltas):
        return 0  # No later step would correct it.
    warmth = min(max(delta.age for delta in deltas) / _WARM_UP, 1)
    spacing = (max(delta.steps for delta in deltas) - _OFTEN) / (_SELDOM - _OFTEN)
    return warmth * min(max(spacing, 0), 1)


def momentum_for(deltas: Collection[Delta]) -> float:
    """The mean of several ranks' changes has less noise than one's, so it bears a longer step."""
    steps = [delta.steps for delta in deltas]
    if not any(steps):
        return 0
    return min(_MOMENTUM * (1 - max(steps) / sum(steps)), _MOST_MOMENTUM) * boldness_for(deltas)


def outer_step(
    changes: Sequence[Tensor], weighting: Sequence[float], velocity: Tensor, momentum: float
) -> Tensor:
    """Updates `velocity`. Only sums and products, unfused, which every device rounds alike."""
    first, *rest = map(operator.mul, changes, weighting)
    mean = sum(rest, first)
    velocity.mul_(momentum).add_(mean)
    return (velocity * momentum).add_(mean)


def _rows(weight: Tensor) -> Tensor:
    real = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
    return real if real.dim() else real[None]


def cut(weights: Sequence[Tensor]) -> list[list[Rows]]:
    """Fragments of about one size. Only the shapes decide."""
    total = sum(_rows(weight).numel() for weight in weights)
    count = min(max(total // _CHEAP, _FEWEST), _MOST)
    size = min(max(-(-total // count), _SMALLEST), _LARGEST)
    fragments: list[list[Rows]] = []
    room = 0
    for weight in weights:
        rows, start = _rows(weight), 0
        while rows.numel() and start < len(rows):
            if room <= 0:
                fragments.append([])
                room = size
            span = slice(start, start - (-room // rows[0].numel()))
            fragments[-1].append((weight, span))
            start, room = span.stop, room - rows[span].numel()
    return fragments


class Fragment:
    def __init__(self, spans: list[Rows], on_host: bool) -> None:
        self._spans = spans
        first = self._views()[0]
        self.device, self._dtype = first.device, torch.promote_types(first.dtype, torch.float32)
        self.sent_at = 0  # In steps of the optimizer.
        self.base = self.read().to("cpu" if on_host else self.device)
        self.velocity = torch.zeros_like(self.base)

    def _views(self) -> list[Tensor]:
        """Taken afresh, because some optimizers replace a weight's `data`."""
        return [_rows(weight)[span] for weight, span in self._spans]

    def read(self) -> Tensor:
        return torch.cat([view.reshape(-1).to(self.device, self._dtype) for view in self._views()])

    def paired(self, flat: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        views = self._views()
        for view, part in zip(views, flat.split([view.numel() for view in views]), strict=True):
            yield view, part.view(view.shape).to(view.device)

    def pack_change(self) -> bytearray:
        packed = pack(self.read().sub_(self.base.to(self.device))).cpu()
        if not scales_of(packed).isfinite().all():
            raise NotFinite
        data = bytearray(len(packed))
        torch.frombuffer(data, dtype=torch.uint8).copy_(packed)
        return data

    def merge(self, sent: Mapping[int, bytearray], deltas: Mapping[int, Delta], own: int) -> None:
        """Moves the base by the changes that were `sent`, and the weights of rank `own` too."""
        changes = {
            rank: unpack(torch.frombuffer(data, dtype=torch.uint8).to(self.device), len(self.base))
            for rank, data in sent.items()
        }
        senders = [deltas[rank] for rank in sent]
        weighting = shares([delta.steps for delta in senders], boldness_for(senders))
        velocity = self.velocity.to(self.device)
        step = outer_step(list(changes.values()), weighting, velocity, momentum_for(senders))
        self.velocity.copy_(velocity)
        self.base.add_(step.to(self.base.device))
        for view, part in self.paired(step.sub_(changes.get(own, 0))):
            view.add_(part)


def _crowds_its_card(weights: Sequence[Tensor]) -> bool:
    if not weights[0].is_cuda:
        return False
    free, _ = torch.cuda.mem_get_info(weights[0].device)
    return 8 * sum(weight.numel() for weight in weights) > _STATE_SHARE * free


class WeightMerger:
    """Only `receive` may be called from another thread."""

    def __init__(self, rank: int, weights: Sequence[Tensor], frozen: Mapping[str, Tensor]) -> None:
        on_host = _crowds_its_card(weights)
        self.fragments = [Fragment(views, on_host) for views in cut(weights)]
        self._rank, self._frozen = rank, dict(frozen)
        self._thawed: dict[str, list[Fragment]] = {}
        self._thaws_on_host = _crowds_its_card([*weights, *frozen.values()])
        self._deltas: dict[int, deque[Delta]] = defaultdict(deque)  # Of the rounds to come.
        self._rounds = 0
        self._last_rounds = 0  # Those in which no rank was training any more.

    @property
    def is_over(self) -> bool:
        return self._last_rounds >= len(self.fragments)

    def receive(self, rank: int, delta: Delta) -> None:
        self._deltas[rank].append(delta)

    def thaw(self, name: str) -> list[Fragment]:
        """Exchange a frozen weight from now on. Call before this rank changes it."""
        if name not in self._thawed:
            cuts = cut([self._frozen[name]])
            self._thawed[name] = [Fragment(spans, self._thaws_on_host) for spans in cuts]
        return self._thawed[name]

    def may_send(self) -> bool:
        in_flight = len(self._deltas[self._rank])
        return in_flight < _IN_FLIGHT and self._last_rounds + in_flight < len(self.fragments)

    def is_behind(self, others: Collection[int]) -> bool:
        return any(len(self._deltas[rank]) > len(self._deltas[self._rank]) for rank in others)

    def missing(self, others: Collection[int]) -> list[int]:
        """The ranks whose delta the next round lacks."""
        return [rank for rank in [self._rank, *others] if not self._deltas[rank]]

    def next_delta(self, steps: int, age: int, is_last: bool) -> Delta:
        """For all other ranks. `steps` counts from the start of the pass."""
        own = self._deltas[self._rank]
        turn = (self._rounds + len(own)) % len(self.fragments)
        fragment = self.fragments[turn]
        # A thawed fragment's turn follows from its name, so the ranks need not agree when it began.
        thawed = tuple(
            (name, index, it.pack_change())
            for name, fragments in self._thawed.items()
            for index, it in enumerate(fragments)
            if (zlib.crc32(name.encode()) + index) % len(self.fragments) == turn
        )
        own.append(Delta(steps - fragment.sent_at, age, is_last, fragment.pack_change(), thawed))
        fragment.sent_at = steps
        return own[-1]

    def complete_round(self, others: Collection[int]) -> None:
        fragment = self.fragments[self._rounds % len(self.fragments)]
        deltas = {rank: self._deltas[rank].popleft() for rank in sorted([self._rank, *others])}
        sent: dict[Fragment, dict[int, bytearray]] = defaultdict(dict)
        for rank, delta in deltas.items():
            sent[fragment][rank] = delta.packed
            for name, index, packed in delta.thawed:
                sent[self.thaw(name)[index]][rank] = packed
        for it, changes in sent.items():
            it.merge(changes, deltas, self._rank)
        self._rounds += 1
        self._last_rounds += all(delta.is_last for delta in deltas.values())

    def return_to_base(self) -> None:
        for fragment in chain(self.fragments, *self._thawed.values()):
            for view, part in fragment.paired(fragment.base):
                view.copy_(part)

    def free(self) -> None:
        self.fragments.clear()
        self._thawed.clear()
