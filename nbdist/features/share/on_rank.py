"""Keeping a barrier's promise: what any rank wrote before it is on every machine after it."""

import contextlib
import functools
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from nbdist.features.share import messages as m
from nbdist.features.share.auditing import Auditor
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.group_sync import GroupSync, Heard
from nbdist.features.share.replica import Replica
from nbdist.protocol.reports import Cell
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    shares = _Shares(host)
    host.on(m.Shares, lambda it, _: shares.expect(it))
    host.on_new_world(lambda world: world.notices.on(m.Renamed, shares.on_rename_elsewhere))
    host.around_cell(shares.around_cell)

    def sync_after(name: str, group_at: int, callers: str = "") -> None:
        original: Callable[..., Any] = getattr(dist, name)

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            if shares.active and sys._getframe(1).f_globals.get("__name__", "").startswith(callers):
                if result and not callers:
                    result.wait()  # Ranks may wait in any order, so the sync cannot be put off.
                positional = arguments[group_at] if len(arguments) > group_at else None
                shares.sync(options.get("group", positional))
            return result

        for module in (dist, dist.distributed_c10d):
            host.patches.set(module, name, call)

    # Here rather than in the guarded group, so that torch's own groups keep the promise too.
    sync_after("barrier", 0)
    sync_after("monitored_barrier", 0)
    # A distributed checkpoint ends in no barrier: its coordinator writes, and then broadcasts.
    sync_after("broadcast_object_list", 2, callers="torch.distributed.checkpoint")
    if sys.platform == "win32":
        for name in "rename", "replace", "rmdir":
            host.patches.set(os, name, shares.undisturbed(getattr(os, name)))


class _Shares:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._machines: list[int] = []
        self._on_laptop = False
        self._copies: dict[m.Site, tuple[Copy, Heard]] = {}
        self._auditor, self._is_audited = Auditor(host.folder, self._tell), False
        self._expected: deque[tuple[m.Shares, int]] = deque()  # With when each came.

    @property
    def active(self) -> bool:
        return bool(self._copies)

    def expect(self, shares: m.Shares) -> None:
        """It counts from its own cell on, which may be queued behind others."""
        self._expected.append((shares, time.time_ns()))

    @contextlib.contextmanager
    def around_cell(self, cell: Cell) -> Iterator[None]:
        shares, arrived = None, 0
        while self._expected and self._expected[0][0].after < cell.id:
            shares, arrived = self._expected.popleft()
        if shares:
            self._adopt(shares)
            if cell.after and self.active and (world := self._host.world):
                # The notebook may be away, so the ranks bring what the cells ahead have written.
                with world.cell_group() as group:
                    self._sync(group, cell.ranks, torch.device("cpu"))
            else:
                self._settle(in_step=arrived)
            self._auditor.begin_cell(shares.cell)
        try:
            yield
        finally:
            self._settle()

    def on_rename_elsewhere(self, _: int, rename: m.Renamed) -> None:
        self._auditor.on_rename_elsewhere(rename)

    def _tell(self, rename: m.Renamed) -> None:
        if world := self._host.world:
            own = self._machines[self._host.place.rank]
            others = [rank for rank in world.hosts if self._machines[rank : rank + 1] != [own]]
            world.notices.send(others, rename)

    def _settle(self, in_step: int = 0) -> None:
        for note in self._auditor.settle(in_step):
            print(note, file=sys.stderr)

    def _adopt(self, shares: m.Shares) -> None:
        known, self._machines, self._on_laptop = self._copies, shares.machines, shares.on_laptop
        self._copies = {site: known.get(site) or (Copy(site), {}) for site in shares.sites}
        for site in known.keys() - self._copies.keys():
            known[site][0].ledger.close()
        self._auditor.watch(shares.sites)
        if self.active and not self._is_audited:  # A hook cannot be taken off again.
            self._is_audited = True
            sys.addaudithook(self._auditor.hear)

    def undisturbed(self, original: Callable[..., None]) -> Callable[..., None]:
        """Windows replaces no file that the share is reading, nor renames a folder around one."""

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> None:
            try:
                return original(*arguments, **options)
            except PermissionError:
                if not self.active or self._auditor.is_paused:
                    raise
            with contextlib.ExitStack() as turns:
                for copy, _ in self._copies.values():
                    turns.enter_context(copy.turn(lambda: None))
                return original(*arguments, **options)

        return call

    def sync(self, group: dist.ProcessGroup | None) -> None:
        if dist.get_world_size(group) < 2:  # Or this rank is not in the group.
            return
        group = group or dist.group.WORLD
        assert group
        device = self._host.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
        self._sync(group, dist.get_process_group_ranks(group), device)

    def _sync(self, group: dist.ProcessGroup, ranks: Sequence[int], device: torch.device) -> None:
        me, size, _ = self._host.place
        speakers = {self._machines[rank]: rank for rank in reversed(ranks)}
        if len(speakers) < 2:
            return
        began, copies = time.time_ns(), self._copies.values() if me in speakers.values() else ()
        self._settle()
        replicas = [(Replica(copy, lambda: None, self._on_laptop), heard) for copy, heard in copies]
        with self._auditor.paused():
            GroupSync(group, ranks, device, replicas, f"rank {me} ({socket.gethostname()})").run()
        self._settle(in_step=began if len(ranks) == size else 0)
