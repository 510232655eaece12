"""A rank's place in the cluster: its connections, its groups and the cell that it is running."""

import contextlib
import hashlib
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from nbdist.errors import CollectiveError
from nbdist.group import cell_calls, torch_autograd, torch_internals
from nbdist.group.alone import not_alone
from nbdist.group.channels import Channels
from nbdist.group.coordinator import SLICE, Coordinator
from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.installation import Installation, nccl_problem
from nbdist.group.models.registry import Models
from nbdist.group.models.torch_kinds import torch_models
from nbdist.group.movers.gloo import gloo_problem
from nbdist.group.movers.gloo_setup import form_gloo, plain_gloo_factory
from nbdist.group.notices import Notices
from nbdist.group.point_to_point import PointToPoint
from nbdist.group.process_group import GuardedGroup
from nbdist.group.recorder import Recorder
from nbdist.group.rules.calls import CellRun
from nbdist.group.rules.messages import MESH_PROTOCOL, Bye
from nbdist.machine import clock
from nbdist.patches import Patches
from nbdist.protocol.reports import (
    Cell,
    GroupReport,
    Outcome,
    Peer,
    Recovery,
    Timeline,
    Transport,
    Wait,
)
from nbdist.ranks import name_with_hosts

_AFTER_A_DEATH = "The other ranks keep their variables. Run the cell again once it is back."


class World:
    """`begin_cell`, `end_cell` and `recover` are for the main thread; the rest for any."""

    def __init__(
        self,
        rank: int,
        size: int,
        host: str,
        address: str,
        store: dist.Store,
        device: torch.device,
        models: Models | None = None,
    ) -> None:
        """`models` outlive it, and go on in the next world that is given them."""
        self._rank = rank
        self._size = size
        self._store = store
        self._device = device
        self._restore_modes = torch_autograd.save_modes(device)
        self._coordinator = Coordinator(rank, size, host, address)
        self.mesh, self._matcher = self._coordinator.mesh, self._coordinator.matcher
        self._point_to_point = PointToPoint(self._coordinator)
        self.channels = Channels(self._coordinator)
        self.notices = Notices(self._coordinator)
        self._installation: Installation | None = None
        self._peers = {rank: self.peer}
        self._present = {rank}
        self._era = ""  # Changes, alike on all ranks, whenever one is replaced.
        self._default = GuardedGroup(
            self._coordinator, self._point_to_point, "world", tuple(range(size))
        )
        self._subgroups: weakref.WeakSet[GuardedGroup] = weakref.WeakSet()
        self._subgroups_made: Counter[tuple[int | str, tuple[int, ...]]] = Counter()
        self._cell_groups: dict[str, GuardedGroup] = {}
        self._plain = False
        self._patches = Patches()
        self._models = models or torch_models(self._patches)
        self._coordinator.callbacks.install(self._patches)
        self._report = GroupReport()
        self._closed = False
        self.mesh.on_lost = lambda rank: self._note_gone(rank, "has died")
        self.mesh.start()

    @property
    def peer(self) -> Peer:
        store = self._installation.store_place if self._installation else None
        return replace(self.mesh.peer, store=store)

    @property
    def known_keys(self) -> dict[int, bytes]:
        return {rank: peer.key for rank, peer in self._peers.items()}

    @property
    def hosts(self) -> Mapping[int, str]:
        return {rank: peer.host for rank, peer in self._peers.items()}

    @property
    def dead_ranks(self) -> set[int]:
        return set(self._matcher.dead)

    def group_for_sends(self, name: str) -> dist.ProcessGroup:
        """All ranks, for sends and receives that pair only within `name`. Making it is local."""
        return GuardedGroup(self._coordinator, self._point_to_point, name, self._default.members)

    def need_all_ranks(self) -> None:
        """For the rest of the cell, a frozen rank is awaited and a silent machine is lost."""
        if run := self._matcher.running:
            run.needs_all = True

    def connect(self, peers: Sequence[Peer], timeout: float) -> list[int]:
        """Dial the peers that are new. Returns those that this rank could not dial in time."""
        if odd := [peer for peer in peers if peer.protocol != MESH_PROTOCOL]:
            raise CollectiveError(
                f"Rank {odd[0].rank} ({odd[0].host}) runs another nbdist release than rank "
                f"{self._rank} ({self.peer.host}): install the same one on both."
            )
        others = {peer.rank: peer for peer in peers if peer.rank != self._rank}
        deadline = time.monotonic() + timeout
        with held_interrupts, self.mesh:
            for rank in range(self._size):
                if rank in others:
                    self._meet(others[rank])
                elif rank != self._rank and rank not in self._matcher.dead:
                    self._note_gone(rank, "is gone")
            self._present = {self._rank, *others}
            keys = b"".join(peer.key for _, peer in sorted(self._peers.items()))
            self._era = hashlib.sha256(keys).hexdigest()[:8]
            self._default.restart_threads(self._era)
            while True:
                missing = [rank for rank in sorted(others) if not self.mesh.has_dialled(rank)]
                given_up = self._closed or time.monotonic() > deadline or held_interrupts.pending()
                if not missing or given_up:
                    return missing
                self.mesh.pause(SLICE)

    def _meet(self, peer: Peer) -> None:
        rank, known = peer.rank, self._peers.get(peer.rank)
        if known is None or known.key != peer.key:
            if known:
                self._note_gone(rank, "was replaced")
                self._retire_subgroups_of(rank)
            self.mesh.remove(rank)
            self._coordinator.forget(rank)
            self.mesh.add(peer)
        self._peers[rank], self._matcher.hosts[rank] = peer, peer.host
        if self.mesh.is_open(rank):
            self._matcher.dead.pop(rank, None)

    def _retire_subgroups_of(self, rank: int) -> None:
        for group in list(self._subgroups):
            if rank in group.members:
                group.unusable = (
                    f"This group holds {name_with_hosts([rank], self._matcher.hosts)}, which was "
                    "replaced. Create it again on all ranks, with dist.new_group."
                )

    def peer_died(self, rank: int, why: str) -> None:
        """Fail whatever needs that rank, until `connect` brings it back."""
        if rank != self._rank:
            with held_interrupts, self.mesh:
                self._note_gone(rank, f"is gone ({why.rstrip('.')})" if why else "is gone")

    def _note_gone(self, rank: int, deed: str) -> None:
        self._point_to_point.forget(rank)
        self._matcher.peer_died(rank, self._matcher.blame(rank, deed, _AFTER_A_DEATH))

    def lost_peers(self) -> list[int]:
        """Ranks whose connection closed, and whose port now refuses."""
        return self.mesh.lost()

    def form(self, transport: Transport, generation: str, plain: bool = False) -> None:
        """Install or heal the default group. All present ranks call this together."""
        plain = plain or transport == "nccl"
        why = nccl_problem(self._device) if transport == "nccl" else ""
        if why := why or (gloo_problem() if transport == "gloo" else ""):
            raise CollectiveError(
                f"Rank {self._rank} ({self.peer.host}) cannot use {transport}: {why}."
            )
        complete = self._present.isdisjoint(self._matcher.dead) and len(self._present) == self._size
        if plain or self._plain:
            self._uninstall()
        self._plain = plain
        factory: torch_internals.GroupFactory | None = self._make_group
        if plain and not complete:
            return  # torch's own group needs every rank.
        if transport == "nccl":
            factory = None
        elif plain:
            factory = plain_gloo_factory(self._coordinator, generation, self._size)
        else:
            self._choose_transport(transport, generation, complete)
        if self._installation is None:
            # torch's own groups meet in the store, so theirs is new each time.
            shared = (self._peers[rank].store for rank in sorted(self._present) if not plain)
            place = next(filter(None, shared), (generation, 0))
            self._installation = Installation(self._rank, self._size, self._store, place, factory)
            self._installation.restore()
            self._models.join(dist.group.WORLD)

    def _choose_transport(self, transport: Transport, generation: str, complete: bool) -> None:
        use_gloo = transport == "gloo"
        queue = self._default.cell_queue
        if use_gloo and complete and self._size > 1:
            fresh = form_gloo(self._coordinator, generation, self._size)
            with self.mesh:
                if not queue.jobs:  # Otherwise the next check finds the difference, and rebuilds.
                    fresh, queue.gloo = queue.gloo, fresh  # type: ignore[assignment]
        self._coordinator.use_gloo = use_gloo

    def _make_group(
        self, store: dist.Store, ranks: tuple[int, ...], rank: int, size: int
    ) -> GuardedGroup:
        if not ranks:
            return self._default
        # torch's own names count all groups ever made, so one failed cell would set them apart.
        run = self._coordinator.current_cell()
        cell = run.cell.id if run else self._era
        self._subgroups_made[cell, ranks] += 1
        identity = f"{cell}:{','.join(map(str, ranks))}:{self._subgroups_made[cell, ranks]}"
        group = GuardedGroup(self._coordinator, self._point_to_point, identity, ranks)
        with held_interrupts, self.mesh:
            self._subgroups.add(group)
        return group

    @contextlib.contextmanager
    def cell_group(self) -> Iterator[GuardedGroup]:
        """The running cell's ranks, even under --together, where the default group has one."""
        assert self._matcher.running
        ranks = self._matcher.running.cell.ranks
        name = f"cell:{self._era}:{','.join(map(str, ranks))}"
        if len(ranks) < self._size and name not in self._cell_groups:
            group = GuardedGroup(self._coordinator, self._point_to_point, name, ranks)
            with held_interrupts, self.mesh:
                self._cell_groups[name] = group
                self._subgroups.add(group)
        with not_alone():
            yield self._cell_groups.get(name, self._default)

    def on_gone(self, listener: Callable[[int], None]) -> None:
        """It is given each rank that dies or is replaced, on any thread, with the lock."""
        self._matcher.on_peer_died = listener

    def skip_cell(self, cell: Cell) -> None:
        """Release the ranks that have begun a cell which this one has dropped from its queue."""
        with held_interrupts, self.mesh:
            if not self._closed:
                self._matcher.skip_cell(cell.id)

    def begin_cell(self, cell: Cell) -> None:
        with held_interrupts:
            torch_autograd.sign_backward_passes()
            if self._matcher.running:  # An interrupt came before its `end_cell` could start.
                self.end_cell("stopped")
            self._restore_modes = torch_autograd.save_modes(self._device)
            if self._installation:
                self._installation.restore()
            threads = frozenset(threading.enumerate())
            self._subgroups_made = Counter(
                {key: count for key, count in self._subgroups_made.items() if key[0] == self._era}
            )
            with self.mesh:
                self._coordinator.recorder = Recorder(self._rank, cell.capture)
                run = CellRun(cell, threading.get_ident(), threads)
                self._matcher.begin_cell(run)
                self._models.begin_cell(run)

    def end_cell(self, outcome: Outcome) -> GroupReport:
        """Wait for the cell's collectives, or cancel them. An interrupt here acts as `abort`."""
        with held_interrupts, self.mesh:
            if run := self._matcher.running:
                knows_of_a_fault = outcome != "finished"
                if outcome == "stopped":
                    self._restore_modes()
                if outcome == "finished" and not cell_calls.await_all(self._coordinator, run):
                    outcome = "stopped"
                if outcome != "finished":
                    self._coordinator.cancel_cell(outcome)
                    cell_calls.await_unwinding(self._coordinator, run)
                    torch_internals.forget_unfinished_coalescing()
                self._matcher.end_cell(outcome)
                self._coordinator.recorder.ended = clock.now()
                self._report = replace(
                    cell_calls.report_on(run, knows_of_a_fault),
                    models=self._models.end_cell(),
                    left_behind=self.channels.end_cell(run.cell.id),
                )
                run.unseen, run.released = [], None
            held_interrupts.take()
            return self._report

    def abort(self) -> None:
        """Stop: free whatever the running cell is blocked in, and fail its later calls."""
        with held_interrupts, self.mesh:
            if run := self._matcher.running:
                self._coordinator.cancel_cell("stopped")
                if run.blocked and run.blocked.call:  # It may be an earlier cell's isend or irecv.
                    self._matcher.fail(run.blocked.call, self._matcher.stopped())

    def waiting(self) -> Wait | None:
        with held_interrupts, self.mesh:
            run = self._matcher.running
            return cell_calls.current_wait(self._matcher, run) if run else None

    def timeline(self) -> Timeline:
        return self._coordinator.recorder.timeline()

    def recover(
        self, namespace: dict[str, Any], repairs: Mapping[str, bool] | None = None
    ) -> Recovery:
        """Repair those models, or all. Every rank must be given the same `repairs`."""
        with held_interrupts:
            return self._models.recover(namespace, repairs)

    def _uninstall(self) -> None:
        if self._installation:
            self._installation.remove()
            self._installation = None

    def close(self, why: str = "This group belongs to a cluster that has been shut down.") -> None:
        """`why` is what its groups answer from then on."""
        if self._closed:
            return
        self._closed = True
        with held_interrupts:
            with self.mesh:
                for call in list(self._matcher.calls.values()):
                    self._matcher.fail(call, self._matcher.blame(self._rank, "has exited"))
                for rank in self._present.difference(self._matcher.dead):
                    self._coordinator.send(rank, Bye())
                deadline = time.monotonic() + 2
                while time.monotonic() < deadline and (
                    self._matcher.calls or not self.mesh.is_flushed(self._matcher.dead)
                ):
                    self.mesh.pause(SLICE)
            for group in [self._default, *self._subgroups]:
                group.unusable = why
                group.shutdown()
            self._models.leave(dist.group.WORLD if self._plain else self._default)
            self._uninstall()
            self._patches.close()
            self._coordinator.workers.close()
            self.mesh.close()
