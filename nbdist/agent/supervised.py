"""A worker's agent. It serves one notebook, beside other agents, under a supervisor."""

import os
import threading
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import structs

from nbdist.agent.agent import Agent
from nbdist.agent.offer import Offer
from nbdist.net import keys
from nbdist.net.dispatcher import Caller
from nbdist.protocol import frames
from nbdist.protocol import messages as m
from nbdist.protocol import supervision as s
from nbdist.protocol.encoding import Packet, tag_of
from nbdist.protocol.text import escaped

_SEAT = tag_of(m.Seat)


class SupervisorPipes:
    """Takes standard input and output for itself, so that no child or library meets them."""

    def __init__(self) -> None:
        self._orders, self._reports = open(os.dup(0), "rb"), open(os.dup(1), "wb")  # noqa: SIM115
        # On Windows, loading a DLL can hang while a thread reads standard input.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)

    def read(self) -> Any:
        if not (line := self._orders.readline()):
            os._exit(1)  # The worker was killed, and the ranks' guardians see to the rest.
        return msgspec.json.decode(line, type=s.Order)

    def report(self, report: s.Report) -> None:
        self._reports.write(msgspec.json.encode(report) + b"\n")
        self._reports.flush()

    def say(self, news: str) -> None:
        self.report(s.AgentNews(escaped(news)))

    def listen(self, on_order: Callable[[s.Order], object]) -> None:
        def serve() -> None:
            while True:
                on_order(self.read())

        threading.Thread(target=serve, name="nbdist-supervisor", daemon=True).start()


class SupervisedAgent(Agent):
    def __init__(self, launch: s.AgentLaunch, pipes: SupervisorPipes) -> None:
        offer = Offer(
            launch.gpus, launch.device, launch.first_rank, launch.interface, launch.names_gpus
        )
        link = launch.address, launch.port + 1, launch.notebook_key.encode(), keys.identity()
        super().__init__(offer, *link, pipes.say, launch.machine_name)
        self._launch, self._pipes = launch, pipes
        self.host.notebook = launch.notebook, launch.port
        self._reported: s.AgentState | None = None
        self._is_displaced = False
        self._refusal = ""
        self._uses_cards = False
        self._endings: list[tuple[int, Caller]] = []  # By the port whose ranks are to end.
        self.dispatcher.on(m.EndOtherRanks, self._end_others)
        self.host.overhear(self._note_device)
        self.loop.post(self._report)
        pipes.listen(lambda order: self.loop.post(lambda: self._obey(order)))

    def hello(self) -> frames.Hello:
        launch = self._launch
        return structs.replace(super().hello(), notebook=launch.notebook, digest=launch.digest)

    def on_welcome(self) -> None:
        super().on_welcome()
        self._is_displaced, self._refusal = False, ""
        self._report()

    def on_refusal(self, reason: str) -> None:
        if reason != frames.DISPLACED:
            super().on_refusal(reason)
        elif any(kernel.used for kernel in self._kernels.values()):
            self._is_displaced = True
            self.say(f"{reason} The ranks here go on, and wait for their own.")
            self._report()
        else:
            self.loop.stop()

    def _note_device(self, _: int, packet: Packet) -> None:
        if packet.tag == _SEAT:
            ours, notebooks = self._offer.device, packet.read(m.Seat).device
            self._uses_cards = (notebooks if ours == "auto" else ours) in ("auto", "cuda")
            self._report()

    def _shut_down(self, request: m.Shutdown, caller: Caller) -> None:
        super()._shut_down(request, caller)
        self.host.shares = {}
        self._report()

    def _give_up(self, reason: str) -> None:
        self._refusal = reason  # Another notebook may want this machine, so the supervisor decides.
        self._report()

    def _tick(self) -> None:
        super()._tick()
        if self._uplink.is_away:
            self._is_displaced = False
        if self._uplink.is_deserted and not self._kernels and self.host.cells.is_empty:
            self.loop.stop()
        self._report()

    def _report(self) -> None:
        kernels = self._kernels.values()
        state = s.AgentState(
            self._launch.notebook,
            self._launch.port,
            ranks=len(kernels),
            gpus=tuple(kernel.launch.gpu or 0 for kernel in kernels if self._uses_cards),
            shares=tuple(self.host.shares.items()) if kernels else (),
            running=self.host.cells.any_unfinished,
            attached=self._uplink.is_attached and not self._is_displaced,
            displaced=self._is_displaced,
            refusal=self._refusal,
            protocol=frames.PROTOCOL.decode(),
        )
        if state != self._reported:
            self._reported = state
            self._pipes.report(state)

    def _obey(self, order: s.Order) -> None:
        if not isinstance(order, s.OtherAgents):
            self.loop.stop()
            return
        self.host.other_agents = order.states
        endings, self._endings = self._endings, []
        for port, caller in endings:
            if self._abandoned_at(port):
                self._endings.append((port, caller))
            else:
                caller.reply()

    def _abandoned_at(self, port: int) -> bool:
        return any(it.abandoned and it.port == port for it in self.host.other_agents)

    def _end_others(self, request: m.EndOtherRanks, caller: Caller) -> None:
        if self._abandoned_at(request.port):
            self._endings.append((request.port, caller))
            self._pipes.report(s.EndAbandoned(request.port))
        else:
            caller.reply()

    def _measure_load(self, request: m.GetLoad) -> dict[int, m.Load]:
        self._report()
        loads = super()._measure_load(request)
        for slot, load in loads.items():
            card = self._kernels[slot].launch.gpu or 0
            load.card_shared = any(card in it.gpus for it in self.host.other_agents)
            load.abandoned = tuple(it for it in self.host.other_agents if it.abandoned)
        return loads
