"""Every use of torch's private APIs, and every difference between its versions."""

import itertools
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from nbdist.errors import first_line
from nbdist.machine.torch_versions import NEWEST, OLDEST, TorchChanged, install_command
from nbdist.patches import Patches

_c10d: Any = distributed_c10d
_BACKEND = "nbdist"
_first_names = itertools.count(10**9, 10**9)
_Class = TypeVar("_Class", bound=type)
_ProcessGroup: Any = dist.ProcessGroup

# Given a store, the members' global ranks (none for the default group), this rank's place among
# them and their number, makes a ProcessGroup or a native backend.
GroupFactory = Callable[[dist.Store, tuple[int, ...], int, int], Any]


@contextmanager
def relying_on_torch(purpose: str, *also: type[Exception]) -> Iterator[None]:
    """Report a private name or signature that is gone. Keep user code out.

    `purpose` completes "nbdist needs to".
    """
    signs: tuple[type[Exception], ...] = (AttributeError, ImportError, KeyError, TypeError, *also)
    try:
        yield
    except signs as error:
        raise TorchChanged(
            f"torch {torch.__version__} on {platform.node()} has changed something that nbdist "
            f"needs to {purpose} ({type(error).__name__}: {first_line(error)}). nbdist is tested "
            f"with torch {OLDEST} to {NEWEST}. Install one of those there, and start its ranks "
            f"again: {install_command()}"
        ) from error


class PythonGroup(_ProcessGroup):
    """What torch asks of a group that has no native backend to answer for it."""

    _name = _description = ""

    def getBackendName(self) -> str:
        return _BACKEND  # On "gloo", DDP's logger would reach for a native Gloo group.

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    _set_group_name, group_name = setGroupName, property(getGroupName)
    _set_group_desc, group_desc = setGroupDesc, property(getGroupDesc)

    @property
    def _device_types(self) -> list[torch.device]:
        # From 2.15, torch gives a new group with devices a flight recorder, which needs a backend.
        return [torch.device("cpu"), torch.device("cuda")] if self in _c10d._world.pg_map else []

    def _get_backend(self, device: torch.device) -> "PythonGroup":
        return self

    supports_coalescing = supports_splitting = False

    def _get_sequence_number_for_group(self) -> int:
        return 0

    def _set_sequence_number_for_group(self) -> None:
        pass


@relying_on_torch("keep torch.compile out of its collectives")
def hidden_from_dynamo(cls: _Class) -> _Class:
    """Keep torch.compile out of a class's methods, and whatever they call, at no cost per call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for method in vars(cls).values():
        if isinstance(method, FunctionType):
            frames.set_code_exec_strategy(method.__code__, skip)
    return cls


@relying_on_torch("make its process group")
def route_new_groups(patches: Patches, factory: GroupFactory) -> None:
    """Make every new group with `factory`, whatever backend is asked for, and call it Gloo."""
    helper = _c10d._new_process_group_helper

    def create(options: Any, _: object) -> Any:
        ranks = tuple(options.global_ranks_in_group)
        return factory(options.store, ranks, options.group_rank, options.group_size)

    def new_group(size: int, rank: int, ranks: Any, backend: Any, *args: Any, **kwargs: Any) -> Any:
        if backend == "fake":
            return helper(size, rank, ranks, backend, *args, **kwargs)
        kwargs["device_id"] = None
        # The default group's arguments are nbdist's own, so the user cannot be at fault.
        with nullcontext() if ranks else relying_on_torch("make its process group", RuntimeError):
            group, store = helper(size, rank, ranks, dist.Backend(_BACKEND), *args, **kwargs)
        if group in _c10d._world.pg_map:
            # Libraries branch on dist.get_backend(), and what they do for Gloo is right here.
            _c10d._world.pg_map[group] = (dist.Backend.GLOO, store)
            _c10d._world.pg_backend_config[group] = "cpu:gloo,cuda:gloo"
        return group, store

    # Registering makes a backend the default for devices that have none, which must not last.
    defaults = dict(dist.Backend.default_device_backend_map)
    _c10d.Backend._plugins.pop(_BACKEND.upper(), None)
    dist.Backend.register_backend(_BACKEND, create, extended_api=True, devices=["cpu", "cuda"])
    dist.Backend.default_device_backend_map.update(defaults)
    patches.set(_c10d, "_new_process_group_helper", new_group)

    def backend_for_meshes(group: Any = None) -> str:
        # Told "gloo", a DeviceMesh makes a group of its own, on just those ranks that have CUDA.
        backend = dist.get_backend(group)
        return _BACKEND if backend == "gloo" else backend

    patches.set(sys.modules["torch.distributed.device_mesh"], "get_backend", backend_for_meshes)


def replace_init_process_group(patches: Patches, replacement: Callable[..., None]) -> None:
    for module in (dist, _c10d, sys.modules.get("torch.distributed.device_mesh")):
        if hasattr(module, "init_process_group"):
            patches.set(module, "init_process_group", replacement)


@relying_on_torch("run a solo cell")
def new_group_table() -> Any:
    """An empty one of the tables in which torch keeps the default group and all the others."""
    names = [name for name, it in vars(_c10d._World).items() if isinstance(it, property)]
    table = {name: type(getattr(_c10d._world, name))() for name in names if name != "default_pg"}
    return SimpleNamespace(**table, default_pg=None)


@relying_on_torch("run a solo cell")
def name_groups_afresh() -> None:
    """Groups are named by a count, and C++ knows those of all tables by name."""
    _c10d._world.group_count = next(_first_names)


@contextmanager
def replacing_group_table(table: Any, applies: Callable[[], bool]) -> Iterator[None]:
    """torch uses `table` on the threads where `applies`."""
    usual = _c10d._world

    class Either:
        def __getattr__(self, name: str) -> Any:
            return getattr(table if applies() else usual, name)

        def __setattr__(self, name: str, value: Any) -> None:
            setattr(table if applies() else usual, name, value)

    _register_groups(table)
    try:
        with Patches() as patches:
            patches.set(_c10d, "_world", Either())
            yield
    finally:
        _register_groups(usual)


@relying_on_torch("run a solo cell")
def _register_groups(table: Any) -> None:
    """Destroying one table's default group makes C++ forget the groups of every table."""
    for group, name in list(table.pg_names.items()):
        with suppress(RuntimeError):  # It is still known.
            _c10d._register_process_group(name, group)


@relying_on_torch("clean up after a cell")
def forget_unfinished_coalescing() -> None:
    """An exception inside torch's coalescing manager leaves it swallowing every later call."""
    _c10d._world.pg_coalesce_state.clear()


@relying_on_torch("start Gloo")
def gloo_device(address: str) -> Any:
    return _c10d.ProcessGroupGloo.create_device(hostname=address)


@relying_on_torch("start Gloo")
def gloo_group(store: dist.Store, rank: int, size: int, address: str, timeout: timedelta) -> Any:
    """A native group on `address`. Left to itself, Gloo picks one by looking the host name up."""
    options = _c10d.ProcessGroupGloo._Options()
    options._devices, options._timeout = [gloo_device(address)], timeout
    return _c10d.ProcessGroupGloo(store, rank, size, options)


with relying_on_torch("read a collective's options"):
    _OPTIONS_TELL = hasattr(_c10d.AllreduceOptions, "asyncOp")
    _REDUCTIONS = {int(op): name for name, op in _c10d.ReduceOp.RedOpType.__members__.items()}


def reduction_of(options: Any) -> tuple[str, Any]:
    """The name of the reduction in these options (or of this ReduceOp), and PREMUL_SUM's factor."""
    if options is None:
        return "SUM", None
    op = getattr(options, "reduceOp", options)
    name = _REDUCTIONS[int(getattr(op, "op", op))]
    return name, op.__getstate__()[1] if name == "PREMUL_SUM" else None


def is_asynchronous(options: Any) -> bool:
    """Whether the caller expects to go on at once. False stands for options that say no."""
    if options is False:
        return False
    if _OPTIONS_TELL:
        return bool(getattr(options, "asyncOp", True))
    # Before torch 2.8, only the function that the user called knows.
    frame: Any = sys._getframe(1)
    while frame and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    return not frame or frame.f_globals is not vars(_c10d) or frame.f_locals.get("async_op", True)
