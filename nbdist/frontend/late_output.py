"""Fitting output into a cell that has ended, and so can gain no display. Pure."""

import base64
from collections.abc import Sequence
from html import escape

from nbdist.cluster.diagnosis import without_colour
from nbdist.output.merge import Bundle


def as_one(bundles: Sequence[Bundle]) -> Bundle:
    text = "\n".join(bundle.text for bundle in bundles)
    if all(bundle.is_text for bundle in bundles):
        return Bundle.of_text(text)
    return Bundle({"text/plain": text, "text/html": "".join(map(html_of, bundles))}, {})


def html_of(bundle: Bundle) -> str:
    data = bundle.data
    if "text/html" in data:
        return f"<div>{data['text/html']}</div>"
    if svg := data.get("image/svg+xml"):
        return _image("image/svg+xml", base64.b64encode(str(svg).encode()).decode())
    for kind in ("image/png", "image/jpeg", "image/gif"):
        if kind in data:
            return _image(kind, str(data[kind]))
    text = escape(without_colour(bundle.text))
    return f'<pre class="tex2jax_ignore mathjax_ignore" style="margin:0">{text}</pre>'


def _image(kind: str, encoded: str) -> str:
    return f'<div><img src="data:{kind};base64,{escape(encoded)}"></div>'
