"""Sending to ranks and agents, and waiting for their answers. For any thread."""

import contextlib
import math
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from nbdist.cluster.diagnosis import describe_gone
from nbdist.cluster.membership import Member, MemberId, RankSeat
from nbdist.cluster.server import Server
from nbdist.errors import NbdistError
from nbdist.net.dispatcher import is_settled
from nbdist.net.loop import Task
from nbdist.protocol.encoding import Message, Request, pack, reply_type
from nbdist.protocol.messages import StopErrand
from nbdist.transfer.channel import RequestChannel

R = TypeVar("R")

_GIVE_UP_TICKS = 10


class Messenger:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._calls: WeakKeyDictionary[Future[Any], int] = WeakKeyDictionary()

    def send(self, ranks: Iterable[int], message: Message) -> None:
        """Crosses the link once for each machine."""
        seats = self._server.membership.seats
        self._server.send(_packed([seats[rank] for rank in ranks], message, 0))

    def call(self, ranks: Iterable[int], request: Request[R]) -> dict[int, Future[R]]:
        """Like `send`, with each rank's answer to come."""
        dispatcher, seats = self._server.dispatcher, self._server.membership.seats
        call, chosen = dispatcher.new_call(), {rank: seats[rank] for rank in ranks}
        payloads = _packed(chosen.values(), request, call)
        answers = {
            rank: dispatcher.expect(call, (seat.member, seat.slot), reply_type(type(request)))
            for rank, seat in chosen.items()
        }
        self._calls.update(dict.fromkeys(answers.values(), call))
        self._server.send(payloads)
        return answers

    def send_agent(self, member: Member, message: Message) -> None:
        self._server.send({member.id: pack(message)})

    def call_agent(self, member: Member, request: Request[R]) -> Future[R]:
        call = self._server.dispatcher.new_call()
        payload = pack(request, (), call, exact=True)
        answer = self._server.dispatcher.expect(call, (member.id, None), reply_type(type(request)))
        self._calls[answer] = call
        self._server.send({member.id: payload})
        return answer

    def to_ranks(self, ranks: Collection[int]) -> RequestChannel:
        """All of them get each request, and the first one's answer stands for all."""
        return _RankChannel(self, ranks)

    def to_agent(self, member: Member) -> RequestChannel:
        return _AgentChannel(self, member)

    def give_up(self, answers: Collection[Future[Any]]) -> None:
        """Cancel these. Unlike with `cancel` alone, a large request may then never arrive."""
        for answer in answers:
            answer.cancel()
        if calls := {self._calls[answer] for answer in answers if answer in self._calls}:
            self._server.withdraw(calls)

    @contextlib.contextmanager
    def passing_stop_to(self, ranks: Collection[int], first_call: int = 0) -> Iterator[None]:
        """Around requests that run the user's code. Stop ends them, whether begun or queued."""
        first_call = first_call or self._server.dispatcher.new_call()
        try:
            yield
        except KeyboardInterrupt:
            self.send(ranks, StopErrand((first_call, self._server.dispatcher.new_call())))
            raise

    def gather(
        self,
        answers: Mapping[int, Future[R]],
        timeout: float = math.inf,
        pulse: Task = lambda: None,
    ) -> dict[int, R]:
        """Wait for the answers, which are by rank. Errors name the rank and its host.

        `pulse` is called several times a second meanwhile.
        """
        deadline, before = time.monotonic() + timeout, self._server.membership
        first_call = min((self._calls.get(it, 0) for it in answers.values()), default=0)
        try:
            with self.passing_stop_to(answers, first_call):  # An errand may be holding them up.
                return {
                    rank: self.wait(rank, before.member_of(rank), answer, deadline, pulse)
                    for rank, answer in answers.items()
                }
        finally:
            for answer in answers.values():
                answer.cancel()

    def ask_agent(self, member: Member, request: Request[R]) -> R:
        return self.to_agent(member).ask(request)

    def wait(self, rank: int, member: Member, answer: Future[R], deadline: float, pulse: Task) -> R:
        who = f"rank {rank} ({member.host.name})"
        while not is_settled(answer):
            self._server.check_open()
            pulse()
            now = self._server.membership.members.get(member.id)
            if now is None or now.left or (now.away_ticks or 0) >= _GIVE_UP_TICKS:
                raise NbdistError(describe_gone([rank], {rank: member.host}))
            if time.monotonic() > deadline:
                raise NbdistError(
                    f"{who}: no answer. `%dist_restart --ranks {rank}` restarts it alone."
                )
        try:
            return answer.result()
        except NbdistError as error:
            raise NbdistError(f"{who}: {error}") from None


class _RankChannel(RequestChannel):
    def __init__(self, messenger: Messenger, ranks: Collection[int]) -> None:
        self._messenger, self._ranks = messenger, ranks

    def send(self, message: Message) -> None:
        self._messenger.send(self._ranks, message)

    def call(self, request: Request[R]) -> dict[int, Future[R]]:
        return self._messenger.call(self._ranks, request)

    def wait(self, pending: dict[int, Future[R]], pulse: Task) -> R:
        return next(iter(self._messenger.gather(pending, pulse=pulse).values()))

    def cancel(self, calls: Collection[dict[int, Future[Any]]]) -> None:
        self._messenger.give_up([answer for call in calls for answer in call.values()])


class _AgentChannel(RequestChannel):
    def __init__(self, messenger: Messenger, member: Member) -> None:
        self._messenger, self._member = messenger, member

    def send(self, message: Message) -> None:
        self._messenger.send_agent(self._member, message)

    def call(self, request: Request[R]) -> Future[R]:
        return self._messenger.call_agent(self._member, request)

    def wait(self, pending: Future[R], pulse: Task) -> R:
        return self._messenger.wait(self._member.ranks[0], self._member, pending, math.inf, pulse)

    def cancel(self, calls: Collection[Future[Any]]) -> None:
        self._messenger.give_up(calls)


def _packed(seats: Iterable[RankSeat], message: Message, call: int) -> dict[MemberId, bytes]:
    slots: dict[MemberId, list[int]] = {}
    for seat in seats:
        slots.setdefault(seat.member or b"", []).append(seat.slot)
    return {member: pack(message, chosen, call, exact=True) for member, chosen in slots.items()}
