"""The agent's connection to the notebook, which outlasts sleep, lost Wi-Fi and restarts."""

import secrets
import time
from collections.abc import Callable
from ipaddress import IPv4Address
from typing import Protocol

from nbdist.machine import clock
from nbdist.net.delivery import Delivery, Outgoing
from nbdist.net.discovery import NotebookFinder
from nbdist.net.keys import KeyPair
from nbdist.net.lanes import lane_of, withdraw
from nbdist.net.loop import Loop, waiting_messages
from nbdist.net.sockets import ClientSocket, DialResult
from nbdist.protocol import frames
from nbdist.protocol.frames import (
    Data,
    Goodbye,
    Header,
    Hello,
    Host,
    Ping,
    Pong,
    Queued,
    Refused,
    Sync,
    Welcome,
    Withdraw,
)

# A connection that died while the laptop slept looks merely quiet, so silence means dial again.
_REDIAL_AFTER_TICKS = 5
_AWAY_AFTER_TICKS = 3

FORGOTTEN = "The notebook no longer knows this machine: start the worker with a new --code."


class UplinkOwner(Protocol):
    def hello(self) -> Hello: ...
    def say(self, news: str) -> None: ...
    def on_welcome(self) -> None: ...
    def on_refusal(self, reason: str) -> None: ...
    def on_payload(self, payload: memoryview) -> None: ...


class Uplink:
    def __init__(
        self,
        loop: Loop,
        owner: UplinkOwner,
        address: str,
        port: int,
        their_key: bytes,
        keys: KeyPair,
        notebook_name: str = "",
    ) -> None:
        self.address = address  # The one being dialled.
        self.delivery = Delivery()
        self._loop, self._owner = loop, owner
        self._last_heard_at = address
        self._turn = 0  # Of the announced addresses, since the notebook was last heard.
        self._finder = NotebookFinder(port - 1, their_key, notebook_name)
        self._target = port, their_key, keys, b"agent" + secrets.token_bytes(12)
        self._host: Host  # As of the latest connection.
        self._epoch = 0
        self._seated = False
        self._silent_ticks = 0
        self._lost = False
        self._has_understood = False  # Once, the notebook at this port spoke our protocol.
        self._held_back: list[Callable[[], object]] = []
        self._dial()
        loop.every(frames.TICK_SECONDS, self._tick)

    @property
    def is_away(self) -> bool:
        return self._silent_ticks >= _AWAY_AFTER_TICKS

    @property
    def is_attached(self) -> bool:
        return self._seated and not self.is_away

    @property
    def is_deserted(self) -> bool:
        """No notebook answers, and none counts this agent among its own."""
        return not self._seated and self._silent_ticks >= _REDIAL_AFTER_TICKS

    def send(self, payload: bytes) -> None:
        self.delivery.send(payload, lane_of(payload, self.delivery.waiting))
        self._transmit_due()

    def when_caught_up(self, task: Callable[[], object]) -> None:
        """Holds a flood back, since a cell's end must wait behind it. Never waits for long."""
        self._held_back.append(task)
        self._release_if_caught_up()

    def _release_if_caught_up(self) -> None:
        if not self.is_attached or not self.delivery.is_behind:
            while self._held_back:
                self._held_back.pop()()

    def discard_backlog(self) -> None:
        """Leave the epoch, once its ranks are gone and nobody wants what they said."""
        self._seated = False
        self.delivery = Delivery()

    def close(self) -> None:
        self._finder.close()
        self._say(Goodbye())
        self._client.close(linger=300)

    def _dial(self) -> None:
        self._client = ClientSocket(self.address, *self._target)
        self._ticks_since_dial = 0
        self._loop.watch(self._client.socket, self._read)
        self._loop.watch(self._client.events, self._on_attempt)

    def _on_attempt(self) -> None:
        answer = self._client.answer(0)
        if answer is DialResult.ADMITTED:
            self._host = self._owner.hello().host
            self._loop.after(0.001, self._speak_up)
        elif answer is DialResult.DENIED:
            self._owner.on_refusal(FORGOTTEN)

    def _tick(self) -> None:
        self._silent_ticks += 1
        self._ticks_since_dial += 1
        self._finder.want(self.is_away and not IPv4Address(self._last_heard_at).is_loopback)
        if self._silent_ticks == _REDIAL_AFTER_TICKS and self._seated:
            self._lost = True
            self._owner.say("The notebook is out of reach. The ranks go on; still dialling.")
        if self.is_away:
            self._redial_if_due()
        else:
            self._last_heard_at, self._turn = self.address, 0
        self._speak_up()
        self._release_if_caught_up()

    def _redial_if_due(self) -> None:
        """At each address in turn, and at once when the notebook is first announced elsewhere."""
        announced = self._finder.addresses
        has_moved = announced and not self._turn and self.address not in announced
        if min(self._silent_ticks, self._ticks_since_dial) < _REDIAL_AFTER_TICKS and not has_moved:
            return
        choices = list(dict.fromkeys([*announced, self._last_heard_at]))
        self.address = choices[self._turn % len(choices)]
        self._turn += bool(announced)
        self._loop.unwatch(self._client.socket)
        self._loop.unwatch(self._client.events)
        self._client.close()
        self._dial()

    def _speak_up(self) -> None:
        if self._seated:
            self._transmit(self.delivery.tick())
        else:
            self._say(self._owner.hello())

    def _say(self, header: Header) -> None:
        self._client.send(frames.encode(self._epoch, header))

    def _transmit(self, outgoing: Outgoing) -> None:
        self._client.send(frames.encode(self._epoch, *outgoing))

    def _transmit_due(self) -> None:
        if self._seated:
            for outgoing in self.delivery.due(time.perf_counter()):
                self._transmit(outgoing)

    def _read(self) -> None:
        for parts in waiting_messages(self._client.socket):
            self._silent_ticks = 0
            try:
                epoch, header, payload = frames.decode([part.buffer for part in parts])
            except frames.OtherProtocol as error:
                self._seated = False
                self._owner.on_refusal(frames.DISPLACED if self._has_understood else str(error))
                continue
            self._has_understood = True
            if isinstance(header, Welcome):
                self._begin(epoch, header.local)
            elif isinstance(header, Queued):
                self._owner.say("Joined. Waiting for the other machines.")
            elif isinstance(header, Refused):
                self._owner.on_refusal(header.reason)
            elif self._seated and epoch == self._epoch:
                self._on_frame(header, payload)
        self._release_if_caught_up()

    def _begin(self, epoch: int, local: bool) -> None:
        if epoch == self._epoch:
            return
        self._epoch, self._seated, self._lost = epoch, True, False
        self._host = self._owner.hello().host
        unheard, self.delivery = self.delivery.backlog, Delivery(local)
        for payload in unheard:
            self.send(payload)
        self._owner.on_welcome()
        self._speak_up()

    def _on_frame(self, header: Header, payload: memoryview) -> None:
        if isinstance(header, Data | Sync):
            if self._lost:
                self._lost = False
                self._owner.say("The notebook is back.")
            whole, answers = self.delivery.receive(header, payload, time.perf_counter())
            for answer in answers:
                self._transmit(answer)
            self._transmit_due()
            if whole:
                self._owner.on_payload(whole)
        elif isinstance(header, Ping):
            self._say(Pong(header.sent, clock.now(), self._host.address, self._host.dialled))
        elif isinstance(header, Withdraw):
            withdraw(self.delivery, set(header.calls))
        else:  # Stranger or Goodbye: this epoch is over.
            self._seated = False
            if isinstance(header, Goodbye):
                self._owner.say("Waiting for the notebook.")
            else:
                self._speak_up()
