"""The notebook's I/O thread: admits agents, and carries messages to and from their ranks.

Its state changes on that thread only. Other threads may read it, and use the public methods.
"""

import threading
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import zmq
from msgspec import Struct

from nbdist.cluster import admission
from nbdist.cluster.diagnosis import describe_gone
from nbdist.cluster.member_link import Member
from nbdist.cluster.rendezvous import Store
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError
from nbdist.net import keys
from nbdist.net.delivery import Data, Sync
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop
from nbdist.net.pairing import Invitation
from nbdist.net.sockets import Door
from nbdist.net.switchboard import Caller, Switchboard, pack, result_of, unpack
from nbdist.protocol import frames
from nbdist.protocol.frames import Goodbye, Header, Hello, Host, Ping, Pong
from nbdist.protocol.messages import Died, StopErrand, StoreCall
from nbdist.protocol.unreadable import end_if_unreadable

T = TypeVar("T")

_QUEUE_TICKS = 3  # A queued worker says Hello each tick, or loses its place.
_GIVE_UP_TICKS = 10
_REPLACED = "A fresh, empty kernel takes its place; the other ranks keep their variables"


@dataclass
class _Applicant:
    key: bytes
    hello: Hello
    silent_ticks: int = 0


class Hub:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.loop = Loop()
        self.board = Switchboard()
        self.seats: dict[int, Member] = {}
        self.closed = False
        self.last_refusal = ""
        # Listeners, called on the I/O thread.
        self.on_seated: list[Callable[[Member], None]] = []
        self.on_return: list[Callable[[Member], None]] = []
        self.on_death: list[Callable[[int, Died], None]] = []

        self.local_keys = KeyPair.random()
        self.keys = keys.identity() if settings.remote else KeyPair.random()
        self._members: dict[bytes, Member] = {}
        self._queue: dict[bytes, _Applicant] = {}
        self._invitation: Invitation | None = None
        self._address = (settings.address or "0.0.0.0") if settings.remote else "127.0.0.1"
        try:
            if settings.remote:
                self._invite()
            port = settings.port + 1 if settings.remote else 0
            self._door = Door(self.loop, self._address, port, self.keys, self._admits, self._read)
        except BaseException:
            if self._invitation:
                self._invitation.close()
            self.loop.close()
            raise
        self.local_endpoint = self._address.replace("0.0.0.0", "127.0.0.1"), self._door.port
        self.board.on(StoreCall, Store(self.loop).handle)
        self.board.on(Died, self._on_died)
        self.loop.every(frames.TICK_SECONDS, self._tick)
        self._thread = threading.Thread(target=self._serve, name="nbdist-hub", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Leave the agents as they are, and free the ports."""
        self.closed = True
        self.loop.stop()
        self._thread.join()

    # Who is here.

    @property
    def members(self) -> list[Member]:
        return list(dict.fromkeys(member for _, member in sorted(self.seats.items())))

    @property
    def hosts(self) -> dict[int, Host]:
        return {rank: member.host for rank, member in self.seats.items()}

    @property
    def queued(self) -> list[Hello]:
        return [applicant.hello for applicant in list(self._queue.values())]

    def is_reachable(self, rank: int) -> bool:
        return rank in self.seats and self.seats[rank].reachable

    def unreachable(self, ranks: Iterable[int]) -> set[int]:
        return {rank for rank in ranks if not self.is_reachable(rank)}

    def vacant(self) -> set[int]:
        return self.unreachable(range(self.settings.local, self.settings.size))

    def invite(self) -> str:
        """Let new machines take the vacant ranks, until `stop_inviting`. Returns the code."""
        return result_of(self.loop.submit(self._invite), self.check_open)

    def stop_inviting(self) -> None:
        if self._invitation:
            self._invitation.expired = True

    # Talking to ranks and agents.

    def send(self, ranks: Iterable[int], message: Struct) -> None:
        """Crosses the link once for each machine."""
        self._post(ranks, message, 0)

    def call(
        self, ranks: Iterable[int], message: Struct, form: Any = None
    ) -> dict[int, Future[Any]]:
        """Like `send`, with each rank's answer to come, decoded as `form`."""
        call, seats = self.board.new_call(), self.seats
        answers = {
            rank: self.board.expect(call, (seats[rank], seats[rank].ranks.index(rank)), form)
            for rank in ranks
        }
        try:
            self._post(answers, message, call)
        except NbdistError:
            for answer in answers.values():
                answer.cancel()
            raise
        return answers

    def call_agent(self, member: Member, message: Struct, form: Any = None) -> Future[Any]:
        call = self.board.new_call()
        payload = pack(message, (), call)
        answer = self.board.expect(call, (member, None), form)
        self._send_from_any_thread(member, payload)
        return answer

    def result(self, rank: int, answer: Future[T], deadline: float = float("inf")) -> T:
        """Wait for an answer from that rank's machine. Errors name the rank and its host."""
        member = self.seats[rank]

        def check() -> None:
            self.check_open()
            if member.left or member.silent_ticks >= _GIVE_UP_TICKS:
                raise _Named(describe_gone([rank], self.hosts))
            if time.monotonic() > deadline:
                raise NbdistError(f"no answer. `%dist_restart --ranks {rank}` restarts it alone.")

        try:
            return result_of(answer, check)
        except _Named as error:
            raise NbdistError(str(error)) from None
        except NbdistError as error:
            raise NbdistError(f"rank {rank} ({member.host.name}): {error}") from None

    def gather(
        self, answers: Mapping[int, Future[T]], timeout: float = float("inf")
    ) -> dict[int, T]:
        deadline = time.monotonic() + timeout
        try:
            return {rank: self.result(rank, answer, deadline) for rank, answer in answers.items()}
        except KeyboardInterrupt:  # The user's code may be what keeps them from answering.
            late = [rank for rank, it in answers.items() if it.cancelled() or not it.done()]
            self.send(late, StopErrand())
            raise
        finally:
            for answer in answers.values():
                answer.cancel()

    def check_open(self) -> None:
        if self.closed:
            raise _Named("This cluster was shut down: start another with %dist_init.")

    def _post(self, ranks: Iterable[int], message: Struct, call: int) -> None:
        slots: dict[Member, list[int]] = {}
        for rank in ranks:
            slots.setdefault(self.seats[rank], []).append(self.seats[rank].ranks.index(rank))
        payloads = {member: pack(message, chosen, call) for member, chosen in slots.items()}

        def send_all() -> None:
            for member, payload in payloads.items():
                self._send(member, payload)

        self._on_loop(send_all)  # In one step, so that Stop cannot leave some machines out.

    def _send_from_any_thread(self, member: Member, payload: bytes) -> None:
        self._on_loop(lambda: self._send(member, payload))

    def _on_loop(self, task: Callable[[], object]) -> None:
        if threading.current_thread() is self._thread:
            task()
        else:
            self.loop.post(task)

    # The I/O thread.

    def _serve(self) -> None:
        try:
            self.loop.run()
            for member in self._members.values():
                self._transmit(member, Goodbye())
        finally:
            self._door.close()
            if self._invitation:
                self._invitation.close()
            self.loop.close()

    def _invite(self) -> str:
        if self._invitation is None or self._invitation.expired:
            if self._invitation:
                self._invitation.close()
                self._invitation = None
            port = self.settings.port
            self._invitation = Invitation(self.loop, self._address, port, self.keys.public)
        return self._invitation.code

    def _admits(self, key: bytes) -> bool:
        if key == self.local_keys.public or any(it.key == key for it in self._members.values()):
            return True
        return bool(self.settings.remote) and keys.knows_worker(key)

    def _send(self, member: Member, payload: bytes) -> None:
        if not member.left:
            self._transmit(member, *member.delivery.send(payload))

    def _transmit(self, member: Member, header: Header, payload: bytes = b"") -> None:
        if not self._door.send(member.name, frames.encode(member.epoch, header, payload)):
            member.connected = False

    def _tick(self) -> None:
        for member in self._members.values():
            member.silent_ticks += 1
            self._transmit(member, Ping(time.perf_counter()))
            self._transmit(member, *member.delivery.tick())
        for name, applicant in list(self._queue.items()):
            applicant.silent_ticks += 1
            if applicant.silent_ticks > _QUEUE_TICKS:
                del self._queue[name]

    def _read(self, name: bytes, key: bytes, parts: list[zmq.Frame]) -> None:
        try:
            epoch, header, payload = frames.decode(parts)
        except frames.OtherProtocol:
            self.last_refusal = "A machine with another nbdist release was turned away."
            self._door.send(name, [frames.PROTOCOL])
            return
        except ValueError:
            return
        member = self._members.get(name)
        if member and member.key != key:
            return
        if isinstance(header, Hello):
            if member:
                self._transmit(member, frames.Welcome())
            else:
                self._on_hello(name, key, header)
        elif member and epoch == member.epoch:
            self._on_frame(member, header, payload)
        elif isinstance(header, Goodbye):
            self._queue.pop(name, None)
        else:
            self._door.send(name, frames.encode(epoch, frames.Stranger()))

    def _on_frame(self, member: Member, header: Header, payload: memoryview) -> None:
        was_away = not member.reachable
        member.silent_ticks, member.connected = 0, True
        if isinstance(header, Data | Sync):
            deliver, answers = member.delivery.receive(header, len(payload))
            for answer in answers:
                self._transmit(member, *answer)
            if deliver:
                self._dispatch(member, payload)
        elif isinstance(header, Pong):
            member.on_pong(header)
        elif isinstance(header, Goodbye):
            self.retire(member, "ended with its worker. Start `nbdist worker` there again")
        if was_away and member.reachable:
            self._transmit(member, *member.delivery.tick())
            for listener in self.on_return:
                listener(member)

    def _dispatch(self, member: Member, payload: memoryview) -> None:
        packet = unpack(payload)
        slot = packet.slots[0] if packet.slots else None
        if end := end_if_unreadable(packet, slot or 0):
            packet = unpack(end)
        send = partial(self._send_from_any_thread, member)
        caller = Caller(send, packet.slots, packet.call, member.ranks[slot or 0])
        self.board.dispatch(packet, (member, slot), caller)

    def _on_hello(self, name: bytes, key: bytes, hello: Hello) -> None:
        if key == self.local_keys.public:
            self._seat(name, key, hello, tuple(range(self.settings.local)))
            return
        inviting = self._invitation is not None and not self._invitation.expired
        if not inviting and (former := self._former_self(key, hello)):
            self._seat(name, key, hello, former.ranks)
            return
        vacant = self.vacant() if inviting else set()
        self._queue.pop(name, None)
        if reason := admission.refusal(vacant, self.queued, hello):
            self.last_refusal = f"{hello.host.name} was turned away. {reason}"
            self._door.send(name, frames.encode(0, frames.Refused(reason)))
            return
        self._queue[name] = _Applicant(key, hello)
        if sum(each.procs for each in self.queued) < len(vacant):
            self._door.send(name, frames.encode(0, frames.Queued()))
            return
        queue, self._queue = self._queue, {}
        hellos = {name: applicant.hello for name, applicant in queue.items()}
        for name, ranks in admission.assign(vacant, hellos).items():
            self._seat(name, queue[name].key, hellos[name], ranks)

    def _former_self(self, key: bytes, hello: Hello) -> Member | None:
        """The member whose place a restarted worker may take without being invited."""
        gone = [
            member
            for member in self.members
            if member.key == key
            and not member.reachable
            and hello.held is None
            and hello.procs == member.hello.procs
            and hello.first_rank in (None, member.ranks[0])
        ]
        return min(gone, key=lambda member: member.host != hello.host, default=None)

    def _seat(self, name: bytes, key: bytes, hello: Hello, ranks: tuple[int, ...]) -> None:
        for former in {self.seats[rank] for rank in ranks if rank in self.seats}:
            self.retire(former, f"lost its worker. {_REPLACED}")
        member = Member(name, key, hello, ranks, local=key == self.local_keys.public)
        self._members[name] = member
        self.seats = self.seats | dict.fromkeys(ranks, member)
        self._transmit(member, frames.Welcome())
        self._transmit(member, Ping(time.perf_counter()))
        for listener in self.on_seated:
            listener(member)

    def _on_died(self, death: Died, caller: Caller) -> None:
        self.lose(caller.rank, Died(f"died with {death.how}. {_REPLACED}", death.last_output))

    def retire(self, member: Member, how: str) -> None:
        """On the I/O thread: this agent and its ranks have ended."""
        if not member.left:
            member.left = True
            del self._members[member.name]
            self.board.abandon((member, None), how)
            for rank in member.ranks:
                self.lose(rank, Died(how, ""))

    def lose(self, rank: int, death: Died) -> None:
        """On the I/O thread: this rank's kernel has ended."""
        member = self.seats[rank]
        self.board.abandon((member, member.ranks.index(rank)), f"it {death.how}.")
        for listener in self.on_death:
            listener(rank, death)


class _Named(NbdistError):
    """Already says which rank it is about, if any."""
