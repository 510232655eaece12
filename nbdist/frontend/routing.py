"""Which cells are for the ranks. Pure."""

import re

_UNSPACED_RANK = re.compile(r"^%%rank(?=\[)")


def is_plain(cell: str) -> bool:
    """Whether automatic mode sends this cell: it begins with Python, not a magic or `!`."""
    lines = (line.strip() for line in cell.splitlines())
    first = next((line for line in lines if line and not line.startswith("#")), "%")
    return not first.lstrip("?").startswith(("%", "!"))


def with_spaced_rank(line: str) -> str:
    """IPython would take `%%rank[0]` for a magic's name."""
    return _UNSPACED_RANK.sub("%%rank ", line)
