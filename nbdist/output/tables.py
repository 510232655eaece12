"""Tables, in plain text and in HTML that reads well in both themes."""

from collections.abc import Sequence
from html import escape

from nbdist.output.merge import Bundle


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], footer: str = "") -> Bundle:
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (headings, *rows)]
    body = "".join(_html_row("td", row) for row in rows)
    html = f"<table><thead>{_html_row('th', headings)}</thead><tbody>{body}</tbody></table>"
    if footer:
        lines.append(footer)
        html += "".join(f"<div>{escape(line)}</div>" for line in footer.splitlines())
    # Jupyter would typeset whatever stands between two dollar signs.
    html = f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
    return Bundle({"text/plain": "\n".join(lines), "text/html": html}, {})


def _html_row(tag: str, cells: Sequence[str]) -> str:
    inner = "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"
