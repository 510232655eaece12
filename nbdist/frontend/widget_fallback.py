"""What takes a widget's place when its kernel is gone, as in a notebook that is opened again.

Jupyter saves only a widget's id, and then shows an error for it. So a plain copy is saved below
the widget, hidden, with a style that swaps the two once JupyterLab finds the widget dead.
"""

import time

from nbdist.frontend.late_output import html_of
from nbdist.output.merge import Bundle

_OUTPUT = ".jp-OutputArea-child"
# The first is the place of a widget that could not be shown; the second has lost its kernel.
_DEAD = f"{_OUTPUT}:has(.jp-OutputArea-output.jupyter-widgets,.jupyter-widgets-disconnected)"
_STYLE = (
    f"{_DEAD}:has(+{_OUTPUT} .nbdist-fallback){{display:none}}"
    f"{_DEAD}+{_OUTPUT} .nbdist-fallback{{display:block!important}}"
)


def fallback_for(content: Bundle, magic: str) -> Bundle:
    """For the display right after the widget's. `magic` brings the widget back."""
    note = f"Not live: this is from {time.strftime('%H:%M on %d %B')}. {magic} starts it again."
    copy = f"{html_of(content)}<div><em>{note}</em></div>"
    html = f'<style>{_STYLE}</style><div class="nbdist-fallback" style="display:none">{copy}</div>'
    return Bundle({"text/plain": "", "text/html": html}, {})
