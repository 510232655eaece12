"""Sizes and progress, as people read them."""

_BAR_WIDTH = 20


def name_size(size: float) -> str:
    if size < 1024:
        return f"{size:.0f} bytes"
    for unit in ("KiB", "MiB", "GiB", "TiB"):  # noqa: B007
        size /= 1024
        if size < 1024:
            break
    return f"{size:.1f} {unit}"


def progress_line(what: str, done: int, total: int) -> str:
    share = min(1, done / total) if total else 1
    bar = ("#" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, "-")
    return f"{what} [{bar}] {share:.0%} of {name_size(total)}"
