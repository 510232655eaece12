"""The notebook's I/O thread. It turns the agents' frames into the roster's events, and obeys it.

All state here changes on that thread. Other threads read `membership`, and post tasks to `loop`.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import zmq
from msgspec import structs

from nbdist.cluster import ports
from nbdist.cluster import roster_events as e
from nbdist.cluster.diagnosis import Advice
from nbdist.cluster.member_link import MemberLink
from nbdist.cluster.membership import Member, MemberId, Membership
from nbdist.cluster.roster import Roster
from nbdist.cluster.settings import Settings
from nbdist.cluster.updates import Updates
from nbdist.errors import NbdistError
from nbdist.net import keys, lanes
from nbdist.net.delivery import Delivery
from nbdist.net.discovery import Announcer
from nbdist.net.dispatcher import Caller, Dispatcher, result_of
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop
from nbdist.net.pairing import Invitation
from nbdist.net.sockets import ServerSocket
from nbdist.protocol import frames
from nbdist.protocol.encoding import Packet, unpack
from nbdist.protocol.frames import Data, Goodbye, Header, Hello, Ping, Pong, Sync
from nbdist.protocol.messages import Died, HoldsVariables
from nbdist.protocol.unreadable import end_if_unreadable
from nbdist.protocol.updates import FROZEN

A = TypeVar("A", bound=e.Action)


class Server:
    def __init__(self, settings: Settings) -> None:
        self.loop = Loop()
        self.dispatcher = Dispatcher()
        self.closed = False
        self.last_refusal = ""
        self.links: dict[MemberId, MemberLink] = {}  # Of the members that have not left.
        self.local_keys = KeyPair.random()
        self.keys = keys.identity() if settings.remote else KeyPair.random()
        self.local_server_key = self.keys.public
        self.port = settings.port or frames.DEFAULT_PORT  # For pairing. The link has the next.
        self.port_record: ports.PortRecord | None = None  # Unless the user named the port.
        self.updates = Updates()
        self._settings = settings
        self.advice = Advice()
        self._roster = Roster(settings.local, settings.remote, self.advice)
        self._listeners: defaultdict[type, list[Callable[[Any], object]]] = defaultdict(list)
        self._invitation: Invitation | None = None
        self._announcer: Announcer | None = None  # Lasts as long as the invitation's port.
        self._address = (settings.address or "0.0.0.0") if settings.remote else "127.0.0.1"
        try:
            socket = self._listen_for_workers() if settings.remote else self._listen_at(0)
        except BaseException:
            self._close_invitation()
            self.loop.close()
            raise
        self._sockets = [socket]  # After growing, the local agent stays on this one.
        self.local_endpoint = self._address.replace("0.0.0.0", "127.0.0.1"), socket.port
        self.dispatcher.on(Died, lambda death, caller: self.tell(e.KernelDied(caller.rank, death)))
        self.dispatcher.on(
            HoldsVariables, lambda _, caller: self.tell(e.VariablesArrived(caller.rank))
        )
        self.loop.every(frames.TICK_SECONDS, self._tick)
        self._thread = threading.Thread(target=self._serve, name="nbdist-server", daemon=True)

    # For any thread.

    @property
    def membership(self) -> Membership:
        return self._roster.membership

    def listen(self, action: type[A], listener: Callable[[A], object]) -> None:
        """Listeners run on the I/O thread, in no promised order, with `membership` up to date."""
        self._listeners[action].append(listener)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Leave the agents as they are, and free the ports."""
        self.closed = True
        self.loop.stop()
        self._thread.join()

    def check_open(self) -> None:
        if self.closed:
            raise NbdistError("This cluster was shut down: start another with %dist_init.")

    def do(self, task: Callable[[], Any]) -> Any:
        """Run `task` on the I/O thread, and wait for its result."""
        return result_of(self.loop.submit(task), self.check_open)

    def invite(self) -> str:
        """Let new machines take the vacant ranks, until `stop_inviting`. Returns the code."""
        return self.do(self._invite)

    @property
    def announcer_warning(self) -> str:
        return announcer.warning if (announcer := self._announcer) else ""

    def open_to_other_machines(self, settings: Settings) -> None:
        """For a cluster that began on this machine alone. Failing changes nothing."""

        def open_socket() -> None:
            before = self._settings, self._address, self.keys
            self._settings, self._address = settings, settings.address or "0.0.0.0"
            try:
                self.keys = keys.identity()
                self._sockets.insert(0, self._listen_for_workers())
            except BaseException:
                self._close_invitation()
                self._settings, self._address, self.keys = before
                raise

        self.do(open_socket)

    def stop_inviting(self) -> None:
        if self._invitation:
            self._invitation.expired = True

    def send(self, payloads: Mapping[MemberId, bytes]) -> None:
        """In one step, so that Stop cannot leave some machines out."""
        if threading.current_thread() is not self._thread:
            self.loop.post(partial(self.send, payloads))
            return
        for name, payload in payloads.items():
            if link := self.links.get(name):
                link.send(payload)
                self._transmit_due(name)
            else:  # It left, perhaps after the caller had read its seats.
                for slot in unpack(payload).slots or [None]:
                    self.dispatcher.abandon((name, slot), "it is gone, as its worker has ended.")

    def withdraw(self, calls: set[int]) -> None:
        """Drop what has not yet crossed the links of these calls, in either direction."""

        def drop() -> None:
            for name, link in self.links.items():
                lanes.withdraw(link.delivery, calls)
                self._transmit(name, frames.Withdraw(list(calls)))

        self.loop.post(drop)

    def slow_links(self, ranks: Collection[int]) -> list[str]:
        """A line for each machine of these ranks whose link keeps a cell waiting."""
        return [
            f"… The link to {member.host.name} is slow: {link.note}"
            for member in self.membership.machines
            if (link := self.links.get(member.id)) and link.note and set(member.ranks) & set(ranks)
        ]

    # For the I/O thread.

    def tell(self, event: e.Event) -> None:
        for action in self._roster.handle(event):
            self._obey(action)
            for listener in self._listeners[type(action)]:
                listener(action)

    def _obey(self, action: e.Action) -> None:
        match action:
            case e.Admit(member):
                self.links[member.id] = MemberLink(delivery=Delivery(member.local))
                self._transmit(member.id, frames.Welcome(member.local))
                self._transmit(member.id, Ping(time.perf_counter()))
            case e.Readmit(member):
                self._transmit(member.id, *self.links[member.id].delivery.tick())
            case e.KeepWaiting(member):
                self._send(member.id, frames.encode(0, frames.Queued()))
            case e.TurnAway(member, reason):
                self.last_refusal = f"{member.host.name} was turned away. {reason}"
                self._send(member.id, frames.encode(0, frames.Refused(reason)))
            case e.HangUp(name, how):
                del self.links[name]
                self.dispatcher.abandon((name, None), how)
            case e.RankEnded():
                self.dispatcher.abandon((action.member.id, action.slot), f"it {action.death.how}.")

    def _serve(self) -> None:
        try:
            self.loop.run()
            for name in self.links:
                self._transmit(name, Goodbye())
        finally:
            for socket in self._sockets:
                socket.close()
            self._close_invitation()
            self.loop.close()

    def _listen_at(self, port: int) -> ServerSocket:
        return ServerSocket(self.loop, self._address, port, self.keys, self._admits, self._read)

    def _listen_for_workers(self) -> ServerSocket:
        def listen(port: int, record: ports.PortRecord | None) -> ServerSocket:
            self._close_invitation()
            self.port, self.port_record = port, record
            self.updates.notebook = record.notebook if record else ""
            self._invite()
            return self._listen_at(port + 1)

        if self._settings.port:
            return listen(self._settings.port, None)
        for port, record in ports.choices(ports.this_notebook(), ports.read_records()).items():
            if ports.is_free(port):
                try:
                    return listen(port, record)
                except NbdistError:
                    self._close_invitation()
                    if ports.is_free(port):  # Or another notebook was quicker.
                        raise
        raise NbdistError(
            f"All {len(frames.AUTOMATIC_PORTS)} ports that notebooks take by themselves are in "
            "use: run %dist_shutdown in another notebook, or choose a port with --port."
        )

    def _invite(self) -> str:
        if self._invitation is None or self._invitation.expired:
            self._close_invitation()
            port = self.port
            self._invitation = Invitation(self.loop, self._address, port, self.keys.public)
            self._invitation.on_other_release = self.updates.note_other_protocol
            self._announcer = Announcer(self._address, port, self.keys.public)
            self.loop.post(self._announce_if_wanted)
        return self._invitation.code

    def _announce_if_wanted(self) -> None:
        """A machine that is gone may be looking for this one's new address."""
        if self._announcer and self._invitation:
            is_missed = any(not (it.present or it.local) for it in self.membership.machines)
            self._announcer.want(is_missed or not self._invitation.expired)

    def _close_invitation(self) -> None:
        invitation, self._invitation = self._invitation, None
        if invitation:
            invitation.close()
        if self._announcer:
            self._announcer.close()

    def _admits(self, key: bytes) -> bool:
        members = self.membership.members
        if key == self.local_keys.public or any(members[it].key == key for it in self.links):
            return True
        return bool(self._settings.remote) and keys.knows_worker(key)

    def _send(self, name: MemberId, parts: Sequence[bytes | memoryview]) -> bool:
        return any(socket.send(name, parts) for socket in self._sockets)

    def _transmit(self, name: MemberId, header: Header, payload: bytes | memoryview = b"") -> None:
        link = self.links[name]
        if not self._send(name, frames.encode(link.epoch, header, payload)):
            link.connected = False
            self.loop.post(partial(self._report_presence, name))

    def _transmit_due(self, name: MemberId) -> None:
        for outgoing in self.links[name].delivery.due(time.perf_counter()):
            self._transmit(name, *outgoing)

    def _report_presence(self, name: MemberId) -> None:
        if (link := self.links.get(name)) is None:
            return
        if not link.reachable:
            self.tell(e.WentQuiet(name, link.silent_ticks))
        elif not self.membership.members[name].present:
            self.tell(e.Returned(name))

    def _tick(self) -> None:
        for name, link in self.links.items():
            link.tick()
            self._transmit(name, Ping(time.perf_counter()))
            self._transmit(name, *link.delivery.tick())
            self._report_presence(name)
        self.tell(e.Tick())
        self._announce_if_wanted()

    def _read(self, name: MemberId, key: bytes, parts: list[zmq.Frame]) -> None:
        try:
            if parts[0].buffer == FROZEN:
                self._send(name, self.updates.answer(key, parts[-1].buffer))
                return
            epoch, header, payload = frames.decode([part.buffer for part in parts])
        except frames.OtherProtocol:
            self.updates.note_other_protocol(parts[0].bytes, key, keys.worker_name(key))
            self._send(name, [frames.PROTOCOL])
            return
        except ValueError:
            return
        link = self.links.get(name)
        if link and self.membership.members[name].key != key:
            return
        if isinstance(header, Hello) and link:
            self._transmit(name, frames.Welcome(self.membership.members[name].local))
        elif isinstance(header, Hello) and self.updates.displaces(key, header):
            self._send(name, frames.encode(0, frames.Refused(frames.DISPLACED)))
        elif isinstance(header, Hello):
            invited = self._invitation is not None and not self._invitation.expired
            self.tell(e.Applied(Member(name, key, header, key == self.local_keys.public), invited))
        elif isinstance(header, Goodbye) and (not link or epoch == link.epoch):
            self.tell(
                e.MemberLeft(name, "ended with its worker. Start `nbdist worker` there again")
            )
        elif link and epoch == link.epoch:
            self._on_frame(name, link, header, payload)
        else:
            self._send(name, frames.encode(epoch, frames.Stranger()))

    def _on_frame(
        self, name: MemberId, link: MemberLink, header: Header, payload: memoryview
    ) -> None:
        link.silent_ticks, link.connected = 0, True
        self._report_presence(name)
        if isinstance(header, Pong):
            link.on_pong(header)
            host = self.membership.members[name].host
            found = structs.replace(host, address=header.address, dialled=header.dialled)
            if header.address and found != host:
                self.tell(e.MemberMoved(name, found))
        elif isinstance(header, Data | Sync):
            whole, answers = link.delivery.receive(header, payload, time.perf_counter())
            for answer in answers:
                self._transmit(name, *answer)
            self._transmit_due(name)
            if whole:
                self._dispatch(name, unpack(whole))

    def _dispatch(self, name: MemberId, packet: Packet) -> None:
        slot = packet.slots[0] if packet.slots else None
        if end := end_if_unreadable(packet, slot or 0):
            packet = unpack(end)
        member = self.membership.members[name]
        if (rank := member.ranks[0] if slot is None else member.rank_at(slot)) is None:
            return  # The last words of a rank that was removed.
        caller = Caller(lambda it: self.send({name: it}), packet.slots, packet.call, rank)
        self.dispatcher.dispatch(packet, (name, slot), caller)
