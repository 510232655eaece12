"""Where a sweep's files lie. The layout is the same on the laptop and on the PCs.

maps/laptop                       a random name, with which this machine's sweeps' names begin
maps/SWEEP.json                   its ticket, on the laptop alone
maps/SWEEP/ROUND.tasks            what the machines take ahead
maps/SWEEP/ROUND-RANK.results     written by that rank, and copied to the laptop as it grows
"""

import contextlib
import re
import shutil
from pathlib import Path

from nbdist.errors import NbdistError
from nbdist.machine.folders import maps_folder

_SWEEP = re.compile(r"[0-9a-f]+-[0-9a-f]+")
_RESULTS = re.compile(r"([0-9]+)-([0-9]+)\.results")


def folder_of(sweep: str) -> Path:
    if not _SWEEP.fullmatch(sweep):
        raise NbdistError(f"{sweep!r} is not the name of a map's folder.")
    return maps_folder() / sweep


def tasks_name(round_number: int) -> str:
    return f"{round_number}.tasks"


def results_name(round_number: int, rank: int) -> str:
    return f"{round_number}-{rank}.results"


def round_and_rank(name: str) -> tuple[int, int]:
    if not (match := _RESULTS.fullmatch(name)):
        raise NbdistError(f"{name!r} is not the name of a file of results.")
    return int(match[1]), int(match[2])


def sweeps_of(laptop: str) -> list[str]:
    names = (path.name for path in maps_folder().iterdir())
    return [name for name in names if _SWEEP.fullmatch(name) and name.startswith(f"{laptop}-")]


def result_sizes(folder: Path) -> dict[str, int]:
    with contextlib.suppress(FileNotFoundError):
        files = (path for path in folder.iterdir() if _RESULTS.fullmatch(path.name))
        return {path.name: path.stat().st_size for path in files}
    return {}


def remove_tasks(folder: Path, keep: str = "") -> None:
    for path in set(folder.glob("*.tasks")) - {folder / keep}:
        with contextlib.suppress(OSError):  # Windows keeps a file that a rank still reads.
            path.unlink()


def remove(sweep: str) -> None:
    """What Windows keeps, as a rank has it open, goes with a later map."""
    shutil.rmtree(folder_of(sweep), ignore_errors=True)
