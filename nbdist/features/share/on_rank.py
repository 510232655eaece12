"""Keeping a barrier's promise: what any rank wrote before it is on every machine after it."""

import contextlib
import functools
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbdist.features.share import messages as m
from nbdist.features.share.auditing import Auditor
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.group_sync import GroupSync, Heard
from nbdist.features.share.replica import Replica
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    shares = _Shares(host)
    host.on(m.Shares, lambda it, _: shares.adopt(it))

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
        self._auditor, self._is_audited = Auditor(host.folder), False

    @property
    def active(self) -> bool:
        return bool(self._copies)

    def adopt(self, shares: m.Shares) -> None:
        known, self._machines, self._on_laptop = self._copies, shares.machines, shares.on_laptop
        self._copies = {site: known.get(site) or (Copy(site), {}) for site in shares.sites}
        for site in known.keys() - self._copies.keys():
            known[site][0].ledger.close()
        self._auditor.begin_cell(shares.sites, shares.cell)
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
        ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
        speakers = {self._machines[rank]: rank for rank in reversed(ranks)}
        if len(speakers) > 1:
            device = self._host.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
            copies = self._copies.values() if me in speakers.values() else ()
            replicas = [
                (Replica(copy, lambda: None, self._on_laptop), heard) for copy, heard in copies
            ]
            with self._auditor.paused():
                GroupSync(group, device, replicas, f"rank {me} ({socket.gethostname()})").run(
                    len(ranks) == dist.get_world_size()
                )
