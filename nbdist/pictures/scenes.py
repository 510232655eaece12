"""From the ranks' timelines to what is worth drawing: who gave what to whom."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbdist.protocol.reports import Operation, Sample, Timeline
from nbdist.wording import brief_size, format_duration, format_number

_DRAWN_IN_FULL = 3  # A loop with more rounds is drawn once.
_TO_ROOT = ("reduce", "gather")
_FROM_ROOT = ("broadcast", "scatter")
_GIVES_PARTS = ("scatter", "reduce_scatter", "all_to_all")
_TAKES_PARTS = ("gather", "all_gather", "all_to_all")

Sides = dict[int, Operation]  # One operation, as each rank saw it.


@dataclass(frozen=True)
class TensorPiece:
    """A tensor, or the part of one that belongs to `peer`."""

    values: tuple[str, ...]  # The first few.
    count: int
    spec: str  # "float32[2, 3]". Empty if `values` is a remark instead.
    origins: tuple[int, ...]  # Several, once reduced.
    peer: int | None = None


@dataclass
class Scene:
    kind: str
    ranks: tuple[int, ...]
    where: str
    called: float
    seconds: float  # From the last rank's arrival.
    nbytes: int
    root: int | None = None
    reduction: str = ""
    asynchronous: bool = False
    failed: bool = False
    before: dict[int, list[TensorPiece]] = field(default_factory=dict)
    after: dict[int, list[TensorPiece]] = field(default_factory=dict)
    arrows: list[tuple[int, int]] = field(default_factory=list)
    remark: str = ""
    repeats: int = 1
    total_seconds: float = 0

    @property
    def is_barrier(self) -> bool:
        return self.kind.endswith("barrier")


def join_sides(timelines: Mapping[int, Timeline]) -> list[Sides]:
    by_key: dict[str, Sides] = defaultdict(dict)
    for rank, timeline in sorted(timelines.items()):
        for operation in timeline.operations:
            by_key[operation.key][rank] = operation
    return sorted(by_key.values(), key=lambda sides: _any(sides).called)


def scenes_of(timelines: Mapping[int, Timeline]) -> list[Scene]:
    """In the order of the calls. A long loop gives its first round, with `repeats` set."""
    sites: dict[Hashable, list[list[Sides]]] = defaultdict(list)
    rounds_so_far: Counter[Hashable] = Counter()
    for sides in join_sides(timelines):
        first = _any(sides)
        site: Hashable = first.where, first.kind, first.ranks, first.root, first.reduction
        pair: Hashable = None
        if _is_transfer(first):  # All that one line sends, as round a ring, is one picture.
            site, pair = sides.get(first.ranks[0], first).where, first.ranks
        site = site, first.failed
        number = rounds_so_far[site, pair]
        rounds_so_far[site, pair] += 1
        if number == len(sites[site]):
            sites[site].append([])
        sites[site][number].append(sides)
    scenes: list[Scene] = []
    for rounds in sites.values():
        if len(rounds) <= _DRAWN_IN_FULL:
            scenes += map(_scene, rounds)
        else:
            total = sum(max(map(_seconds, each)) for each in rounds)
            scenes.append(replace(_scene(rounds[0]), repeats=len(rounds), total_seconds=total))
    return sorted(scenes, key=lambda scene: scene.called)


def _any(sides: Sides) -> Operation:
    return next(iter(sides.values()))


def _is_transfer(operation: Operation) -> bool:
    return operation.kind in ("send", "recv")


def _seconds(sides: Sides) -> float:
    return min(operation.done - operation.called for operation in sides.values())


def _scene(together: Sequence[Sides]) -> Scene:
    first = _any(together[0])
    operations = [operation for sides in together for operation in sides.values()]
    scene = Scene(
        first.kind,
        first.ranks,
        first.where,
        first.called,
        max(map(_seconds, together)),
        max(operation.nbytes for operation in operations),
        first.root,
        first.reduction,
        first.asynchronous and not _is_transfer(first),
        any(operation.failed for operation in operations),
    )
    if _is_transfer(first):
        _add_transfers(scene, together)
    elif scene.is_barrier:
        _add_barrier(scene, together[0])
    else:
        _add_collective(scene, together[0])
    pieces = [it for side in (scene.before, scene.after) for row in side.values() for it in row]
    if not scene.is_barrier and not all(piece.spec for piece in pieces):
        scene.remark = "Values are kept only for a cell's first operations."
    return scene


def _add_transfers(scene: Scene, transfers: Sequence[Sides]) -> None:
    scene.kind = "send / recv"
    for sides in sorted(transfers, key=lambda sides: _any(sides).ranks):
        source, target = _any(sides).ranks
        sent, received = (sides.get(rank, _any(sides)) for rank in (source, target))
        scene.where = sent.where
        scene.arrows.append((source, target))
        for row, samples, peer in (
            (scene.before.setdefault(source, []), sent.before, target),
            (scene.after.setdefault(target, []), received.after, source),
        ):
            row += [replace(it, peer=peer) for it in _whole(samples, (source,), sent.nbytes)]
    scene.ranks = tuple(sorted({*scene.before, *scene.after}))


def _add_barrier(scene: Scene, sides: Sides) -> None:
    for rank, operation in sides.items():
        waited = format_duration(operation.matched - operation.called)
        scene.before[rank] = [TensorPiece((f"waited {waited}",), 1, "", (rank,))]
        scene.after[rank] = [TensorPiece(("goes on",), 1, "", (rank,))]


def _add_collective(scene: Scene, sides: Sides) -> None:
    members, root = scene.ranks, () if scene.root is None else (scene.root,)
    givers = root if scene.kind in _FROM_ROOT else members
    takers = root if scene.kind in _TO_ROOT else members
    scene.arrows = [(giver, taker) for giver in givers for taker in takers]
    sparse = scene.kind == "all_reduce" and any(
        len(it.after) > len(it.before) for it in sides.values()
    )
    if sparse:
        scene.remark = "Sparse: indices and values travel, and each rank adds them up."
    if scene.reduction == "PREMUL_SUM":
        scene.remark = "The values before are shown already multiplied."
    for rank, operation in sides.items():
        if rank in givers:
            scene.before[rank] = _whole(operation.before, (rank,), operation.nbytes)
            if operation.before and scene.kind.startswith(_GIVES_PARTS):
                parts = _parts(operation.before, members)
                scene.before[rank] = [_piece(part, (rank,), peer) for peer, part in parts]
        if rank in takers:
            scene.after[rank] = _whole(operation.after, givers, None)
            if operation.after and (sparse or scene.kind.startswith(_TAKES_PARTS)):
                parts = _parts(operation.after, members)
                scene.after[rank] = [_piece(part, (peer,), peer) for peer, part in parts]


def _parts(samples: Sequence[Sample], members: Sequence[int]) -> list[tuple[int, Sample]]:
    each = max(1, len(samples) // len(members))
    return [(members[index // each], sample) for index, sample in enumerate(samples)]


def _whole(
    samples: Sequence[Sample], origins: tuple[int, ...], nbytes: int | None
) -> list[TensorPiece]:
    unseen = TensorPiece(("?" if nbytes is None else brief_size(nbytes),), 1, "", origins)
    return [_piece(sample, origins) for sample in samples] or [unseen]


def _piece(sample: Sample, origins: tuple[int, ...], peer: int | None = None) -> TensorPiece:
    values = tuple(_short(value) for value in sample.values)
    spec = f"{sample.dtype}{list(sample.shape)}"
    return TensorPiece(values, math.prod(sample.shape), spec, origins, peer)


def _short(value: str) -> str:
    if value.lstrip("-").isdigit() or value in ("True", "False"):
        return value
    number = complex(value)
    if not value.endswith(("j", "j)")):
        return format_number(number.real)
    return f"{number.real:.3g}{number.imag:+.3g}j"
