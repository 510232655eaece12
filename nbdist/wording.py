"""Sizes, times, counts and progress, as people read them."""

import re
from collections.abc import Callable, Sequence
from functools import partial

_BAR_WIDTH = 20


def name_size(size: float, brief: bool = False) -> str:
    """`brief` is for tables and pictures."""
    for unit in ("B" if brief else "bytes", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    is_whole = unit == "bytes" or (brief and (size >= 100 or size == int(size)))
    return f"{size:.{0 if is_whole else 1}f} {unit}"


brief_size = partial(name_size, brief=True)


def format_delay(seconds: float) -> str:
    """With a steady number of decimals, for a column that is redrawn."""
    if seconds < 1:
        return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"
    return f"{seconds:.{1 if seconds < 10 else 0}f} s"


def format_number(value: float) -> str:
    """Four significant digits, but whole numbers in full until they get long."""
    if 1000 <= abs(value) < 1e7:
        return f"{value:.0f}"
    return f"{value:.4g}".replace("e+0", "e").replace("e+", "e").replace("e-0", "e-")


def format_duration(seconds: float) -> str:
    """Three significant digits, from microseconds to hours."""
    for unit, length, limit in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120)):
        if seconds / length < limit:
            return f"{max(0, round(seconds / length, 2)):.3g} {unit}"
    return f"{seconds / 60:.3g} min" if seconds < 7200 else f"{seconds / 3600:.3g} h"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def notebook_title(path: str, port: int) -> str:
    """`path` may be another system's."""
    return path.replace("\\", "/").rpartition("/")[2] or f"port {port}"


def first_few(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def progress_line(what: str, done: int, total: int, name: Callable[[int], str] = name_size) -> str:
    share = min(1, done / total) if total else 1
    bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
    return f"{what} [{bar}] {share:.0%} of {name(total)}"


def without_logins(text: str) -> str:
    """With the user, the password and the query of each URL hidden. Any may be a token."""
    text = re.sub(r"(\w\w:[/\\]+)[^/\\\s]+@", r"\1****@", text)
    return re.sub(r"""([/\\][^/\\\s?]*\?)[^\s'"]+""", r"\1****", text)
