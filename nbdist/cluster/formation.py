"""Starting the ranks and forming their group, whenever the roster asks for that.

Each attempt has a thread of its own, so the cluster heals while nobody is waiting.
"""

import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future

from nbdist.cluster import planning
from nbdist.cluster.messenger import Messenger
from nbdist.cluster.roster_events import FormGroup, FormingEnded, Mourn
from nbdist.cluster.server import Server
from nbdist.cluster.settings import Settings
from nbdist.errors import NbdistError, describe
from nbdist.protocol import messages as m
from nbdist.protocol.reports import Transport

_PROBE_SECONDS = 5
_STEP_SECONDS = 60


class Formation:
    """Its attributes are what the latest attempt found. Only that attempt's thread sets them."""

    def __init__(self, server: Server, messenger: Messenger, settings: Settings) -> None:
        self.seated: dict[int, m.Seated] = {}
        self.form: m.Form | None = None
        self.fallback_reason = ""
        self._server, self._messenger, self._settings = server, messenger, settings
        self._has_lost_a_rank = threading.Event()  # During the running attempt.
        server.listen(FormGroup, self._begin)
        server.listen(Mourn, self._tell_survivors)

    def _tell_survivors(self, loss: Mourn) -> None:
        self._has_lost_a_rank.set()
        why = loss.death.how.partition(". ")[0]
        self._messenger.send(loss.survivors, m.PeerDied(loss.rank, why))

    def _begin(self, order: FormGroup) -> None:
        def attempt() -> None:
            ended = FormingEnded()
            try:
                self._start_kernels(order)
                self._form_group(order.ranks)
            except Exception as error:
                ended = FormingEnded(describe(error))
            self._server.loop.post(lambda: self._server.tell(ended))

        self._has_lost_a_rank.clear()
        threading.Thread(target=attempt, name="nbdist-formation", daemon=True).start()

    def _start_kernels(self, order: FormGroup) -> None:
        starts = {}
        for member in self._server.attendance.machines:
            if member.ranks[0] in order.ranks:
                fresh = [slot for slot in member.slots if member.rank_at(slot) in order.fresh]
                start = m.Start(member.ranks, self._settings.env, tuple(fresh), member.slots)
                starts[member.ranks[0]] = self._messenger.call_agent(member, start)
        self._messenger.gather(starts)

    def _form_group(self, ranks: Sequence[int]) -> None:
        settings = self._settings
        seated = self._seat(ranks, reset=False)
        kept = seated[ranks[0]].formed
        is_whole = all(facts.formed == kept for facts in seated.values())
        if kept and is_whole and self.form is None and self._still_suits(kept):
            self.form = kept  # Re-attached: the ranks may be training, so leave them be.
            return
        undialled = self._connect(seated)
        hosts = {rank: self._server.attendance.hosts[rank] for rank in ranks}
        planning.check_paths(hosts, seated, undialled)
        if self.form and self.form.transport == "zmq":
            transport: Transport = "zmq"
        else:
            transport, self.fallback_reason = planning.choose_transport(
                settings.backend, settings.plain, hosts, seated, undialled
            )
        try:
            self._form(ranks, transport)
        except NbdistError as error:
            if transport == "zmq" or self.form or self._has_lost_a_rank.is_set():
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
        settings = self._settings
        hosts = self._server.attendance.hosts
        addresses = planning.advertised_addresses(hosts, range(settings.local))
        # MPS is asked for the Mac's own ranks; the PCs beside it choose for themselves.
        device = "auto" if settings.device == "mps" and settings.local else settings.device
        answers: dict[int, Future[m.Seated]] = {}
        machines = self._server.attendance.machines
        numbers = {rank: at for at, member in enumerate(machines) for rank in member.ranks}
        for rank in ranks:
            name, address = hosts[rank].name, addresses[rank]
            seat = m.Seat(rank, settings.size, name, address, device, settings.env, reset)
            seat.machine, seat.machines = numbers[rank], len(machines)
            answers |= self._messenger.call([rank], seat)
        seated = self._messenger.gather(answers, _STEP_SECONDS)
        self.seated = self.seated | seated
        return seated

    def _connect(self, seated: dict[int, m.Seated]) -> dict[int, list[int]]:
        # Many ranks on few cores need longer for their handshakes.
        patience = _PROBE_SECONDS + len(seated) ** 2 / 100
        connect = m.Connect([facts.peer for facts in seated.values()], patience)
        return self._messenger.gather(
            self._messenger.call(seated, connect), patience + _STEP_SECONDS
        )

    def _form(self, ranks: Sequence[int], transport: Transport) -> None:
        messenger, plain = self._messenger, self._settings.plain
        earlier = (self.seated[rank].formed for rank in ranks)
        if any(it and (it.transport, it.plain) != (transport, plain) for it in earlier):
            self._connect(self._seat(ranks, reset=True))
        first = self.seated[min(self.seated)]
        form = m.Form(transport, secrets.token_hex(8), plain, first.peer.address, first.free_port)
        messenger.gather(messenger.call(ranks, form), _STEP_SECONDS)
        self.form = form
        survivors = [rank for rank in ranks if self.seated[rank].formed]
        messenger.send(survivors, m.Recover())
