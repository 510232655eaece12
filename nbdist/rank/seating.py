"""A rank's place in the group: its number, its device and its connection to the others."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import NbdistError
from nbdist.group import outdated
from nbdist.group.models.torch_kinds import torch_models
from nbdist.group.movers.gloo import gloo_problem
from nbdist.group.world import World
from nbdist.machine.addresses import free_port, is_ours
from nbdist.patches import Patches, checking
from nbdist.protocol import messages as m
from nbdist.protocol.launch import Launch
from nbdist.protocol.reports import Recovery
from nbdist.rank.agent_link import AgentLink
from nbdist.rank.devices import choose_device
from nbdist.rank.kernel import RankShell
from nbdist.rank.main_thread import MainThread
from nbdist.rank.notebook_store import NotebookStore

_OUTDATED_GROUP = (
    "This group was made before the cluster's ranks changed. Create it again on all ranks, with "
    "dist.new_group, and then any model that uses it."
)


class Seating:
    def __init__(
        self, link: AgentLink, launch: Launch, namespace: dict[str, Any], main: MainThread
    ) -> None:
        self._launch, self._namespace, self._main = launch, namespace, main
        self.variables: dict[str, str] = {}  # torchrun's, for the current seat.
        self.on_new_world: list[Callable[[World], object]] = []
        self.models = torch_models(Patches())
        self._last_group: tuple[World, int, int] | None = None  # With its rank and size.
        self._store = NotebookStore(link)
        self._world: World | None = None
        self._place: tuple[int, int, torch.device] | None = None
        self._formed: m.Form | None = None
        self.switches = frozenset[str]()
        self._gloo_problem = gloo_problem()
        # Not the main thread: a survivor must meet a new rank even while it runs a cell.
        aside = ThreadPoolExecutor(1, "nbdist-seating").submit
        link.dispatcher.serve(m.Seat, self._sit, aside)
        link.dispatcher.serve(m.Connect, lambda it: self.world.connect(it.peers, it.timeout), aside)
        link.dispatcher.serve(m.Form, self._form, aside)
        link.dispatcher.serve(m.Recover, self._recover, main.post)
        link.dispatcher.serve(m.PeerDied, self._on_peer_death)
        link.dispatcher.serve(m.SetEnvironment, lambda it: os.environ.update(it.variables))

    @property
    def world(self) -> World:
        if self._world is None:
            raise NbdistError("it has not joined the group yet.")
        return self._world

    @property
    def device(self) -> torch.device:
        return self._place[-1] if self._place else torch.device("cpu")

    def formed_world(self) -> World | None:
        return self._world if self._formed else None

    def _on_peer_death(self, death: m.PeerDied) -> None:
        if self._world:
            self._world.peer_died(death.rank, death.why)

    def _recover(self, recover: m.Recover) -> Recovery:
        world = self.formed_world()
        return world.recover(self._namespace, recover.repairs) if world else Recovery()

    def _sit(self, seat: m.Seat) -> m.Seated:
        if self._world and not is_ours(seat.address):  # The notebook has yet to hear of a move.
            seat.address = self._world.peer.address
        os.environ.update(seat.env)
        self.switches = seat.switches
        wanted = seat.device if self._launch.device == "auto" else self._launch.device
        gpu = self._launch.gpu
        if "CUDA_VISIBLE_DEVICES" in seat.env:  # The agent counted cards that this rank cannot see.
            count = torch.cuda.device_count()
            gpu = self._launch.slot % count if count else None
            wanted = "cpu" if wanted == "auto" and not count else wanted
        device, device_name, warning = choose_device(wanted, gpu)
        place = seat.rank, seat.size, device
        if seat.reset or place != self._place:
            self._move(seat, device)
            self._place = place
        self.world.mesh.move_to(seat.address)
        self._export(
            RANK=str(seat.rank),
            WORLD_SIZE=str(seat.size),
            LOCAL_RANK=str(seat.local_rank),
            LOCAL_WORLD_SIZE=str(seat.local_size),
            GROUP_RANK=str(seat.machine),
            GROUP_WORLD_SIZE=str(seat.machines),
        )
        return m.Seated(
            peer=self.world.peer,
            torch=str(torch.__version__),
            device=str(device),
            device_name=device_name,
            gloo_problem=self._gloo_problem,
            has_nccl=dist.is_nccl_available(),
            warning=" ".join(filter(None, [warning, *checking.reports.values()])),
            free_port=free_port(self.world.peer.address),
            formed=self._formed,
            known_keys=self.world.known_keys,
        )

    def _move(self, seat: m.Seat, device: torch.device) -> None:
        if self._main.cell:
            raise NbdistError(
                "it is running a cell, so its group cannot change now: "
                "use the same %dist_init flags as before, or wait for the cell."
            )
        old, self._world, self._formed, self._place = self._world, None, None, None
        if old:
            old.close(_OUTDATED_GROUP)
        self._world = World(
            seat.rank, seat.size, seat.host, seat.address, self._store, device, self.models
        )
        for listener in self.on_new_world:
            listener(self._world)
        if device.type == "cuda":  # The current device is per thread.
            self._main.post(lambda: torch.cuda.set_device(device))
        starting_names = RankShell.instance().starting_names  # They return after %reset.
        starting_names.update(
            torch=torch,
            dist=dist,
            rank=seat.rank,
            local_rank=seat.local_rank,
            world_size=seat.size,
            device=device,
            gpu_id=device.index if device.type == "cuda" else None,
        )
        self._namespace.update(starting_names)

    def _export(self, **variables: str) -> None:
        self.variables = self.variables | variables
        if not self._main.cell:  # A solo cell has its own. The next cell gets these.
            os.environ.update(variables)

    def _form(self, form: m.Form) -> list[str]:
        self._export(MASTER_ADDR=form.master_address, MASTER_PORT=str(form.master_port))
        self.world.form(form.transport, form.generation, form.plain)
        self._formed = form
        return self._retire_last_group()

    def _retire_last_group(self) -> list[str]:
        """Only once another has formed, so that growth that fails costs no sampler."""
        assert self._place
        rank, size = self._place[:2]
        last, self._last_group = self._last_group, (self.world, rank, size)
        if last is None or last[0] is self.world:
            return []
        outdated.retire_meshes()
        if last[1:] != (rank, size):
            outdated.retire_shares(*last[1:])
        shell = RankShell.instance()
        results = self._namespace.get("Out")
        return outdated.outdated_names(self._namespace, dist.group.WORLD, shell, results)
