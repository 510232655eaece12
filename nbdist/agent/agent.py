"""The agent: starts this machine's ranks, and relays between them and the notebook."""

import contextlib
import os
import platform
import secrets
import socket
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import zmq
from msgspec.structs import replace

from nbdist.agent.agent_host import AgentHost
from nbdist.agent.offer import Offer, assign_gpus, rank_environment
from nbdist.agent.rank_process import RankProcess
from nbdist.agent.uplink import Uplink
from nbdist.errors import NbdistError
from nbdist.machine.addresses import address_towards
from nbdist.machine.awake import KeepAwake
from nbdist.machine.firewall import base_python
from nbdist.machine.gpus import gpus
from nbdist.net.dispatcher import Caller, Dispatcher
from nbdist.net.keys import KeyPair
from nbdist.net.loop import Loop, Task, waiting_messages
from nbdist.net.sockets import new_socket
from nbdist.options import check_one_gpu_choice
from nbdist.output.print_buffer import read_after
from nbdist.protocol import messages as m
from nbdist.protocol.chunks import CHUNK_BYTES
from nbdist.protocol.encoding import Message, Packet, pack, tag_of, unpack
from nbdist.protocol.frames import TICK_SECONDS, Held, Hello, Host
from nbdist.protocol.launch import Launch
from nbdist.protocol.unreadable import end_if_unreadable
from nbdist.ranks import name_ranks

# Output beyond this is dropped while the notebook is not reading. Nothing else ever is.
_OUTPUT_BACKLOG_BYTES = 16 * 2**20
# The seat of a worker that was just killed takes a moment to come free.
_PATIENCE_SECONDS = 3

# The agent relays whatever else it is given without looking at it.
_FOR_THE_AGENT = {
    tag_of(form): form
    for form in (
        m.Ready,
        m.MayPrint,
        m.MayBegin,
        m.InterruptSeen,
        m.HoldsVariables,
        m.Errand,
        m.BrokenCuda,
    )
}
_TEXT = tag_of(m.Text)
_OUTPUT = {_TEXT, tag_of(m.Display), tag_of(m.Clear)}
_STOPS = {tag_of(m.Interrupt), tag_of(m.StopErrand)}
_EXECUTE, _ACTIVITY, _CELL_END = tag_of(m.Execute), tag_of(m.Activity), tag_of(m.CellEnd)


class Agent:
    def __init__(
        self,
        offer: Offer,
        address: str,
        link_port: int,
        notebook_key: bytes,
        keys: KeyPair,
        say: Callable[[str], None],
        notebook_name: str = "",
    ) -> None:
        self.loop = Loop()
        self.loop.on_bug = self._report_bug
        self.dispatcher = Dispatcher()
        self._offer, self._say = offer, say
        self.host = AgentHost(self.dispatcher)
        self._kernels: dict[int, RankProcess] = {}
        self._ranks: dict[int, int] = {}  # By slot.
        self._starting: list[Caller] = []
        self._dropped: Counter[int] = Counter()
        self._cells = self.host.cells
        self._has_gap: set[int] = set()  # The slots whose running cell has lost output.
        self._last_news = ""
        self._first_refusal: float | None = None
        self._has_served = False
        self._failure = ""
        self._awake = KeepAwake()

        self._rank_socket = new_socket(zmq.Context.instance(), zmq.ROUTER)
        self._endpoint = (
            f"tcp://127.0.0.1:{self._rank_socket.bind_to_random_port('tcp://127.0.0.1')}"
        )
        self.loop.watch(self._rank_socket, self._read_ranks)
        self._uplink = Uplink(
            self.loop, self, address, link_port, notebook_key, keys, notebook_name
        )
        self.loop.every(TICK_SECONDS, self._tick)
        self.host.send = self._uplink.send

        self.dispatcher.on(m.Start, self._start)
        self.dispatcher.on(m.Shutdown, self._shut_down)
        self.dispatcher.on(m.Shown, lambda it, _: self._cells.forget(it.cell))
        self.dispatcher.serve(m.GetLoad, self._measure_load)
        # Once a block this large has been freed, glibc reuses the memory of relayed chunks, instead
        # of returning it to the system and faulting it in again for each.
        bytes(8 * CHUNK_BYTES)

    def run(self) -> None:
        """Serve until stopped. Raises NbdistError if the notebook turns this machine away."""
        try:
            self.loop.run()
        finally:
            self._end_kernels()
            self._awake.set(False)
            self._uplink.close()
            self._rank_socket.close()
            zmq.Context.instance().destroy(linger=300)
        if self._failure:
            raise NbdistError(self._failure)

    # What the uplink asks of us.

    def hello(self) -> Hello:
        address = self._offer.address or ""
        with contextlib.suppress(OSError, NbdistError):  # With no route, no Hello leaves anyway.
            address = address or address_towards(self._uplink.address)
        name, python, folder = socket.gethostname(), base_python(), os.getcwd()
        host = Host(name, platform.system(), python, folder, address, self._uplink.address)
        claim, held = self._offer.first_rank, self._held()
        if held is None:
            return Hello(host, self._offer.procs, claim)
        # Some of its ranks may have been removed, and the others numbered again.
        claim = claim if claim == held.ranks[0] else None
        return Hello(host, len(self._ranks), claim, held, tuple(self._ranks))

    def _held(self) -> Held | None:
        if not self._kernels:
            return None
        heard = self._uplink.delivery.acknowledged
        unreported, waiting = (self._cells.unreported(heard, begun) for begun in (True, False))
        used = tuple(slot for slot, kernel in self._kernels.items() if kernel.used)
        last_cell = max(kernel.cell.id if kernel.cell else 0 for kernel in self._kernels.values())
        return Held(tuple(self._ranks.values()), used, last_cell, unreported, waiting)

    def say(self, news: str) -> None:
        if news != self._last_news:
            self._last_news = news
            self._say(news)

    def on_welcome(self) -> None:
        self._has_served = True
        self.host.transfers.reset()
        self._starting.clear()
        for unshown in self._cells.on_new_notebook(self._uplink.delivery.sent):
            self._uplink.send(pack(unshown))
        for kernel in self._kernels.values():
            self._to_rank(kernel, pack(m.NewNotebook()))

    def on_refusal(self, reason: str) -> None:
        if reason == m.REMOVED:
            self._end_kernels()
            self._uplink.discard_backlog()
        if self._has_served:  # It may hold variables, and the next %dist_init may want it.
            self.say(reason)
            return
        self._first_refusal = self._first_refusal or time.monotonic()
        if time.monotonic() - self._first_refusal >= _PATIENCE_SECONDS:
            self._give_up(reason)

    def _give_up(self, reason: str) -> None:
        self._failure = reason
        self.loop.stop()

    def on_payload(self, payload: memoryview) -> None:
        packet = unpack(payload)
        if not packet.slots:
            self.dispatcher.dispatch(
                packet, None, Caller(self._send_from_any_thread, (), packet.call)
            )
        for slot in packet.slots:
            kernel = self._kernels.get(slot)
            if end := end_if_unreadable(packet, slot):
                self._uplink.send(end)
            elif kernel and kernel.pid:
                self._note_request(kernel, packet)
                self._to_rank(kernel, payload)
            else:
                Caller(self._uplink.send, (slot,), packet.call).fail("it is not running")

    def _send_from_any_thread(self, payload: bytes) -> None:
        self.loop.post(lambda: self._uplink.send(payload))

    # The ranks' lives.

    def _start(self, start: m.Start, caller: Caller) -> None:
        if self._offer.names_gpus:
            check_one_gpu_choice(start.env, "the worker's --gpus")
        self._ranks = dict(zip(start.slots, start.ranks, strict=True))
        procs = max(self._offer.procs, max(start.slots) + 1)
        cards = self._offer.gpus
        if procs > len(cards):
            cards += assign_gpus(procs, start.gpus, self._offer.device)[len(cards) :]
        env = rank_environment(procs, start.env) | self.host.rank_environment
        for slot, kernel in list(self._kernels.items()):
            # Some variables count only at a process's start, and an unused kernel is no loss.
            is_unfit = kernel.env != env and not kernel.used
            if slot not in start.slots or slot in start.fresh or is_unfit:
                self._kernels.pop(slot).end()
                self._cells.on_death(slot, m.Died("was restarted", ""))
        for slot in start.slots:
            if slot not in self._kernels:
                token = secrets.token_hex(16)
                launch = Launch(self._endpoint, token, slot, self._offer.device, cards[slot])
                self._kernels[slot] = RankProcess(
                    self.loop, launch, env, self._on_text, self._on_death
                )
        self._starting.append(caller)
        self._report_if_started()

    def _report_if_started(self) -> None:
        if self._starting and all(kernel.pid for kernel in self._kernels.values()):
            ranks = name_ranks(self._ranks.values())
            self.say(f"Running {ranks} in {os.getcwd()}. Ctrl-C ends them.")
            while self._starting:
                self._starting.pop().reply()

    def _on_death(self, kernel: RankProcess, death: m.Died) -> None:
        slot = kernel.launch.slot
        if self._kernels.get(slot) is not kernel:  # We ended it.
            return
        self._read_ranks()  # Its last words come first.
        if unsent := read_after(kernel.printed, kernel.heard):
            self._on_text(kernel, "stdout", unsent, lambda: None)
        self._mend_gap(kernel)
        del self._kernels[slot]
        self._cells.on_death(slot, replace(death, how=f"died with {death.how}"))
        self.say(f"Rank {self._ranks[slot]} died with {death.how}.")
        if kernel.pid:
            self._uplink.send(pack(death, (slot,)))
        while self._starting:
            self._starting.pop().fail(
                f"a kernel could not start ({death.how}). "
                f"`nbdist doctor` on that machine checks its setup.\n{death.last_output}".strip()
            )

    def _shut_down(self, _: m.Shutdown, caller: Caller) -> None:
        self._end_kernels()
        caller.reply()
        self.loop.post(self._uplink.discard_backlog)
        self.say("The notebook shut its cluster down. Waiting for the next %dist_init.")

    def _end_kernels(self) -> None:
        self._starting.clear()
        self._dropped.clear()
        self._cells.clear()
        while self._kernels:
            self._kernels.popitem()[1].end()

    def _measure_load(self, _: m.GetLoad) -> dict[int, m.Load]:
        cards = {gpu.index: gpu for gpu in gpus()}
        loads = {}
        for slot, kernel in self._kernels.items():
            load, index = kernel.load(), kernel.launch.gpu
            if index is not None and (card := cards.get(index)):
                load.gpu_percent, load.gpu_memory = card.load, card.memory_used
                load.gpu_capacity = card.memory_total
            loads[slot] = load
        return loads

    def _tick(self) -> None:
        self._awake.set(self._cells.any_unfinished)
        if self._has_room():
            for kernel in self._kernels.values():
                self._state_gap(kernel)

    # Relaying.

    def _to_rank(self, kernel: RankProcess, payload: bytes | memoryview) -> None:
        self._rank_socket.send_multipart([kernel.launch.inbound, payload], copy=False)

    def _note_request(self, kernel: RankProcess, packet: Packet) -> None:
        self.host.tell_listeners(kernel.launch.slot, packet)
        if packet.tag == _EXECUTE:
            slot, cell = kernel.launch.slot, packet.read(m.Execute).cell
            self._cells.add(slot, self._ranks[slot], cell)
            if not cell.after:
                kernel.begin(cell)
        elif packet.tag in _STOPS:
            kernel.interrupt_seen = False
            self.loop.after(0.5, kernel.signal_if_deaf)

    def _read_ranks(self) -> None:
        by_name = {kernel.launch.outbound: kernel for kernel in self._kernels.values()}
        for sender, *parts in waiting_messages(self._rank_socket):
            if kernel := by_name.get(sender.bytes):
                self._from_rank(kernel, parts[0].bytes)

    def _from_rank(self, kernel: RankProcess, payload: bytes) -> None:
        packet = unpack(payload)
        self.host.tell_listeners(kernel.launch.slot, packet)
        if form := _FOR_THE_AGENT.get(packet.tag):
            caller = Caller(partial(self._to_rank, kernel), (), packet.call)
            self._hear(kernel, packet.read(form), caller)
        elif packet.tag in _OUTPUT:
            if packet.tag == _TEXT:
                kernel.heard = max(kernel.heard, packet.read(m.Text).position)
            self._send_output(kernel, payload)
        elif packet.tag == _CELL_END:
            self._on_end(kernel, packet, payload)
        elif packet.tag != _ACTIVITY or self._has_room():
            self._uplink.send(payload)

    def _hear(self, kernel: RankProcess, message: Message, caller: Caller) -> None:
        match message:
            case m.Ready(pid):
                kernel.pid = pid
                self._report_if_started()
            case m.MayPrint():
                self._uplink.when_caught_up(caller.reply)
            case m.InterruptSeen():
                kernel.interrupt_seen = True
            case m.HoldsVariables():
                kernel.used = True
                self._uplink.send(pack(message, (kernel.launch.slot,)))
            case m.MayBegin(cell):
                kernel.when_end_is_passed_on(partial(self._begin_queued, kernel, cell))
            case m.Errand(name):
                kernel.errand = name
            case m.BrokenCuda():
                kernel.broken_cuda = True

    def _begin_queued(self, kernel: RankProcess, cell_id: int) -> None:
        if self._kernels.get(slot := kernel.launch.slot) is kernel:
            kernel.begin(cell := self._cells.on_begin(slot, cell_id))
            self._uplink.send(payload := pack(m.Begin(cell), (slot,)))
            self.host.tell_listeners(slot, unpack(payload))
            self._to_rank(kernel, payload)

    def _on_text(self, kernel: RankProcess, stream: str, text: str, resume: Task) -> None:
        if self._kernels.get(kernel.launch.slot) is kernel:
            payload = _text_from(kernel, stream, text)
            self.host.tell_listeners(kernel.launch.slot, unpack(payload))
            self._send_output(kernel, payload)
        self._uplink.when_caught_up(resume)

    def _has_room(self) -> bool:
        return self._uplink.delivery.backlog_bytes < _OUTPUT_BACKLOG_BYTES

    def _send_output(self, kernel: RankProcess, payload: bytes) -> None:
        if self._has_room():
            self._state_gap(kernel)
            self._uplink.send(payload)
        else:
            self._dropped[kernel.launch.slot] += len(payload)
            self._has_gap.add(kernel.launch.slot)

    def _report_bug(self, report: str) -> None:
        """As a rank's output, since a local agent has no terminal."""
        if kernel := max(self._kernels.values(), key=lambda it: it.running, default=None):
            self._send_output(kernel, _text_from(kernel, "stderr", report))

    def _state_gap(self, kernel: RankProcess) -> None:
        if size := self._dropped.pop(kernel.launch.slot, 0):
            gap = f"\n[{size:,} bytes of output were lost: the notebook was away or behind]\n"
            self._uplink.send(_text_from(kernel, "stderr", gap))

    def _mend_gap(self, kernel: RankProcess) -> None:
        self._state_gap(kernel)
        if kernel.launch.slot in self._has_gap and kernel.cell and kernel.cell.background:
            self.host.on_gap(kernel.launch.slot, kernel.cell.id)
        self._has_gap.discard(kernel.launch.slot)

    def _on_end(self, kernel: RankProcess, packet: Packet, payload: bytes) -> None:
        slot = kernel.launch.slot
        end = unpack(end_if_unreadable(packet, slot) or payload).read(m.CellEnd)

        def pass_on() -> None:
            self._uplink.send(payload)
            self._cells.on_end(slot, end, self._uplink.delivery.sent)

        def after_output() -> None:
            if self._kernels.get(slot) is kernel:
                self._mend_gap(kernel)
                pass_on()
                kernel.running = False

        if end.dropped:  # Another cell may be running.
            pass_on()
        else:
            kernel.when_output_is_read(after_output)


def _text_from(kernel: RankProcess, stream: str, text: str) -> bytes:
    return pack(m.Text(kernel.cell.id if kernel.cell else 0, stream, text), (kernel.launch.slot,))
