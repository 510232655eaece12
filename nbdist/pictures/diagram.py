"""One operation as a picture: a row for each rank, from its values before to its values after."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from nbdist.output.merge import Bundle
from nbdist.pictures.scenes import Scene, TensorPiece, scenes_of
from nbdist.pictures.svg import (
    INK,
    MARGIN,
    MONOSPACE,
    ON_COLOUR,
    Canvas,
    colour_of,
    path_through,
    printable,
    text_width,
)
from nbdist.protocol.reports import Timeline
from nbdist.ranks import name_ranks
from nbdist.wording import brief_size, counted, format_duration

_MAX_PICTURES = 12
_MAX_ROWS = 5
_MAX_VALUES = 8
_WIDTHS = 520, 920
_ARROWS_WIDTH = 150
_BOX_HEIGHT, _ROW_HEIGHT, _GAP_HEIGHT = 24, 46, 30
_SPACE, _DOTS_WIDTH = 7, 14
_BLEND = "#66707d"  # A reduced value has no single origin.

Row = list[TensorPiece | None]  # None stands for pieces that are left out.


def draw_cell(timelines: Mapping[int, Timeline], hosts: Mapping[int, str]) -> list[Bundle]:
    """A picture for each operation, and a line on whatever that leaves out."""
    scenes = scenes_of(timelines)
    if not scenes:
        return [Bundle.of_text("Nothing to draw: the cell completed no collective, send or recv.")]
    bundles = [draw_scene(scene, hosts) for scene in scenes[:_MAX_PICTURES]]
    notes = []
    if rest := scenes[_MAX_PICTURES:]:
        kinds = ", ".join(dict.fromkeys(scene.kind for scene in rest))
        notes.append(
            f"Not drawn: {counted(sum(it.repeats for it in rest), 'later call')} ({kinds})."
        )
    busiest = max(timelines.values(), key=lambda timeline: timeline.count)
    if busiest.count > len(busiest.operations):
        notes.append(
            f"The counts cover the first {len(busiest.operations):,} "
            f"of the cell's {busiest.count:,} operations."
        )
    return [*bundles, Bundle.of_text(" ".join(notes))] if notes else bundles


def draw_scene(scene: Scene, hosts: Mapping[int, str]) -> Bundle:
    if scene.failed:
        return Bundle.of_text(printable(f"{_title(scene)} failed, at {scene.where}."))
    return _Diagram(scene, hosts).draw()


def _title(scene: Scene) -> str:
    words = [scene.kind, scene.reduction and f"({scene.reduction})"]
    if scene.root is not None:
        words.append(f"{'from' if len(scene.before) == 1 else 'to'} rank {scene.root}")
    return " ".join(filter(None, words))


def _shown_ranks(scene: Scene) -> list[int]:
    if len(scene.ranks) <= _MAX_ROWS:
        return list(scene.ranks)
    kept = {*scene.ranks[:3], scene.ranks[-1], scene.root}
    return [rank for rank in scene.ranks if rank in kept]


def _shortened(pieces: Sequence[TensorPiece], shown: Sequence[int]) -> Row:
    if len(pieces) <= _MAX_ROWS:
        return list(pieces)
    row: Row = []
    for peer, run in groupby(pieces, lambda piece: piece.peer):
        first, *others = run
        if peer is None or peer in shown:
            row += [first, None] if others else [first]
        elif not row or row[-1] is not None:
            row.append(None)
    return row


def _cells(piece: TensorPiece, limit: int) -> list[str]:
    if not piece.count:
        return ["empty"]
    if piece.count <= limit + 1:  # Dots would take the last value's room.
        return list(piece.values)
    return [*piece.values[:limit], "…"]


@dataclass
class _Column:
    """The values before, or the values after."""

    rows: dict[int, Row]
    preposition: str
    with_specs: bool
    limit: int = _MAX_VALUES

    def __post_init__(self) -> None:
        self.pieces = [piece for row in self.rows.values() for piece in row if piece]

    def caption(self, piece: TensorPiece) -> str:
        peer = "" if piece.peer is None else f"{self.preposition} {piece.peer}"
        return " ".join(filter(None, [peer, piece.spec if self.with_specs else ""]))

    def cell_widths(self, piece: TensorPiece) -> list[float]:
        widest = max(text_width(text) for it in self.pieces for text in _cells(it, self.limit))
        cells = _cells(piece, self.limit)
        widths = [_DOTS_WIDTH + 4 if text == "…" else max(26, widest + 12) for text in cells]
        stretch = max(1, text_width(self.caption(piece), 10) / sum(widths))
        return [width * stretch for width in widths]

    def row_width(self, row: Row) -> float:
        return sum(_SPACE + (sum(self.cell_widths(it)) if it else _DOTS_WIDTH) for it in row)

    def width(self) -> float:
        return max(40, *map(self.row_width, self.rows.values())) - _SPACE

    def as_text(self, rank: int) -> str:
        texts = (f"[{', '.join(_cells(it, self.limit))}]" if it else "…" for it in self.rows[rank])
        return " ".join(texts) or "-"


class _Diagram:
    def __init__(self, scene: Scene, hosts: Mapping[int, str]) -> None:
        self._scene = scene
        self._shown = shown = _shown_ranks(scene)
        self._in_subgroup = scene.kind != "send / recv" and len(scene.ranks) < len(hosts)
        several = len(set(hosts.values())) > 1
        self._hosts = {rank: printable(hosts[rank], 16) if several else "" for rank in shown}
        sides = scene.before, scene.after
        self._specs = {it.spec for side in sides for row in side.values() for it in row} - {""}
        self._before, self._after = (
            _Column(
                {rank: _shortened(side.get(rank, []), shown) for rank in shown},
                preposition,
                with_specs=len(self._specs) > 1,
            )
            for side, preposition in zip(sides, ("to", "from"), strict=True)
        )
        labels = [text_width(host, 10) for host in self._hosts.values()]
        self._left = MARGIN + max(text_width(f"rank {shown[-1]}", 13), *labels) + 14
        while self._width() > _WIDTHS[1] and self._before.limit > 1:
            self._before.limit = self._after.limit = self._before.limit - 1
        self._canvas = Canvas(max(_WIDTHS[0], self._width()))
        self._middles: dict[int, float] = {}  # By rank. Those left out share their gap's.

    def _width(self) -> float:
        return self._left + self._before.width() + _ARROWS_WIDTH + self._after.width() + MARGIN

    def _runs(self) -> list[tuple[bool, list[int]]]:
        runs = groupby(self._scene.ranks, lambda rank: rank in self._shown)
        return [(shown, list(ranks)) for shown, ranks in runs]

    def _detail(self) -> str:
        scene = self._scene
        is_split = any(len(row) > 1 for row in scene.before.values())
        spec = f"{'parts of ' if is_split else ''}{min(self._specs, default='')}"
        facts = [
            printable(scene.where, 60),
            f"group of {name_ranks(scene.ranks)}" if self._in_subgroup else "",
            "async" if scene.asynchronous else "",
            spec if len(self._specs) == 1 else "",
            "" if scene.is_barrier else brief_size(scene.nbytes),
            format_duration(scene.seconds),
        ]
        if scene.repeats > 1:
            total = format_duration(scene.total_seconds)
            facts.append(f"the first of {scene.repeats:,} calls, which took {total}")
        return " · ".join(filter(None, facts))

    def draw(self) -> Bundle:
        canvas, scene = self._canvas, self._scene
        start = self._left + self._before.width()
        end = start + _ARROWS_WIDTH
        y = canvas.heading(_title(scene), self._detail()) + 6
        canvas.text(self._left, y, "BEFORE", font_size=10, letter_spacing=1)
        canvas.text(end, y, "AFTER", font_size=10, letter_spacing=1)
        y += 12
        for shown, ranks in self._runs():
            if not shown:
                self._middles |= dict.fromkeys(ranks, y + 8)
                canvas.text(MARGIN, y + 8, f"⋮  {counted(len(ranks), 'more rank')}", font_size=11)
                y += _GAP_HEIGHT
                continue
            for rank in ranks:
                self._middles[rank] = y + _BOX_HEIGHT / 2
                self._draw_label(rank)
                self._draw_row(self._before, rank, self._left)
                self._draw_row(self._after, rank, end)
                y += _ROW_HEIGHT
        if scene.reduction or scene.is_barrier:
            self._draw_junction(start + 6, end - 5)
        else:
            self._draw_arrows(start + 6, end - 5)
        if scene.remark:
            y = canvas.paragraph(y + 2, scene.remark)
        return canvas.bundle(y, self._as_text())

    def _draw_label(self, rank: int) -> None:
        y, host = self._middles[rank], self._hosts[rank]
        colour = colour_of(rank)
        self._canvas.text(MARGIN, y, f"rank {rank}", font_size=13, font_weight=600, fill=colour)
        if host:
            self._canvas.text(MARGIN, y + 15, host, font_size=10)

    def _draw_row(self, column: _Column, rank: int, x: float) -> None:
        y = self._middles[rank]
        if not column.rows[rank]:
            top, width = y - _BOX_HEIGHT / 2, min(column.width(), 104)
            outline = {"fill": "none", "stroke": INK, "stroke_dasharray": "3 3", "opacity": "0.6"}
            self._canvas.rect(x + 0.5, top, width - 1, _BOX_HEIGHT, rx=4, **outline)
        for piece in column.rows[rank]:
            if piece is None:
                self._canvas.text(x + _DOTS_WIDTH / 2, y, "…", text_anchor="middle")
            else:
                self._draw_piece(column, piece, x, y)
            x += column.row_width([piece])

    def _draw_piece(self, column: _Column, piece: TensorPiece, x: float, y: float) -> None:
        canvas, widths, top = self._canvas, column.cell_widths(piece), y - _BOX_HEIGHT / 2
        width, blended = sum(widths), len(piece.origins) > 1
        fill = _BLEND if blended else colour_of(piece.origins[0])
        canvas.rect(x, top, width, _BOX_HEIGHT, rx=4, fill=fill)
        if blended:
            origins = piece.origins[:16]
            for index, origin in enumerate(origins):
                share = width / len(origins)
                canvas.rect(x + index * share, y + 9, share, 4, fill=colour_of(origin))
        if caption := column.caption(piece):
            canvas.text(x + width / 2, y + 20, caption, font_size=10, text_anchor="middle")
        style = {"fill": ON_COLOUR, "font_family": MONOSPACE, "text_anchor": "middle"}
        for index, (text, step) in enumerate(zip(_cells(piece, column.limit), widths, strict=True)):
            if index:
                canvas.stroke(path_through([(x, top + 4), (x, y + 8)]), ON_COLOUR, opacity=0.35)
            canvas.text(x + step / 2, y - blended, text, **style)
            x += step

    def _draw_arrows(self, start: float, end: float) -> None:
        scene, shown = self._scene, set(self._shown)
        # A collective's pattern is plain from the rows shown. A send may lead anywhere.
        wanted = any if scene.kind == "send / recv" else all
        arrows = [pair for pair in scene.arrows if wanted(rank in shown for rank in pair)]
        for source, target in arrows:
            sources = [giver for giver, taker in arrows if taker == target]
            spread = min(7, _BOX_HEIGHT / len(sources))
            y = self._middles[target] + (sources.index(source) - (len(sources) - 1) / 2) * spread
            self._draw_curve(start, self._middles[source], end, y, colour_of(source), head=True)

    def _draw_junction(self, start: float, end: float) -> None:
        scene, canvas = self._scene, self._canvas
        label = scene.reduction.removeprefix("PREMUL_") or "all in"
        x, half = (start + end) / 2, text_width(label, 11) / 2 + 7
        y = (self._middles[self._shown[0]] + self._middles[self._shown[-1]]) / 2
        for rank in self._shown:
            row = self._middles[rank]
            self._draw_curve(start, row, x - half, y, colour_of(rank), head=False)
            if rank in scene.after:
                self._draw_curve(x + half, y, end, row, INK, head=True)
        canvas.rect(x - half, y - 11, 2 * half, 22, rx=11, fill=_BLEND)
        canvas.text(x, y, label, font_size=11, fill=ON_COLOUR, text_anchor="middle")

    def _draw_curve(
        self, x0: float, y0: float, x1: float, y1: float, colour: str, head: bool
    ) -> None:
        if head:
            tip = path_through([(x1, y1), (x1 - 7, y1 - 3), (x1 - 7, y1 + 3)])
            self._canvas.add("path", d=f"{tip}z", fill=colour)
            x1 -= 6
        bend = (x0 + x1) / 2
        controls = path_through([(bend, y0), (bend, y1), (x1, y1)]).replace("M", "C")
        self._canvas.stroke(path_through([(x0, y0)]) + controls, colour, stroke_width=1.5)

    def _as_text(self) -> str:
        rows = {rank: f"rank {rank}".ljust(6 + len(str(self._shown[-1]))) for rank in self._shown}
        width = max(len(self._before.as_text(rank)) for rank in rows)
        lines = [f"{_title(self._scene)} · {self._detail()}"]
        for shown, ranks in self._runs():
            if not shown:
                lines.append(f"  … {name_ranks(ranks)}")
                continue
            for rank in ranks:
                before, after = self._before.as_text(rank), self._after.as_text(rank)
                lines.append(f"  {rows[rank]} {before:<{width}}  ->  {after}")
        if len(self._specs) > 1:
            lines.append(f"  Tensors: {printable(', '.join(sorted(self._specs)), 200)}")
        if self._scene.remark:
            lines.append(f"  {self._scene.remark}")
        return "\n".join(lines)
