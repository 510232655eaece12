"""Keeping a barrier's promise: what any rank wrote before it is on every machine after it."""

import functools
import socket
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbdist.features.share import messages as m
from nbdist.features.share.carrying import Desk
from nbdist.features.share.folder_copy import Copy
from nbdist.features.share.meeting import Heard, Meeting
from nbdist.rank.rank_host import RankHost


def install(host: RankHost) -> None:
    shares = _Shares(host)
    host.on(m.Shares, lambda it, _: shares.adopt(it))

    def meet_after(name: str, group_at: int, callers: str = "") -> None:
        original: Callable[..., Any] = getattr(dist, name)

        @functools.wraps(original)
        def call(*arguments: Any, **options: Any) -> Any:
            result = original(*arguments, **options)
            if shares.active and sys._getframe(1).f_globals.get("__name__", "").startswith(callers):
                if result and not callers:
                    result.wait()  # Ranks may wait in any order, so the meeting cannot be put off.
                positional = arguments[group_at] if len(arguments) > group_at else None
                shares.meet(options.get("group", positional))
            return result

        for module in (dist, dist.distributed_c10d):
            host.patches.set(module, name, call)

    # Here rather than in the guarded group, so that torch's own groups keep the promise too.
    meet_after("barrier", 0)
    meet_after("monitored_barrier", 0)
    # A distributed checkpoint ends in no barrier: its coordinator writes, and then broadcasts.
    meet_after("broadcast_object_list", 2, callers="torch.distributed.checkpoint")


class _Shares:
    def __init__(self, host: RankHost) -> None:
        self._host = host
        self._machines: list[int] = []
        self._on_laptop = False
        self._copies: dict[m.Site, tuple[Copy, Heard]] = {}

    @property
    def active(self) -> bool:
        return bool(self._copies)

    def adopt(self, shares: m.Shares) -> None:
        known, self._machines, self._on_laptop = self._copies, shares.machines, shares.on_laptop
        self._copies = {site: known.get(site) or (Copy(site), {}) for site in shares.sites}
        for site in known.keys() - self._copies.keys():
            known[site][0].ledger.close()

    def meet(self, group: dist.ProcessGroup | None) -> None:
        if dist.get_world_size(group) < 2:  # Or this rank is not in the group.
            return
        ranks, me = dist.get_process_group_ranks(group or dist.group.WORLD), dist.get_rank()
        speakers = {self._machines[rank]: rank for rank in reversed(ranks)}
        if len(speakers) > 1:
            device = self._host.device if dist.get_backend(group) == "nccl" else torch.device("cpu")
            copies = self._copies.values() if me in speakers.values() else ()
            desks = [(Desk(copy, lambda: None, self._on_laptop), heard) for copy, heard in copies]
            Meeting(group, device, desks, f"rank {me} ({socket.gethostname()})").hold()
