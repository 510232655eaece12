"""Starting the ranks and forming their group, whenever the roster asks for that.

Each attempt has a thread of its own, so the cluster heals while nobody is waiting.
"""

import math
import secrets
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from nbdist.cluster import planning
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.resizing import describe_outdated
from nbdist.cluster.roster_events import FormGroup, FormingEnded, RankEnded, Resized
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError, describe
from nbdist.protocol import messages as m
from nbdist.protocol.reports import Transport

R = TypeVar("R")

_PROBE_SECONDS = 5
_STEP_SECONDS = 60
_RESIZED = "The cluster changed its size while its group was forming."


class Formation:
    """Its attributes are what the latest attempt found."""

    def __init__(self, server: Server, messenger: Messenger, settings: Settings) -> None:
        self.seated: dict[int, m.Seated] = {}
        self.form: m.Form | None = None
        self.fallback_reason = ""
        self.gpus = settings.gpus  # For ranks that are added on this machine.
        self.env = settings.env
        self.on_news: Callable[[str], object] = lambda line: None
        self._resizes = 0  # The membership's, when the running attempt began.
        self._awaited: Mapping[int, Future[Any]] = {}
        self._server, self._messenger, self._settings = server, messenger, settings
        self._has_lost_a_rank = threading.Event()  # During the running attempt.
        server.listen(FormGroup, self._begin)
        server.listen(RankEnded, self._tell_survivors)
        server.listen(Resized, self._on_resize)

    @property
    def unanswered(self) -> list[int]:
        """The ranks that the running attempt is waiting for."""
        return [rank for rank, answer in self._awaited.items() if not answer.done()]

    def _on_resize(self, change: Resized) -> None:
        numbers = change.numbers
        self.seated = {numbers[old]: it for old, it in self.seated.items() if old in numbers}
        for answer in self._awaited.values():
            with suppress(InvalidStateError):
                answer.set_exception(NbdistError(_RESIZED))

    def _unless_resized(self, task: Callable[[], R]) -> R:
        """An attempt's rank numbers are good only until then, so check and act in one step."""

        def checked() -> R:
            if self._server.membership.resizes != self._resizes:
                raise NbdistError(_RESIZED)
            return task()

        return self._server.do(checked)

    def _ask(self, send: Callable[[], Mapping[int, Future[R]]], timeout: float) -> dict[int, R]:
        def begin() -> Mapping[int, Future[R]]:
            self._awaited = send()
            return self._awaited

        return self._messenger.gather(self._unless_resized(begin), timeout)

    def _tell_survivors(self, loss: RankEnded) -> None:
        self._has_lost_a_rank.set()
        why = loss.death.how.partition(". ")[0]
        self._messenger.send(loss.survivors, m.PeerDied(loss.rank, why))

    def _begin(self, order: FormGroup) -> None:
        def attempt() -> None:
            ended = FormingEnded()
            try:
                self._ask(lambda: self._start_kernels(order), math.inf)
                self._form_group(order.ranks)
            except Exception as error:
                ended = FormingEnded(describe(error))
            self._server.loop.post(lambda: self._server.tell(ended))

        self._has_lost_a_rank.clear()
        self._resizes = self._server.membership.resizes
        threading.Thread(target=attempt, name="nbdist-formation", daemon=True).start()

    def _start_kernels(self, order: FormGroup) -> dict[int, Future[None]]:
        starts = {}
        for member in self._server.membership.machines:
            if member.ranks[0] in order.ranks:
                fresh = [slot for slot in member.slots if member.rank_at(slot) in order.fresh]
                start = m.Start(member.ranks, self.env, tuple(fresh), member.slots)
                start.gpus = self.gpus if member.local else None
                starts[member.ranks[0]] = self._messenger.call_agent(member, start)
        return starts

    def _form_group(self, ranks: Sequence[int]) -> None:
        settings = self._settings
        seated = self._seat(ranks, reset=False)
        if forgotten := planning.forgotten(seated):
            seated |= self._seat(forgotten, reset=True)
        kept = seated[ranks[0]].formed
        is_whole = all(facts.formed == kept for facts in seated.values())
        if kept and is_whole and self.form is None and self._still_suits(kept):
            self.form = kept  # Re-attached: the ranks may be training, so leave them be.
            return
        undialled = self._connect(seated)
        if planning.blocked_pairs(undialled):
            undialled = self._connect(seated)  # The relay may need longer.
        hosts = {rank: self._server.membership.hosts[rank] for rank in ranks}
        planning.check_paths(hosts, seated, undialled)
        is_first = self.form is None or not any(facts.formed for facts in seated.values())
        if not is_first and self.form and self.form.transport == "zmq":
            transport: Transport = "zmq"
        else:
            transport, self.fallback_reason = planning.choose_transport(
                settings.backend, settings.plain, hosts, seated, undialled
            )
        try:
            self._form(ranks, transport)
        except NbdistError as error:
            if transport == "zmq" or not is_first or self._has_lost_a_rank.is_set():
                raise
            obstacle = f"{transport} failed on {str(error).partition(chr(10))[0].rstrip('.')}"
            transport, self.fallback_reason = planning.fall_back(
                settings.backend, settings.plain, obstacle
            )
            self._connect(self._seat(ranks, reset=True))
            self._form(ranks, transport)

    def _still_suits(self, form: m.Form) -> bool:
        settings = self._settings
        allowed = ("gloo", "zmq") if settings.backend == "auto" else (settings.backend,)
        return form.plain == settings.plain and form.transport in allowed

    def _seat(self, ranks: Sequence[int], reset: bool) -> dict[int, m.Seated]:
        seated = self._ask(lambda: self._offer_seats(ranks, reset), _STEP_SECONDS)
        self._unless_resized(lambda: setattr(self, "seated", self.seated | seated))
        return seated

    def _offer_seats(self, ranks: Sequence[int], reset: bool) -> dict[int, Future[m.Seated]]:
        settings, membership = self._settings, self._server.membership
        hosts = membership.hosts
        gone = membership.ranks_in("gone")
        addresses = planning.advertised_addresses(hosts, membership.local_ranks, gone)
        # MPS is asked for the Mac's own ranks; the PCs beside it choose for themselves.
        device = "auto" if settings.device == "mps" and settings.local else settings.device
        answers: dict[int, Future[m.Seated]] = {}
        machines = membership.machines
        numbers = {rank: at for at, member in enumerate(machines) for rank in member.ranks}
        for rank in ranks:
            name, address = hosts[rank].name, addresses[rank]
            seat = m.Seat(rank, membership.size, name, address, device, self.env, reset)
            seat.machine, seat.machines = numbers[rank], len(machines)
            seat.switches = settings.switches
            neighbours = membership.member_of(rank).ranks
            seat.local_rank, seat.local_size = neighbours.index(rank), len(neighbours)
            answers |= self._messenger.call([rank], seat)
        return answers

    def _connect(self, seated: dict[int, m.Seated]) -> dict[int, list[int]]:
        # Many ranks on few cores need longer for their handshakes.
        patience = _PROBE_SECONDS + len(seated) ** 2 / 100
        connect = m.Connect([facts.peer for facts in seated.values()], patience)
        return self._ask(lambda: self._messenger.call(seated, connect), patience + _STEP_SECONDS)

    def _form(self, ranks: Sequence[int], transport: Transport) -> None:
        messenger, plain = self._messenger, self._settings.plain
        earlier = (self.seated[rank].formed for rank in ranks)
        if any(it and (it.transport, it.plain) != (transport, plain) for it in earlier):
            self._connect(self._seat(ranks, reset=True))
        first = self.seated[min(self.seated)]
        form = m.Form(transport, secrets.token_hex(8), plain, first.peer.address, first.free_port)
        outdated = self._ask(lambda: messenger.call(ranks, form), _STEP_SECONDS)
        self.form = form
        for line in describe_outdated(outdated):
            self.on_news(line)
        survivors = [rank for rank in ranks if self.seated[rank].formed]
        self._unless_resized(lambda: messenger.send(survivors, m.Recover()))
