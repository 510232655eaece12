"""Which of the code at the cursor is for the ranks. Pure."""

import re
from typing import NamedTuple

from nbdist.frontend.arguments import split_statement
from nbdist.frontend.routing import is_plain

_HEADER = re.compile(r"\s*%%(distributed|rank)\b(.*)\n")
_LINE_MAGIC = re.compile(r"\s*%(distributed|dist_pull|dist_resync)[ \t]+")
_RANKS_FLAG = re.compile(r"--ranks[ =]+(.+?)\s*(?:--|#|$)")


class RankCode(NamedTuple):
    start: int
    end: int
    ranks: str | None


def rank_code_at(cell: str, cursor: int, automatic: bool) -> RankCode | None:
    """The stretch around the cursor that the ranks will run, if there is one."""
    if header := _HEADER.match(cell):
        ranks = header[2].partition("#")[0] if header[1] == "rank" else _ranks_in(header[2])
        return RankCode(header.end(), len(cell), ranks) if cursor >= header.end() else None
    if automatic and is_plain(cell):
        return RankCode(0, len(cell), None)
    line_start = cell.rfind("\n", 0, cursor) + 1
    line = cell[line_start:].partition("\n")[0]
    if not (magic := _LINE_MAGIC.match(line)):
        return None
    flags, _ = split_statement(line[magic.end() :], switches=("--show", "--background"))
    if cursor <= line_start + magic.end() + len(flags) and flags:
        return None
    line_end = line_start + len(line)
    start = line_end - len(line[magic.end() + len(flags) :].lstrip())
    return RankCode(start, line_end, _ranks_in(flags)) if cursor >= start else None


def _ranks_in(flags: str) -> str | None:
    found = _RANKS_FLAG.search(flags)
    return found[1] if found else None
