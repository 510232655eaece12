"""Which cells a background cell waits for, which a failure drops, and how that is told. Pure."""

from collections.abc import Collection, Iterable, Sequence

from nbdist.cluster.execution import Execution
from nbdist.errors import NbdistError
from nbdist.protocol.reports import Cell
from nbdist.ranks import format_ranks, name_ranks
from nbdist.wording import first_few

MAX_QUEUED = 50
_TITLE_CHARS = 60


def check_room(unfinished: Sequence[Execution], remedy: str = "") -> None:
    if sum(bool(it.waiting) for it in unfinished) >= MAX_QUEUED:
        raise NbdistError(
            f"The queue is full, with {MAX_QUEUED} cells, so this one was not added. {remedy}"
        )


def ahead_of(ranks: Sequence[int], unfinished: Sequence[Execution]) -> list[Execution]:
    """The last cell on each of these ranks. Each of those waits for the ones before it."""
    # Idle ranks wait for nothing: a cell that has ended on them may need this one to end elsewhere.
    if all(it.running.isdisjoint(ranks) for it in unfinished):
        return []
    last = {rank: it for it in unfinished if not it.trouble for rank in it.cell.ranks}
    return [it for it in unfinished if any(last.get(rank) is it for rank in ranks)]


def outlasts_loss(cell: Cell, ahead: Sequence[Execution]) -> bool:
    """With other ranks ahead, a lost one might be the only one to know of a failure."""
    return cell.keep_going and all(
        it.cell.keep_going and it.cell.ranks == cell.ranks for it in ahead
    )


def behind(cell: Cell, unfinished: Sequence[Execution]) -> list[Execution]:
    """Those that wait for it, directly or through others."""
    awaited, found = {cell.id}, []
    for execution in unfinished:
        if not awaited.isdisjoint(execution.cell.after):
            awaited.add(execution.cell.id)
            found.append(execution)
    return found


def dropped_by(troubled: Execution, unfinished: Sequence[Execution]) -> list[Execution]:
    """Those behind it, unless they outlast its trouble."""
    if troubled.has_only_lost_ranks:
        unfinished = [it for it in unfinished if not it.cell.outlasts_loss]
    return behind(troubled.cell, unfinished)


def warn_of_sleep(cells: Iterable[Cell], local: Collection[int]) -> str:
    """For a queued cell and those ahead of it, if the PCs depend on ranks of this machine."""
    ranks = {rank for cell in cells for rank in cell.ranks}
    if not (here := ranks.intersection(local)) or here == ranks:
        return ""
    return (
        f"The queue needs {name_ranks(here)} of this machine, so it stops if this machine sleeps. "
        f"To run without it, give each cell `--ranks {format_ranks(ranks - here)}`."
    )


def title_of(code: str) -> str:
    first = code.strip().partition("\n")[0].strip()
    return first if len(first) <= _TITLE_CHARS else f"{first[: _TITLE_CHARS - 1]}…"


def name_cells(cells: Iterable[Cell]) -> str:
    numbers = list(dict.fromkeys(str(cell.number) for cell in cells))
    return f"cell{'s' * (len(numbers) > 1)} {first_few(numbers)}"


def describe_drops(dropped: Iterable[Execution]) -> list[str]:
    by_reason: dict[str, list[Cell]] = {}
    for execution in dropped:
        by_reason.setdefault(execution.dropped, []).append(execution.cell)
    return [
        _listing(f"Dropped {name_cells(cells)} from the queue, as {why}:", cells)
        for why, cells in by_reason.items()
    ]


def describe_queue(cells: Iterable[Cell]) -> list[str]:
    ordered = sorted(set(cells), key=lambda cell: cell.id)
    return [_listing("Queued, in order:", ordered)] if ordered else []


def _listing(heading: str, cells: Iterable[Cell]) -> str:
    lines = (f"  cell {it.number} on {name_ranks(it.ranks)}: {it.title}" for it in cells)
    return "\n".join([heading, *(line.rstrip(": ") for line in lines)])
