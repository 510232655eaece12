"""Making the ranks' states equal, even if some die meanwhile. Pure.

Each rank announces checksums of its state. The leader, which is the rank with the greatest claim,
copies its state to any that differs, and that one announces again. A rank settles once all others
hold what it holds, and count the same ranks as gone: after that, no copy from a dead leader can
change them.
"""

from collections.abc import Collection, Mapping

from msgspec.structs import replace

from nbdist.features.together.messages import StateReport


class Agreement:
    def __init__(self, rank: int) -> None:
        self.reports: dict[int, StateReport] = {}  # The latest of each rank, this one included.
        self._rank = rank
        self._copied_to: set[int] = set()

    def announce(self, **changes: object) -> StateReport:
        own = self.reports[self._rank] = replace(self.reports[self._rank], **changes)
        return own

    def leader(self, others: Collection[int]) -> int | None:
        """None until all have announced."""
        if any(rank not in self.reports for rank in others):
            return None
        return max([self._rank, *others], key=lambda rank: (self.reports[rank].claim, -rank))

    def copies_due(self, others: Collection[int]) -> Mapping[int, list[str]]:
        """The parts that this rank must send to each other one. Each is returned once."""
        own = self.reports[self._rank]
        if self.leader(others) != self._rank:
            return {}
        # One that still reads a dead leader's messages may yet change.
        ready = [r for r in others if r not in self._copied_to and self.reports[r].gone == own.gone]
        due = {rank: parts for rank in ready if (parts := self._differences(rank))}
        self._copied_to.update(due)
        return due

    def awaited(self, others: Collection[int]) -> list[int]:
        """The ranks that keep this one from settling."""
        own = self.reports[self._rank]
        return [
            rank
            for rank in others
            if not (theirs := self.reports.get(rank))
            or not (theirs.is_settled or (theirs.gone == own.gone and not self._differences(rank)))
        ]

    def _differences(self, rank: int) -> list[str]:
        own, theirs = self.reports[self._rank].checksums, self.reports[rank].checksums
        return [part for part, checksum in own.items() if theirs.get(part) != checksum]
