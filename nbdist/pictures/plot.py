"""Line plots, on linear or logarithmic axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbdist.pictures.svg import Canvas, Point, path_through
from nbdist.wording import format_number

_LARGEST = 1e300  # Beyond it, the distance between two values may overflow.


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float


class PlotLine(NamedTuple):
    colour: str
    points: Sequence[Point]
    band: Sequence[Point] = ()  # An outline, shaded behind the line.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    label: Callable[[float], str] = format_number
    logarithmic: bool = False

    def place(self, value: float, start: float, end: float) -> float:
        scale = math.log10 if self.logarithmic else float
        value = min(max(value, self.low), self.high)
        share = (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return start + share * (end - start)


def linear_axis(values: Iterable[float], ticks: int = 4, whole: bool = False) -> Axis:
    """With at most about `ticks` intervals, at round numbers."""
    bounded = [min(max(value, -_LARGEST), _LARGEST) for value in values] or [0]
    low, high = min(bounded), max(bounded)
    if high - low <= max(abs(high) * 1e-12, 1 / _LARGEST):
        room = 1 if whole and abs(high) < 1e12 else max(abs(high) / 10, 1 / _LARGEST) if high else 1
        low, high = low - room, high + room
    power = 10.0 ** math.floor(math.log10((high - low) / ticks))
    step = next(it * power for it in (1, 2, 5, 10) if (high - low) / (it * power) <= ticks + 1)
    step = max(step, 1) if whole else step
    marks = [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]
    digits = math.floor(math.log10(max(abs(low), abs(high)))) - math.floor(math.log10(step)) + 1
    if digits > 4:  # Close ticks far from zero would all read the same.
        return Axis(low, high, marks, lambda value: f"{value:.{digits + 2}g}")
    return Axis(low, high, marks)


def log_axis(values: Sequence[float], label: Callable[[float], str] = format_number) -> Axis:
    """From one power of ten to another. The values must be above zero."""
    first = math.floor(math.log10(min(max(min(values), 1 / _LARGEST), _LARGEST)))
    last = max(first + 1, math.ceil(math.log10(min(max(values), _LARGEST))))
    powers = range(first, last + 1, math.ceil((last - first) / 5))
    return Axis(10.0**first, 10.0**last, [10.0**power for power in powers], label, True)


def draw_plot(canvas: Canvas, box: Box, x: Axis, y: Axis, lines: Sequence[PlotLine]) -> None:
    """Tick labels go to the left of the box and below it."""

    def placed(points: Iterable[Point]) -> list[Point]:
        return [
            (x.place(across, box.left, box.right), y.place(up, box.bottom, box.top))
            for across, up in points
        ]

    for tick in y.ticks:
        level = y.place(tick, box.bottom, box.top)
        canvas.stroke(path_through([(box.left, level), (box.right, level)]), opacity=0.25)
        canvas.text(box.left - 6, level, y.label(tick), font_size=11, text_anchor="end")
    draw_x_axis(canvas, box, x)
    for line in lines:
        if line.band:
            outline = path_through(placed(line.band))
            canvas.add("path", d=f"{outline}z", fill=line.colour, opacity=0.14)
    for line in lines:
        if points := placed(line.points):
            canvas.stroke(
                path_through(points), line.colour, stroke_width=1.6, stroke_linejoin="round"
            )
        for across, up in points if len(points) <= 12 else ():
            canvas.add("circle", cx=across, cy=up, r=2.5, fill=line.colour)


def draw_x_axis(canvas: Canvas, box: Box, x: Axis) -> None:
    canvas.stroke(path_through([(box.left, box.bottom), (box.right, box.bottom)]))
    for tick in x.ticks:
        across = x.place(tick, box.left, box.right)
        canvas.stroke(path_through([(across, box.bottom), (across, box.bottom + 4)]))
        canvas.text(across, box.bottom + 14, x.label(tick), font_size=11, text_anchor="middle")
