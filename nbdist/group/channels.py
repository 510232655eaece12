"""Messages between the ranks of a cell, for work that goes on when one of them leaves.

A collective needs every rank, and a send needs its recv. A channel's message needs neither: it
never blocks, and arrives once and in order unless its sender has gone. Once a rank counts another
as gone, it reads nothing more from it in that cell, and tells the others to do likewise.
"""

import itertools
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar, cast

from nbdist.errors import NbdistError
from nbdist.group.callsite import name_line, users_frame
from nbdist.group.coordinator import SLICE, Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.rules.calls import Call, CellRun, Stage
from nbdist.group.rules.messages import ChannelPage, Fault, Heartbeat, Left, Message
from nbdist.machine import clock

T = TypeVar("T")

SILENT_TICKS = 30  # A machine that loses its power or its cable closes no connection.
_PAGE = 128 << 10  # Each page is a sign of life, however slow the link.


class Channel:
    """One conversation. Methods need its lock, and the callbacks are called with it."""

    def __init__(
        self,
        coordinator: Coordinator,
        run: CellRun,
        number: int,
        name: str,
        notice_deaths: Callable[[], None],
    ) -> None:
        self.rank, self.ranks, self.hosts = coordinator.rank, run.cell.ranks, coordinator.hosts
        self.lock = coordinator.lock
        self.run, self.number = run, number
        self.gone: frozenset[int] = frozenset()
        self.is_patient = False  # Silent ranks may come back, and are left behind only at its end.
        self.fault: Fault | None = None
        self.on_message: Callable[[int, bytes], None] = lambda rank, data: None
        self.on_gone: Callable[[], None] = lambda: None
        self.on_tick: Callable[[], None] = lambda: None
        self._coordinator, self._name, self._notice_deaths = coordinator, name, notice_deaths
        self._waits = itertools.count()
        self._pages: dict[int, list[bytes]] = defaultdict(list)
        self._wait: Call | None = None

    @property
    def others(self) -> list[int]:
        return [rank for rank in self.ranks if rank != self.rank and rank not in self.gone]

    def send(self, ranks: Iterable[int], data: bytes) -> None:
        whole = memoryview(data)
        for rank in ranks:
            for start in range(0, len(data), _PAGE):
                page, more = cast(bytes, whole[start : start + _PAGE]), start + _PAGE < len(data)
                self._coordinator.enqueue(
                    rank, ChannelPage(self.run.cell.id, self.number, page, more)
                )

    def is_backed_up(self, rank: int) -> bool:
        return rank not in self.gone and bool(self._coordinator.queued[rank])

    def take(self, rank: int, page: ChannelPage) -> None:
        if page.fault:
            self.fault = self.fault or page.fault
            self.wake()
            return
        self._pages[rank].append(page.data)
        if not page.more:
            self.on_message(rank, b"".join(self._pages.pop(rank)))

    def raise_if_failed(self) -> None:
        if self.fault:
            self.wait(self.others)

    def read(self) -> None:
        """Take the messages that have arrived."""
        self._coordinator.mesh.drain()
        self._notice_deaths()

    def pause(self) -> None:
        """Read messages for a moment. Unlike `wait`, it also works after Stop."""
        self._coordinator.sleep(SLICE)
        self._coordinator.send_queued()
        self._notice_deaths()

    def wake(self) -> None:
        if self._wait:
            self._wait.stage = Stage.DONE
            self._coordinator.notify()

    def wait(self, ranks: Collection[int]) -> None:
        """Until `wake`, as a recv from any of `ranks` would: with the guard's watch and errors."""
        coordinator = self._coordinator
        where = name_line(users_frame(sys._getframe()))
        call = Call(self._name, tuple(ranks), where, self.run, clock.now())
        call.key = (f"channel to {self.rank}", self.run.cell.id, next(self._waits))
        call.is_collective, call.stage = False, Stage.WAITING
        call.fault = self.run.ended or self.fault
        self._wait = coordinator.matcher.calls[call.key] = call
        blocked = coordinator.block(call)
        while call.stage is Stage.WAITING and not call.fault and not held_interrupts.pending():
            coordinator.sleep(SLICE)
            coordinator.send_queued()
        call.matched = clock.now()
        coordinator.unblock(blocked)
        self._wait = None
        self._notice_deaths()
        if not (self.fault or self.gone.isdisjoint(ranks)):  # The caller goes on without them.
            call.fault = None
        coordinator.matcher.close(call)
        if call.fault:
            self.fault = call.fault
            raise call.error()


class Channels:
    """`open` and `tick` take the lock themselves, and `leads` needs none. The others need it."""

    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator, self._matcher = coordinator, coordinator.matcher
        self._deliver_others, coordinator.deliver = coordinator.deliver, self._receive
        self.lock = coordinator.lock
        self._channel: Channel | None = None
        self._opened: Counter[int] = Counter()  # By cell, as are the next two.
        self._gone: dict[int, frozenset[int]] = defaultdict(frozenset)
        self._ended: dict[int, set[int]] = defaultdict(set)  # Alive, but done with the cell.
        self._shut_out_of: int | None = None  # A cell in which the others went on without it.
        self._early: list[tuple[int, ChannelPage]] = []
        self._silence: Counter[int] = Counter()

    def open(self, name: str, listener: Callable[[Channel], T]) -> T:
        """Every rank of the cell opens its channels in turn. `listener` sets the callbacks."""
        run = self._coordinator.current_cell()
        if run is None:
            raise NbdistError(
                f"Only a cell's own thread can run {name}. To keep the notebook free, use "
                "`%%distributed --background`."
            )
        with held_interrupts, self.lock:
            number = self._opened[run.cell.id]
            self._opened[run.cell.id] += 1
            self._silence.clear()
            self._channel = Channel(self._coordinator, run, number, name, self._notice_deaths)
            self._channel.gone = self._gone[run.cell.id]
            listening = listener(self._channel)
            early, self._early = self._early, []
            for rank, page in early:  # Also from a rank that has died since.
                self._receive(rank, page)
            self._notice_deaths()
        return listening

    def close(self, channel: Channel, failure: str = "") -> None:
        """With a `failure`, such as "raised an error", the others' waits fail."""
        if failure:
            fault = channel.fault or channel.run.ended or self._matcher.blame(channel.rank, failure)
            for rank in channel.others:
                self._coordinator.send(
                    rank, ChannelPage(channel.run.cell.id, channel.number, fault=fault)
                )
        if channel.is_patient:
            self._leave_behind(channel.run, self._silent(channel))
        if self._channel is channel:
            self._channel = None

    def end_cell(self, cell: int) -> tuple[int, ...]:
        """Returns the ranks that were left behind in it."""
        self._channel = None
        self._early = [(rank, page) for rank, page in self._early if page.cell > cell]
        self._ended.pop(cell, None)
        gone = self._gone.pop(cell, ())
        return tuple(sorted(gone)) if self._opened.pop(cell, 0) else ()

    def leads(self) -> bool:
        """Whether this is the lowest rank that has not gone from the cell, or from the cluster."""
        rank, run = self._coordinator.rank, self._matcher.running
        if run is None:
            return set(self._matcher.dead).issuperset(range(rank))
        cell = run.cell
        dead = set(run.left).difference(self._ended.get(cell.id, ()))
        present = set(cell.ranks).difference(dead, self._gone.get(cell.id, ()))
        return cell.id != self._shut_out_of and all(rank <= other for other in present)

    def tick(self) -> None:
        """Once a second. Counting ticks does not hold this machine's own sleep against others."""
        if self._channel is None:
            return
        with self.lock:
            if channel := self._channel:
                self._notice_deaths()
                self._silence.update(channel.others)
                if not (channel.is_patient or channel.run.needs_all):
                    self._leave_behind(channel.run, self._silent(channel))
                for rank in channel.others:
                    if self._silence[rank] > 2:
                        self._coordinator.send(
                            rank, Heartbeat(channel.run.cell.id, wants_answer=True)
                        )
                channel.on_tick()

    def _silent(self, channel: Channel) -> list[int]:
        return [rank for rank in channel.others if self._silence[rank] > SILENT_TICKS]

    def _notice_deaths(self) -> None:
        if channel := self._channel:
            run = channel.run
            self._leave_behind(run, run.left.keys() - self._ended[run.cell.id])

    def _leave_behind(self, run: CellRun, ranks: Iterable[int]) -> None:
        cell = run.cell
        gone = self._gone[cell.id] | {rank for rank in ranks if rank in cell.ranks}
        if gone == self._gone[cell.id]:
            return
        self._gone[cell.id] = gone
        for rank in cell.ranks:  # Those that are gone too, in case they can hear.
            self._coordinator.send(rank, Heartbeat(cell.id, tuple(gone)))
        if channel := self._channel:
            channel.gone = gone
            channel.on_gone()
            channel.wake()

    def _receive(self, rank: int, message: Message) -> None:
        run = self._matcher.running
        self._silence[rank] = 0
        if type(message) is ChannelPage:
            self._route(rank, message)
        elif type(message) is Heartbeat:
            if message.wants_answer:
                self._coordinator.send(rank, Heartbeat(message.cell))
            if run and run.cell.id == message.cell and rank not in self._gone[message.cell]:
                is_shut_out = self._coordinator.rank in message.gone
                if is_shut_out:
                    self._shut_out_of = message.cell
                self._leave_behind(run, [rank] if is_shut_out else message.gone)
        else:
            is_farewell = type(message) is Left and run and message.cell == run.cell.id
            if run and is_farewell and rank not in run.left:
                self._ended[run.cell.id].add(rank)
            self._deliver_others(rank, message)

    def _route(self, rank: int, page: ChannelPage) -> None:
        if self._matcher.why_left(page.cell) or rank in self._gone[page.cell]:
            return
        channel = self._channel
        if channel and (channel.run.cell.id, channel.number) == (page.cell, page.channel):
            channel.take(rank, page)
        elif page.channel >= self._opened[page.cell]:
            self._early.append((rank, page))
