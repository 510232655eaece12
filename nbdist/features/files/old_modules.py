"""Saying so when a cell runs with other code than the laptop has."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.membership import Seat
from nbdist.cluster.roster_events import Admit, RankEnded
from nbdist.disk.paths import portable
from nbdist.errors import NbdistError
from nbdist.features.files import messages as m
from nbdist.features.files.imported import source_at
from nbdist.net.dispatcher import Caller
from nbdist.output.merge import label
from nbdist.ranks import group_equal
from nbdist.wording import first_few

Finding = tuple[Seat, str, bytes]  # A path, and the digest of the laptop's file.


class OldModules:
    def __init__(self, host: ClusterHost) -> None:
        self.originals: dict[
            str, Path
        ] = {}  # By path on the ranks. Others are in the first folder.
        self._host = host
        self._in_use: dict[Seat, dict[str, m.ModuleSource]] = {}
        self._reloads: dict[Seat, Future[Any]] = {}  # Each seat's latest.
        self._said_of_this_cell: set[Finding] = set()
        self._said_once: set[Finding] = set()
        host.on(m.ModulesInUse, self._on_report)
        host.listen(RankEnded, lambda it: self._in_use.pop((it.member.id, it.slot), None))
        host.listen(Admit, self._on_seated)
        host.before_cell.append(self._before_cell)
        host.after_cell.append(self._check)  # For what the cell itself has imported.

    def expect_reload(self, rank: int, answer: Future[Any]) -> None:
        """It runs before the rank's next cell, and until then the rank's last report is stale."""
        self._reloads[self._host.membership.seat_of(rank)] = answer

    def _on_seated(self, admit: Admit) -> None:
        if admit.member.hello.held:
            self._host.later(
                0, lambda: self._host.messenger.send(admit.member.ranks, m.ReportModules())
            )

    def _on_report(self, report: m.ModulesInUse, caller: Caller) -> None:
        self._in_use[self._host.membership.seat_of(caller.rank)] = report.sources

    def _before_cell(self, ranks: Sequence[int]) -> None:
        self._said_of_this_cell.clear()
        self._check(ranks)

    def _check(self, ranks: Sequence[int]) -> None:
        seated = [rank for rank in ranks if rank < self._host.membership.size]
        found = {
            rank: tuple(self._differing(self._host.membership.seat_of(rank))) for rank in seated
        }
        for who, modules in group_equal(found):
            if not modules:
                continue
            paths = [path for path, _ in modules]
            how = "older than" if all(older for _, older in modules) else "not the same as"
            self._host.screen.say(
                f"{label(who)} The code in use from {first_few(paths)} is {how} the laptop's: "
                f"`%dist_upload {self._as_typed(paths[0])}` reloads it, and `%dist_share .` does "
                "so before each cell."
            )

    def _differing(self, seat: Seat) -> Iterator[tuple[str, bool]]:
        """Each path, and whether the rank's is older. A later one may be meant, so is said once."""
        if seat in self._reloads and not self._reloads[seat].done():
            return
        for path, theirs in sorted(self._in_use.get(seat, {}).items()):
            with contextlib.suppress(OSError, NbdistError):
                file = self.originals.get(path) or self._host.folder / portable(path)
                facts = file.stat()
                ours = _source(file, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)
                older = theirs.modified < ours.modified
                said = self._said_of_this_cell if older else self._said_once
                if theirs.digest != ours.digest and (seat, path, ours.digest) not in said:
                    said.add((seat, path, ours.digest))
                    yield path, older

    def _as_typed(self, path: str) -> str:
        file = self.originals.get(path) or self._host.folder / path
        words = [path] if file == Path.cwd() / path else [str(file), "--as", path]
        return " ".join(f'"{word}"' if " " in word else word for word in words)


@functools.lru_cache(maxsize=1024)
def _source(file: Path, *stamp: int) -> m.ModuleSource:
    return source_at(file)
