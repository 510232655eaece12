"""Starting the ranks and forming their group: at first, and again whenever one is replaced.

The work is done on a thread of its own, so the cluster heals while nobody is asking.
"""

import secrets
import threading
from collections.abc import Collection
from concurrent.futures import Future
from queue import SimpleQueue

from nbdist.cluster import planning
from nbdist.cluster.member_link import Member
from nbdist.cluster.server import Hub
from nbdist.errors import NbdistError
from nbdist.protocol import messages as m
from nbdist.protocol.reports import Transport
from nbdist.ranks import name_ranks

_PROBE_SECONDS = 5
_STEP_SECONDS = 60


class Formation:
    def __init__(self, hub: Hub) -> None:
        self.seated: dict[int, m.Seated] = {}
        self.form: m.Form | None = None
        self.fallback_reason = ""
        self.ready: frozenset[int] = frozenset()  # Ranks that are in the group.
        self.latest: Future[None] = Future()
        self._hub = hub
        self._lock = threading.Lock()
        self._lost: set[int] = set()  # Since the current attempt started their kernels.
        self._behind: set[Member] = set()  # Away while the group last formed.
        self._requests: SimpleQueue[tuple[Future[None], Collection[int]] | None] = SimpleQueue()
        hub.on_death.append(self._on_death)
        hub.on_seated.append(lambda _: self._heal())
        hub.on_return.append(lambda member: self._heal() if member in self._behind else None)
        threading.Thread(target=self._serve, name="nbdist-formation", daemon=True).start()

    def request(self, fresh: Collection[int] = ()) -> None:
        """Bring every reachable rank into the group, the `fresh` ones with new kernels."""
        with self._lock:
            self.latest = Future()
            self._requests.put((self.latest, fresh))

    def restart(self, ranks: Collection[int]) -> None:
        """On the I/O thread."""
        with self._lock:
            self.ready -= set(ranks)
        for rank in ranks:
            self._tell_survivors(rank, "was restarted")
            self._hub.lose(rank, m.Died("was restarted", ""))
        self.request(ranks)

    def close(self) -> None:
        self._requests.put(None)

    def _heal(self) -> None:
        if self.form:
            self.request()

    def _on_death(self, rank: int, death: m.Died) -> None:
        with self._lock:
            self._lost.add(rank)
            was_ready = rank in self.ready
            self.ready -= {rank}
        if was_ready:  # One that dies while joining would otherwise be restarted for ever.
            self._tell_survivors(rank, death.how.partition(". ")[0])
            if self._hub.is_reachable(rank):
                self._heal()

    def _tell_survivors(self, rank: int, why: str) -> None:
        self._hub.send(self.ready, m.PeerDied(rank, why))

    def _serve(self) -> None:
        while request := self._requests.get():
            outcome, fresh = request
            try:
                self._bring_up(fresh)
                outcome.set_result(None)
            except Exception as error:
                outcome.set_exception(error)

    def _bring_up(self, fresh: Collection[int]) -> None:
        hub = self._hub
        present = [member for member in hub.members if member.reachable]
        ranks = sorted(rank for member in present for rank in member.ranks)
        if not fresh and self.ready.issuperset(ranks) and self._behind.isdisjoint(present):
            return
        self._behind = set(hub.members).difference(present)
        starts = {}
        for member in present:
            slots = tuple(slot for slot, rank in enumerate(member.ranks) if rank in fresh)
            start = m.Start(member.ranks, hub.settings.env, slots)
            starts[member.ranks[0]] = hub.call_agent(member, start)
        hub.gather(starts)
        with self._lock:
            self._lost.clear()
        self._form_group(ranks)
        with self._lock:
            self.ready = (self.ready | set(ranks)) - self._lost
            if self._lost:
                raise NbdistError(f"{name_ranks(self._lost)} died while the group formed.")

    def _form_group(self, ranks: list[int]) -> None:
        hub, settings = self._hub, self._hub.settings
        seated = self._seat(ranks, reset=False)
        earlier = {facts.formed for facts in seated.values()}
        kept = next(iter(earlier - {None}), None)
        if kept and len(earlier) == 1 and self.form is None and self._still_suits(kept):
            self.form = kept  # Re-attached: the ranks may be training, so leave them be.
            return
        undialled = self._connect(seated)
        hosts = {rank: hub.hosts[rank] for rank in ranks}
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
            if transport == "zmq" or self.form or self._lost:
                raise
            obstacle = f"{transport} failed on {str(error).partition(chr(10))[0].rstrip('.')}"
            transport, self.fallback_reason = planning.fall_back(
                settings.backend, settings.plain, obstacle
            )
            self._connect(self._seat(ranks, reset=True))
            self._form(ranks, transport)

    def _still_suits(self, form: m.Form) -> bool:
        settings = self._hub.settings
        allowed = ("gloo", "zmq") if settings.backend == "auto" else (settings.backend,)
        return form.plain == settings.plain and form.transport in allowed

    def _seat(self, ranks: list[int], reset: bool) -> dict[int, m.Seated]:
        hub, settings = self._hub, self._hub.settings
        hosts = hub.hosts
        addresses = planning.advertised_addresses(hosts, range(settings.local))
        # MPS is asked for the Mac's own ranks; the PCs beside it choose for themselves.
        device = "auto" if settings.device == "mps" and settings.local else settings.device
        answers: dict[int, Future[m.Seated]] = {}
        for rank in ranks:
            name, address = hosts[rank].name, addresses[rank]
            seat = m.Seat(rank, settings.size, name, address, device, settings.env, reset)
            answers |= hub.call([rank], seat, m.Seated)
        seated = hub.gather(answers, _STEP_SECONDS)
        self.seated = self.seated | seated
        return seated

    def _connect(self, seated: dict[int, m.Seated]) -> dict[int, list[int]]:
        # Many ranks on few cores need longer for their handshakes.
        patience = _PROBE_SECONDS + len(seated) ** 2 / 100
        connect = m.Connect([facts.peer for facts in seated.values()], patience)
        return self._hub.gather(
            self._hub.call(seated, connect, list[int]), patience + _STEP_SECONDS
        )

    def _form(self, ranks: list[int], transport: Transport) -> None:
        hub, plain = self._hub, self._hub.settings.plain
        earlier = (self.seated[rank].formed for rank in ranks)
        if any(it and (it.transport, it.plain) != (transport, plain) for it in earlier):
            self._connect(self._seat(ranks, reset=True))
        first = self.seated[0]
        form = m.Form(transport, secrets.token_hex(8), plain, first.peer.address, first.free_port)
        hub.gather(hub.call(ranks, form), _STEP_SECONDS)
        self.form = form
        survivors = [rank for rank in ranks if self.seated[rank].formed]
        hub.send(survivors, m.Recover())
