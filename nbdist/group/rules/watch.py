"""Asks the other ranks what they are doing, once this one has been blocked for a while.

The answers release a send or recv whose partner has left, and reveal deadlocks. Pure: the time
arrives through `tick`.
"""

import weakref
from collections.abc import Callable

from nbdist.group.rules.calls import Blocked, Call, CellRun, Stage
from nbdist.group.rules.deadlock import describe_circle, find_circle
from nbdist.group.rules.matcher import Matcher
from nbdist.group.rules.messages import Fault, Message, Need, Probe, ProbeReply, Verdict

_PATIENCE = 0.05
_LONGEST_INTERVAL = 0.4


class DeadlockWatch:
    def __init__(
        self,
        matcher: Matcher,
        size: int,
        send: Callable[[int, Message], None],
        has_busy_threads: Callable[[], bool],
    ) -> None:
        # Messages exchanged with each rank, other than ours. Whoever carries them counts them.
        self.sent = [0] * size
        self.seen = [0] * size
        self._matcher = matcher
        self._send = send
        self._has_busy_threads = has_busy_threads
        # Weakly, or a finished call's tensors would keep their memory until the next tick.
        self._blocked: Callable[[], Blocked | None] = lambda: None
        self._wait = 0  # Numbers the waits, so that a late answer is not taken for a fresh one.
        self._next_probe = 0.0
        self._unanswered: set[int] = set()
        self.awaited_echoes: set[int] = set()  # From ranks whose isend may yet be matched.
        self._statuses: dict[int, ProbeReply] = {}

    def forget(self, rank: int) -> None:
        """The rank was replaced."""
        self.sent[rank] = self.seen[rank] = 0
        self._unanswered.discard(rank)
        self._statuses.pop(rank, None)

    def tick(self, now: float) -> None:
        run = self._matcher.running
        blocked = run.blocked if run else None
        if blocked and blocked is not self._blocked():
            self._blocked, self._statuses = weakref.ref(blocked), {}
            self._wait += 1
            self._next_probe = blocked.since + _PATIENCE
        if not run or not blocked or now < self._next_probe:
            return
        self._next_probe = now + min(now - blocked.since, _LONGEST_INTERVAL)
        if blocked.call and blocked.call.stage is Stage.MOVING:
            return
        asked = {*run.cell.ranks, *(blocked.call.ranks if blocked.call else ())}
        for rank in asked - {self._matcher.rank, *self._unanswered, *self._matcher.dead}:
            self._unanswered.add(rank)
            self._send(rank, Probe(run.cell.id, self._wait))
        self._release_if_alone(run)

    def receive(self, rank: int, message: Probe | ProbeReply) -> None:
        if isinstance(message, Probe):
            self._send(rank, self._status(message.cell, message.wait))
            return
        self._unanswered.discard(rank)
        run = self._matcher.running
        if run and run.blocked and run.blocked is self._blocked() and message.wait == self._wait:
            if rank not in run.cell.ranks:
                message.left = self._matcher.not_selected([rank])
            self._statuses[rank] = message
            self._release_if_alone(run)
            self._break_deadlock(run)

    def _status(self, cell: int, wait: int) -> ProbeReply:
        run = self._matcher.running
        needs = self._needs(run) if run and run.cell.id == cell else ()
        return ProbeReply(
            wait, self._matcher.why_left(cell), needs, tuple(self.sent), tuple(self.seen)
        )

    def _needs(self, run: CellRun) -> tuple[Need, ...]:
        """Every way in which this rank could move again, or none if it may move by itself."""
        if not run.blocked or run.callbacks:
            return ()
        heads: dict[str, Call] = {}
        for call in self._matcher.calls.values():
            if call.is_collective and call.cell is run:
                heads.setdefault(call.key[0], call)
        calls = list(heads.values())
        if awaited := run.blocked.call:
            if awaited.stage is Stage.DONE or (awaited.is_collective and awaited.cell is not run):
                return ()
            first = heads[awaited.key[0]] if awaited.is_collective else awaited
            calls = [first, *(call for call in calls if call is not first)]
        if any(call.fault or not call.missing() for call in calls) or self._has_busy_threads():
            return ()
        return tuple(self._need(call) for call in calls)

    def _need(self, call: Call) -> Need:
        ranks = tuple(rank for rank in call.missing() if rank not in self._matcher.dead)
        any_one = not call.is_collective and len(ranks) > 1
        return Need(call.key, ranks, any_one, call.kind, call.where)

    def _release_if_alone(self, run: CellRun) -> None:
        # Only an answer to a probe sent during this wait will do: a rank that has left the cell
        # may still have an isend or irecv pending, and its reply comes after that one's.
        call = run.blocked.call if run.blocked else None
        if not call or call.is_collective or call.stage is not Stage.WAITING:
            return
        faults: list[Fault] = []
        for rank in call.ranks:
            status = None if rank in self.awaited_echoes else self._statuses.get(rank)
            fault = self._matcher.dead.get(rank) or (status.left if status else None)
            if status and not fault:
                fault = run.left.get(rank)  # It died in this cell, and its replacement answered.
            if not fault:
                return
            faults.append(fault)
        self._matcher.fail(call, min(faults, key=lambda fault: "finished" in fault.text))

    def _break_deadlock(self, run: CellRun) -> None:
        me = self._matcher.rank
        if not any(status.needs for status in self._statuses.values()):
            return
        statuses = {**self._statuses, me: self._status(run.cell.id, self._wait)}
        circle = find_circle(me, statuses)
        if not circle or me != min(circle):  # One rank speaks for all, so that they agree.
            return
        needs = {rank: statuses[rank].needs[0] for rank in circle}
        fault = describe_circle(needs, self._matcher.hosts)
        for rank in circle - {me}:
            self.sent[rank] += 1
            self._send(rank, Verdict((needs[rank].key,), fault))
        self._matcher.receive(me, Verdict((needs[me].key,), fault))
