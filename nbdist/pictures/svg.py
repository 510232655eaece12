"""A small SVG canvas, and the colours that every picture shares.

Jupyter and GitHub show SVG as an image, which cannot learn the page's theme. So the background
is transparent, and every colour is a mid-tone that stands out from both white and near-black.
"""

import textwrap
from collections.abc import Iterable
from html import escape

from nbdist.output.merge import Bundle

INK = "#757c86"
ON_COLOUR = "#fff"
MARGIN = 8
MONOSPACE = "ui-monospace,Menlo,Consolas,monospace"
_SANS = "system-ui,Segoe UI,Helvetica,Arial,sans-serif"
_EM = 0.61  # A character's width in the widest of those fonts. SVG cannot measure text.
_PALETTE = (
    *("#2f74d0", "#c25a10", "#1a8550", "#9255cf", "#cf3f72", "#0f8294", "#87761a", "#6468e0"),
    *("#d23f36", "#558420", "#b545b0", "#9c6a48", "#4c7c9c", "#12867a", "#a36a00", "#a85f7e"),
)

Point = tuple[float, float]


def colour_of(rank: int) -> str:
    return _PALETTE[rank % len(_PALETTE)]


def text_width(text: str, size: float = 12) -> float:
    return sum(2 if ord(char) >= 0x2E80 else 1 for char in text) * size * _EM


def printable(text: str, limit: int | None = None) -> str:
    """Users' text on one line, without the control characters that XML cannot hold."""
    text = "".join(char if char.isprintable() else "\ufffd" for char in text)
    return text if limit is None or len(text) <= limit else f"{text[: limit - 1]}…"


def path_through(points: Iterable[Point]) -> str:
    return "M" + " ".join(f"{_number(x)},{_number(y)}" for x, y in points)


def _number(value: float) -> str:
    return f"{round(value, 2 if abs(value) < 1 else 1):g}"


def _attributes(values: dict[str, str | float]) -> str:
    return "".join(
        f' {name.replace("_", "-")}="{escape(it) if isinstance(it, str) else _number(it)}"'
        for name, it in values.items()
    )


class Canvas:
    """Keyword arguments become attributes: `stroke_width=2` is `stroke-width="2"`."""

    def __init__(self, width: float) -> None:
        self.width = round(width)
        self._elements: list[str] = []

    def add(self, tag: str, **attributes: str | float) -> None:
        self._elements.append(f"<{tag}{_attributes(attributes)}/>")

    def rect(self, x: float, y: float, width: float, height: float, **style: str | float) -> None:
        self.add("rect", x=x, y=y, width=width, height=height, **style)

    def stroke(self, path: str, colour: str = INK, **style: str | float) -> None:
        self.add("path", d=path, fill="none", stroke=colour, **style)

    def text(self, x: float, y: float, text: str, **style: str | float) -> None:
        """`y` is the middle of the line."""
        place = _attributes({"x": x, "y": y + float(style.get("font_size", 12)) * 0.35, **style})
        self._elements.append(f"<text{place}>{escape(printable(text))}</text>")

    def heading(self, title: str, detail: str) -> float:
        """Returns where the picture below it may start."""
        self.text(MARGIN, 16, title, font_size=15, font_weight=600)
        return self.paragraph(36, detail)

    def paragraph(self, y: float, text: str, size: int = 12, **style: str | float) -> float:
        """Wrapped to the canvas. Returns the middle of the next line."""
        for line in textwrap.wrap(text, int((self.width - 2 * MARGIN) / (size * 0.57))):
            self.text(MARGIN, y, line, font_size=size, **style)
            y += size + 5
        return y

    def legend(self, y: float, entries: Iterable[tuple[str, str]], left: float = MARGIN) -> float:
        """A swatch for each (colour, label), wrapped. Returns the middle of the next line."""
        x = left
        for colour, label in entries:
            width = 15 + text_width(label)
            if x > left and x + width > self.width:
                x, y = left, y + 18
            self.rect(x, y - 5, 10, 10, rx=2, fill=colour)
            self.text(x + 15, y, label)
            x += width + 12
        return y + 18

    def bundle(self, height: float, text: str) -> Bundle:
        """The display, with `text` as its plain form. The first line describes the image."""
        lines = [printable(line) for line in text.split("\n")]
        width, height = self.width, round(height)
        svg = (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" role="img" font-family="{_SANS}" font-size="12" '
            f'fill="{INK}"><title>{escape(lines[0])}</title>{"".join(self._elements)}</svg>'
        )
        return Bundle({"image/svg+xml": svg, "text/plain": "\n".join(lines)}, {})
