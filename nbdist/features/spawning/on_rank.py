"""Letting spawned processes, such as loader workers, use what cells and scripts define.

Python sends a child only the names of classes and functions, and the child looks them up by
running the main script again. A rank has no such file, so they travel by value instead.
The child imports this module too, so it must stay light.
"""

import sys
from collections import ChainMap
from collections.abc import Callable
from multiprocessing import reduction, spawn
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import cloudpickle

if TYPE_CHECKING:
    from nbdist.rank.rank_host import RankHost

_PACKAGE_ROOT = str(Path(__file__).resolve().parents[3])


def install(host: "RankHost") -> None:
    def prepare_without_main(name: str) -> dict[str, Any]:
        data = prepare(name)
        data.pop("init_main_from_path", None)  # %dist_run's script: absent here, or a stale copy.
        data["sys_path"].append(_PACKAGE_ROOT)
        return data

    prepare = host.patches.set(spawn, "get_preparation_data", prepare_without_main)
    # Only a child's start goes through `dump`, so queues and forked children are untouched.
    host.patches.set(reduction, "dump", _dump)


def _dump(obj: Any, file: Any, protocol: int | None = None) -> None:
    _SpawnPickler(file, protocol).dump(obj)


class _SpawnPickler(cloudpickle.Pickler):
    def __init__(self, file: IO[bytes], protocol: int | None) -> None:
        # multiprocessing's own reducers hand over pipes, and tensors in shared memory.
        handing_over: Any = reduction.ForkingPickler(file).dispatch_table
        self.dispatch_table = ChainMap(handing_over, cloudpickle.Pickler.dispatch_table)
        super().__init__(file, protocol)

    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if reduced is NotImplemented or len(reduced) < 6 or not _is_named_in_main(obj):
            return reduced
        make, arguments, state, _, _, fill = reduced
        return make, arguments, (fill, state), None, None, _fill_and_name


def _is_named_in_main(obj: Any) -> bool:
    return obj.__module__ == "__main__" and (
        getattr(sys.modules["__main__"], obj.__qualname__, None) is obj
    )


def _fill_and_name(obj: Any, recipe: tuple[Callable[[Any, Any], None], Any]) -> None:
    """In the child. With its name, a batch's class goes back as the parent's very own class."""
    fill, state = recipe
    fill(obj, state)
    setattr(sys.modules["__main__"], obj.__qualname__, obj)
