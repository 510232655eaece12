"""Makes a group torch.distributed's default one, and lets pasted scripts adopt it."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from nbdist.group import torch_internals
from nbdist.group.torch_internals import GroupFactory
from nbdist.patches import Patches

_adopt: Callable[[], None] | None = None


def adopt_installed_group() -> bool:
    """Whether this process has a cluster's group. If so, it is now the default one."""
    if _adopt:
        _adopt()
    return _adopt is not None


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
        global _adopt
        self._rank = rank
        self._size = size
        self._store = store
        self._backend = "gloo" if factory else "nccl"
        self._prefix, self._next_life = place
        self._initialize = dist.init_process_group
        self._patches = Patches()
        if factory:
            torch_internals.route_new_groups(self._patches, factory)

        @functools.wraps(self._initialize)
        def init_process_group(*args: Any, **kwargs: Any) -> None:
            self._adopt(**inspect.signature(self._initialize).bind(*args, **kwargs).arguments)

        torch_internals.replace_init_process_group(self._patches, init_process_group)
        _adopt = self.restore

    @property
    def store_place(self) -> tuple[str, int]:
        """The `place` that gives another rank the default store of this rank's next cell."""
        return self._prefix, self._next_life - dist.is_initialized()

    def restore(self) -> None:
        """Make the group the default one, unless it still is."""
        if dist.is_initialized():
            return
        # torch numbers groups from 0 again, and would meet the entries of their namesakes.
        store = dist.PrefixStore(f"{self._prefix}/{self._next_life}", self._store)
        self._next_life += 1
        excepthook = sys.excepthook
        try:
            with torch_internals.relying_on_torch("make its process group"):
                self._initialize(self._backend, store=store, rank=self._rank, world_size=self._size)
        finally:
            sys.excepthook = excepthook  # torch wraps it once more each time.

    def _adopt(
        self, backend: str | None = None, world_size: int = -1, rank: int = -1, **_: Any
    ) -> None:
        if world_size not in (-1, None, self._size) or rank not in (-1, None, self._rank):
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
        global _adopt
        _adopt = None
        if dist.is_initialized():
            dist.destroy_process_group()
        self._patches.close()


def nccl_problem(device: torch.device) -> str:
    if not dist.is_nccl_available():
        return f"torch {torch.__version__} has no NCCL, which exists only for Linux and WSL2"
    return "" if device.type == "cuda" else "NCCL needs a CUDA device for each rank"
