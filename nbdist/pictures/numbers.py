"""Numbers, short enough for a picture."""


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
