"""Sharing what each rank has learned: Streaming DiLoCo (arXiv 2501.18512), clocked by the link.

All ranks keep an equal copy of the weights, the base. In each round, every rank sends how its own
weights differ from the base in one fragment. Once a round is complete, all move the base alike,
and each moves its weights by that step, less what it had sent. What rounding to four bits lost
stays in the difference, and goes with the next piece. No sockets, threads or clocks are used.
"""

import math
import operator
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence

import torch
from torch import Tensor

from nbdist.features.together.messages import Piece
from nbdist.group.four_bits import pack, scales_of, unpack

_MOMENTUM, _MOST_MOMENTUM = 0.85, 0.7  # Two equal ranks get half of the first.
_WARM_UP = 500  # Steps. A long step early in training does harm that lasts.
_OFTEN, _SELDOM = 2, 8  # Steps between a fragment's rounds. With few, their delay makes it swing.
_FEWEST, _MOST = 4, 10  # Fragments.
_CHEAP = 1 << 14  # A round of so many values costs little more than a round of one.
_SMALLEST, _LARGEST = 1 << 10, 1 << 22  # Values in a fragment. The largest bounds the temporaries.
_IN_FLIGHT = 2  # One crosses the link while the next waits, so the link is never idle.
_STATE_SHARE = 0.05  # Of a card's free memory. A larger state lives on the host.

Span = tuple[Tensor, slice]  # Some rows of a weight.


class NotFinite(Exception):
    """This rank's weights hold a NaN or an infinity, so nothing was packed."""


def shares(steps: Sequence[int]) -> list[float]:
    """Equal ranks are averaged, and together the ranks always go as far as the fastest did.

    A slow rank's steps count for less each, because it took them from older weights.
    """
    if not any(steps):
        return [1 / len(steps)] * len(steps)
    trust = [math.sqrt(count) for count in steps]
    distance = math.fsum(map(operator.mul, trust, steps))
    return [each * max(steps) / distance for each in trust]


def momentum_for(pieces: Collection[Piece]) -> float:
    """The mean of several ranks' changes has less noise than one's, so it bears a longer step."""
    steps = [piece.steps for piece in pieces]
    if not any(steps) or all(piece.is_last for piece in pieces):
        return 0  # No later step would correct an overshoot.
    by_ranks = min(_MOMENTUM * (1 - max(steps) / sum(steps)), _MOST_MOMENTUM)
    warmth = min(max(piece.age for piece in pieces) / _WARM_UP, 1)
    spacing = min(max((max(steps) - _OFTEN) / (_SELDOM - _OFTEN), 0), 1)
    return by_ranks * warmth * spacing


def outer_step(
    changes: Sequence[Tensor], steps: Sequence[int], velocity: Tensor, momentum: float
) -> Tensor:
    """Updates `velocity`. Only sums and products, unfused, which every device rounds alike."""
    first, *rest = map(operator.mul, changes, shares(steps))
    mean = sum(rest, first)
    velocity.mul_(momentum).add_(mean)
    return (velocity * momentum).add_(mean)


def _rows(weight: Tensor) -> Tensor:
    real = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
    return real if real.dim() else real[None]


def cut(weights: Sequence[Tensor]) -> list[list[Span]]:
    """Fragments of about one size. Only the shapes decide."""
    total = sum(_rows(weight).numel() for weight in weights)
    count = min(max(total // _CHEAP, _FEWEST), _MOST)
    size = min(max(-(-total // count), _SMALLEST), _LARGEST)
    fragments: list[list[Span]] = []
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
    def __init__(self, spans: list[Span], on_host: bool) -> None:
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

    def unpack(self, piece: Piece) -> Tensor:
        packed = torch.frombuffer(piece.packed, dtype=torch.uint8).to(self.device)
        return unpack(packed, len(self.base))


def _crowds_its_card(weights: Sequence[Tensor]) -> bool:
    if not weights[0].is_cuda:
        return False
    free, _ = torch.cuda.mem_get_info(weights[0].device)
    return 8 * sum(weight.numel() for weight in weights) > _STATE_SHARE * free


class Exchange:
    """Only `receive` may be called from another thread."""

    def __init__(self, rank: int, weights: Sequence[Tensor]) -> None:
        on_host = _crowds_its_card(weights)
        self.fragments = [Fragment(views, on_host) for views in cut(weights)]
        self._rank = rank
        self._pieces: dict[int, deque[Piece]] = defaultdict(deque)  # Of the rounds to come.
        self._rounds = 0
        self._last_rounds = 0  # Those in which no rank was training any more.

    @property
    def is_over(self) -> bool:
        return self._last_rounds >= len(self.fragments)

    def receive(self, rank: int, piece: Piece) -> None:
        self._pieces[rank].append(piece)

    def may_send(self) -> bool:
        in_flight = len(self._pieces[self._rank])
        return in_flight < _IN_FLIGHT and self._last_rounds + in_flight < len(self.fragments)

    def is_behind(self, others: Collection[int]) -> bool:
        return any(len(self._pieces[rank]) > len(self._pieces[self._rank]) for rank in others)

    def missing(self, others: Collection[int]) -> list[int]:
        """The ranks whose piece the next round lacks."""
        return [rank for rank in [self._rank, *others] if not self._pieces[rank]]

    def next_piece(self, steps: int, age: int, is_last: bool) -> Piece:
        """For all other ranks. `steps` counts from the start of the pass."""
        own = self._pieces[self._rank]
        fragment = self.fragments[(self._rounds + len(own)) % len(self.fragments)]
        packed = pack(fragment.read().sub_(fragment.base.to(fragment.device))).cpu()
        if not scales_of(packed).isfinite().all():
            raise NotFinite
        data = bytearray(len(packed))
        torch.frombuffer(data, dtype=torch.uint8).copy_(packed)
        own.append(Piece(steps - fragment.sent_at, age, is_last, data))
        fragment.sent_at = steps
        return own[-1]

    def complete_round(self, others: Collection[int]) -> None:
        fragment = self.fragments[self._rounds % len(self.fragments)]
        pieces = {rank: self._pieces[rank].popleft() for rank in sorted([self._rank, *others])}
        changes = {rank: fragment.unpack(piece) for rank, piece in pieces.items()}
        velocity = fragment.velocity.to(fragment.device)
        steps = [piece.steps for piece in pieces.values()]
        step = outer_step(list(changes.values()), steps, velocity, momentum_for(pieces.values()))
        fragment.velocity.copy_(velocity)
        fragment.base.add_(step.to(fragment.base.device))
        for view, part in fragment.paired(step.sub_(changes[self._rank])):
            view.add_(part)
        self._rounds += 1
        self._last_rounds += all(piece.is_last for piece in pieces.values())

    def return_to_base(self) -> None:
        for fragment in self.fragments:
            for view, part in fragment.paired(fragment.base):
                view.copy_(part)
