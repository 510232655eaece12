"""A run: one cell as the notebook knows it, with its work, its output and its end."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

from msgspec.msgpack import decode

from nbdist.cluster.execution import Execution
from nbdist.errors import NbdistError
from nbdist.net.dispatcher import Caller
from nbdist.output.cell_output import CellOutput
from nbdist.protocol import messages as m
from nbdist.protocol.encoding import Job, reply_type
from nbdist.protocol.reports import Cell, Recovery

R = TypeVar("R")


@dataclass(frozen=True)
class Solo:
    """Work that each rank does as a world of one."""

    work: str | Job[Any]
    together: bool = False  # It is one program, and the ranks share its training.
    keep_going: bool = False  # Any of the ranks can do the work of all.


Work = str | Job[Any] | Solo


@dataclass(eq=False)
class Run:
    execution: Execution
    output: CellOutput
    refusal: NbdistError | None = None
    stopping: bool = False
    prompts: deque[tuple[m.Prompt, Caller]] = field(default_factory=deque)
    recoveries: dict[int, Future[Recovery]] = field(default_factory=dict)
    done: bool = False
    announced: bool = False
    # Called on the follower's thread, at each frame and bell. True: wait no more for absent ranks.
    attend: Callable[["Run"], bool] = lambda run: False
    recalled: bool = False  # It began before the notebook restarted.
    renumbered: dict[int, int] = field(default_factory=dict)  # Today's numbers, to those it knew.
    bell: SimpleQueue[None] = field(default_factory=SimpleQueue)

    @property
    def cell(self) -> Cell:
        return self.execution.cell

    @property
    def has_something_to_show(self) -> bool:
        is_blank = self.done and self.output.is_blank and not self.execution.failed
        return self.execution.has_begun and not is_blank

    @property
    def is_passed_over(self) -> bool:
        """By `%dist_wait`: it was stopped, and no feature has results of it to collect."""
        return self.done and self.stopping and self.execution.has_begun and not self.cell.note

    def number_then(self, rank: int) -> int:
        return self.renumbered.get(rank, rank)

    def results(self, job: Job[R]) -> dict[int, R]:
        """What `job` returned on each rank."""
        form = reply_type(type(job))
        return {rank: decode(end.result, type=form) for rank, end in self.execution.ends.items()}

    @property
    def lingering(self) -> bool:
        return any(end.lingering for end in list(self.execution.ends.values()))

    def recovered(self) -> dict[int, Recovery]:
        """The answers that have come."""
        return {
            rank: Recovery({}, (f"Its models could not be checked: {error}",))
            if (error := answer.exception())
            else answer.result()
            for rank, answer in self.recoveries.items()
            if answer.done()
        }
