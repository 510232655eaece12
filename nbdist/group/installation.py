"""Makes a group torch.distributed's default one, and lets pasted scripts adopt it."""

import contextlib
import functools
import inspect
import sys
import uuid
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from nbdist.errors import NbdistError
from nbdist.group import torch_internals
from nbdist.group.alone import alone
from nbdist.group.solo import is_solo, standing_in
from nbdist.group.torch_internals import GroupFactory
from nbdist.patches import Patches

_NOT_SOLO = (
    "That model or group was made for the whole cluster: make another in the solo cell, "
    "or use a DDP model's .module."
)

_installed: "Installation | None" = None


def adopt_installed_group() -> bool:
    """Whether this process has a cluster's group. If so, it is now the default one."""
    if _installed:
        _installed.restore()
    return _installed is not None


@contextlib.contextmanager
def world_of_one() -> Iterator[None]:
    """For the main thread. The default group holds this rank alone, and is the same each time."""
    if not (installed := _installed):
        raise NbdistError(
            "This rank has no process group while another is gone, as --plain and NCCL need "
            "them all. Bring that rank back first."
        )
    with standing_in(installed.solo_groups), alone("a solo cell", _NOT_SOLO):
        installed.restore()
        yield


class Installation:
    """Without a `factory`, groups are torch's own NCCL ones."""

    def __init__(
        self,
        rank: int,
        size: int,
        store: dist.Store,
        place: tuple[str, int],
        factory: GroupFactory | None,
    ) -> None:
        global _installed
        self._rank = rank
        self._size = size
        self._store = store
        self._backend = "gloo" if factory else "nccl"
        self._prefix, self._next_life = place
        self._initialize = dist.init_process_group
        self._patches = Patches()
        if factory:

            def make_group(store: dist.Store, ranks: tuple[int, ...], *place: int) -> Any:
                return factory(store, (self._rank,) if is_solo() else ranks, *place)

            torch_internals.route_new_groups(self._patches, make_group)

        @functools.wraps(self._initialize)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._adopt(**inspect.signature(self._initialize).bind(*args, **kwargs).arguments)

        torch_internals.replace_init_process_group(self._patches, init_process_group)
        _installed = self

    @functools.cached_property
    def solo_groups(self) -> Any:
        return torch_internals.new_group_table()

    @property
    def store_place(self) -> tuple[str, int]:
        """The `place` that gives another rank the default store of this rank's next cell."""
        return self._prefix, self._next_life - dist.is_initialized()

    def restore(self) -> None:
        """Make the group the default one, unless it still is."""
        if dist.is_initialized():
            return
        store: dist.Store
        if is_solo():
            rank, size = 0, 1
            if hasattr(dist, "HashStore"):
                store = dist.HashStore()
            else:  # Windows has none.
                store = dist.PrefixStore(f"solo/{uuid.uuid4()}", self._store)
            torch_internals.name_groups_afresh()
        else:
            # torch numbers groups from 0 again, and would meet the entries of their namesakes.
            store = dist.PrefixStore(f"{self._prefix}/{self._next_life}", self._store)
            rank, size = self._rank, self._size
            self._next_life += 1
        excepthook = sys.excepthook
        try:
            with torch_internals.relying_on_torch("make its process group"):
                self._initialize(self._backend, store=store, rank=rank, world_size=size)
        finally:
            sys.excepthook = excepthook  # torch wraps it once more each time.

    def _adopt(
        self, backend: str | None = None, world_size: int = -1, rank: int = -1, **_: Any
    ) -> None:
        if is_solo():
            if world_size not in (-1, None, 1) or rank not in (-1, None, 0):
                raise ValueError(
                    f"init_process_group asked for rank={rank}, world_size={world_size}, but a "
                    "solo cell is rank 0 of 1. Leave both out."
                )
        elif world_size not in (-1, None, self._size) or rank not in (-1, None, self._rank):
            raise ValueError(
                f"init_process_group asked for rank={rank}, world_size={world_size}, but this is "
                f"rank {self._rank} of the cluster's {self._size}. Leave both out, or pass the "
                "variables rank and world_size."
            )
        if "nccl" in str(backend).lower() and self._backend != "nccl":
            reason = "is not in use" if dist.is_nccl_available() else "is not available"
            print(f"NCCL {reason} here, so this uses the cluster's own group.", file=sys.stderr)
        self.restore()

    def remove(self) -> None:
        global _installed
        _installed = None
        if dist.is_initialized():
            dist.destroy_process_group()
        self._patches.close()


def nccl_problem(device: torch.device) -> str:
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} has no NCCL, which exists only for Linux and WSL2"
    return "" if device.type == "cuda" else "NCCL needs a CUDA device for each rank"
