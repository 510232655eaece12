"""Recreates variables on a rank that lacks them, tied into the variables that it has.

A function uses that rank's globals, an optimizer that rank's parameters, and a DDP model its group
and device. Tensors travel beside the pickle, and not at all if they are about to be broadcast.
"""

import copyreg
import functools
import io
import pickle
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from nbdist.errors import NbdistError, describe
from nbdist.group.models.training_state import scales
from nbdist.group.outdated import belongs_to_one_rank
from nbdist.packing.payload import PYTHON
from nbdist.packing.portable import reduce_portably
from nbdist.packing.tensors import is_plain
from nbdist.rank.rank_host import RankHost

_DEFINITIONS = (type, FunctionType, ModuleType)


@dataclass(frozen=True)
class Inventory:
    """What a rank has."""

    names: frozenset[str]
    stateful: frozenset[str]  # Of those that are being copied.
    python: str


@dataclass(frozen=True)
class _Outline:
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # DDP lays a gradient out in its bucket as its parameter is.
    dtype: torch.dtype
    on_device: bool
    hollow: bool


def send(
    host: RankHost, names: Sequence[str], updated: Sequence[str], rank: int, theirs: Inventory
) -> None:
    """The variables that are `updated` get their contents afterwards."""
    stream = io.BytesIO()
    packer = _Packer(stream, host, names, updated, theirs)
    for name in names:
        try:
            packer.dump((name, host.namespace[name]))
        except NbdistError as error:
            raise NbdistError(f"`{name}` cannot be copied to rank {rank}: {error}") from None
        except Exception as error:
            raise NbdistError(
                f"`{name}` cannot be copied to rank {rank} ({describe(error)}). Leave it out, "
                "and make it there in a cell."
            ) from None
    dist.send_object_list([(len(names), stream.getvalue(), packer.outlines)], rank)
    for tensor, outline in zip(packer.tensors, packer.outlines, strict=True):
        if not outline.hollow:
            dist.send(tensor.detach().to(_wire(host)).resolve_conj().contiguous(), rank)


def receive(host: RankHost, source: int) -> dict[str, Any]:
    received: list[Any] = [None]
    dist.recv_object_list(received, source)
    count, pickled, outlines = received[0]
    tensors = [_receive_tensor(host, outline, source) for outline in outlines]
    unpacker = _Unpacker(io.BytesIO(pickled), host, tensors)
    try:
        return dict(unpacker.load() for _ in range(count))
    except ModuleNotFoundError as error:
        raise NbdistError(
            f"The copy needs the module {error.name}, which is missing here: install it, or send "
            "it with %dist_upload."
        ) from None


def _wire(host: RankHost) -> torch.device:
    return host.device if dist.get_backend() == "nccl" else torch.device("cpu")


def _receive_tensor(host: RankHost, outline: _Outline, source: int) -> torch.Tensor:
    device = host.device if outline.on_device else "cpu"
    tensor = torch.empty_strided(outline.shape, outline.strides, dtype=outline.dtype, device=device)
    if not outline.hollow:
        arriving = torch.empty(outline.shape, dtype=outline.dtype, device=_wire(host))
        dist.recv(arriving, source)
        tensor.copy_(arriving)
    return tensor


def _parts(value: object) -> Iterator[tuple[str, Any]]:
    """A variable and what others may be tied to within it, each with its dotted path."""
    if isinstance(value, torch.nn.Module):
        yield from value.named_modules()
        yield from value.named_parameters()
        yield from value.named_buffers()
    else:
        yield "", value
    if isinstance(value, torch.optim.Optimizer):
        parameters = (it for group in value.param_groups for it in group["params"])
        yield from ((f"params[{at}]", it) for at, it in enumerate(parameters))


def held_tensors(value: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """Weights that belong to no module: a tensor itself, or those in a plain list or dict."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        yield "", value
    elif kind in (list, tuple, dict):
        for key, item in value.items() if kind is dict else enumerate(value):
            if issubclass(type(item), torch.Tensor):
                yield f"[{key!r}]", item


def _trust_in(value: object) -> int:
    """A whole model names a weight best: a loop's `p` or `layer` may be another on each rank."""
    return sum(1 for _ in _parts(value)) if issubclass(type(value), torch.nn.Module) else 0


def _memory_of(tensor: torch.Tensor) -> tuple[object, ...]:
    """A parameter is pickled as its `data`, which is another object each time."""
    view = tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), *view


class _Packer(cloudpickle.Pickler):
    def __init__(
        self,
        stream: io.BytesIO,
        host: RankHost,
        names: Sequence[str],
        updated: Sequence[str],
        theirs: Inventory,
    ) -> None:
        super().__init__(stream, protocol=5)
        self.tensors: list[torch.Tensor] = []
        self.outlines: list[_Outline] = []
        self._host, self._theirs = host, theirs
        self._positions: dict[tuple[object, ...], int] = {}
        self._seen: list[torch.Tensor] = []  # Kept, so that no other takes the id of one.
        self._ties: dict[int, tuple[str, ...]] = {
            id(host.namespace): ("namespace",),
            id(dist.group.WORLD): ("group",),
            id(host.models): ("models",),
        }
        self._orphans: dict[int, str] = {}  # Parts of variables that the other rank will not have.
        self._hollow: set[tuple[object, ...]] = set()
        self.globals_ref[id(host.namespace)] = host.namespace
        self._tie_loose_weights(names)
        self._survey(names, updated)

    def _tie_loose_weights(self, names: Sequence[str]) -> None:
        """Or an optimizer would step a copy of them, which no gradient reaches."""
        namespace = self._host.namespace
        named = [namespace[name] for name in names]
        optimizers = [it for it in named if isinstance(it, torch.optim.Optimizer)]
        modules = [it for it in named if isinstance(it, torch.nn.Module)]
        loose = {id(part) for it in optimizers for _, part in _parts(it)}
        loose -= {id(part) for it in modules for _, part in _parts(it)}
        for name in sorted(self._theirs.names.difference(names)) if loose else ():
            for path, tensor in held_tensors(namespace.get(name)):
                if id(tensor) in loose and not name.startswith("_"):
                    self._ties[id(tensor)] = "variable", name, path

    def _survey(self, names: Sequence[str], updated: Sequence[str]) -> None:
        namespace = self._host.namespace
        for name, value in sorted(namespace.items(), key=lambda it: _trust_in(it[1])):
            kind = type(value)
            is_anchor = issubclass(kind, torch.nn.Module | torch.optim.Optimizer) or name in updated
            if name in names or name.startswith("_"):
                continue
            if name not in self._theirs.names:
                if is_anchor:
                    self._orphans |= {id(part): name for _, part in _parts(value)}
            elif is_anchor or issubclass(kind, type | torch.nn.Parameter):
                # A class of its own also works where the two Pythons differ.
                self._ties |= {id(part): ("variable", name, path) for path, part in _parts(value)}
        for name in names:
            value = namespace[name]
            self._orphans.pop(id(value), None)
            if isinstance(value, torch.optim.Optimizer):
                self._ties[id(value.state)] = ("no state",)
                continue
            for _, part in _parts(value):
                self._orphans.pop(id(part), None)
                is_new = isinstance(part, torch.Tensor) and id(part) not in self._ties
                if is_new and is_plain(part.data):
                    self._hollow.add(_memory_of(part))
            if isinstance(value, torch.nn.Module):
                self._hollow.update(map(_memory_of, scales(value).values()))

    def persistent_id(self, value: Any) -> Any:
        if tie := self._ties.get(id(value)):
            return tie
        if owner := self._orphans.get(id(value)):
            raise NbdistError(f"it is tied to `{owner}`, which that rank lacks. Name that too.")
        if type(value) is torch.device and value == self._host.device:
            return ("device",)
        if not is_plain(value):
            return None
        self._seen.append(value)
        if (memory := _memory_of(value)) not in self._positions:
            self._positions[memory] = len(self.tensors)
            self.tensors.append(value)
            self.outlines.append(self._outline(value))
        return "tensor", self._positions[memory], id(value), value.requires_grad

    def _outline(self, tensor: torch.Tensor) -> _Outline:
        hollow = not tensor.numel() or _memory_of(tensor) in self._hollow
        # On a rank with no card, only a model's or a named tensor is known to belong on one.
        on_device = tensor.device.type != "cpu" or (hollow and self._host.device.type == "cpu")
        strides = torch.empty_like(tensor, device="meta").stride()
        shape = tuple(tensor.shape)
        return _Outline(shape, strides, tensor.dtype, on_device, hollow)

    def reducer_override(self, value: Any) -> Any:
        if belongs_to_one_rank(value) or isinstance(value, dist.ProcessGroup):
            raise NbdistError(
                f"a {type(value).__name__} differs from rank to rank. Make it on all ranks, in a "
                "cell."
            )
        if isinstance(value, DistributedDataParallel):
            return self._reduce_ddp(value)
        if portable := reduce_portably(value):
            return portable
        if isinstance(value, CodeType):
            self._check_python(value)
        reduced = super().reducer_override(value)
        if isinstance(value, FunctionType) and value.__globals__ is self._host.namespace:
            _, slots = reduced[2]
            # Other globals may differ from rank to rank, so they are copied only when named.
            slots["__globals__"] = {
                name: used
                for name, used in slots["__globals__"].items()
                if isinstance(used, _DEFINITIONS) and name not in self._theirs.names
            }
        return reduced

    def _reduce_ddp(self, model: Any) -> Any:
        if model.process_group is not dist.group.WORLD:
            raise NbdistError(
                "its DDP model is on a subgroup. Wrap it again on that group's ranks."
            )
        models = self._host.models
        install_hook = getattr(models.watches.get(model), "install_hook", None)
        state = model.__getstate__(), install_hook, self._host.device, models
        return copyreg.__newobj__, (type(model),), state, None, None, _fill_ddp  # type: ignore[attr-defined]

    def _check_python(self, code: CodeType) -> None:
        if self._theirs.python != PYTHON:
            raise NbdistError(
                f"it holds the code of {code.co_qualname} from Python {PYTHON}, which Python "
                f"{self._theirs.python} cannot run. Run the cell that defines it on that rank too."
            )


def _fill_ddp(model: Any, state: tuple[dict[str, Any], Any, torch.device, Any]) -> None:
    attributes, install_hook, device, models = state
    attributes["device_type"] = device.type
    if attributes.get("device_ids"):
        index = device.index or 0
        is_cpu = device.type == "cpu"
        attributes["device_ids"] = None if is_cpu else [index]
        attributes["output_device"] = None if is_cpu else index
    model.__setstate__(attributes)
    if watch := models.watches.get(model):
        watch.install_hook = install_hook  # torch leaves a copy without. The next repair adds it.


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, host: RankHost, tensors: list[torch.Tensor]) -> None:
        super().__init__(stream)
        self._host, self._tensors = host, tensors
        self._aliases: dict[int, torch.Tensor] = {}
        self._parts_of = functools.cache(self._find_parts)

    def _find_parts(self, name: str) -> dict[str, Any]:
        value = self._host.namespace[name]
        return dict([*_parts(value), *held_tensors(value)])

    def persistent_load(self, tie: Any) -> Any:
        match tie:
            case "tensor", position, identity, requires_grad:
                alias = self._tensors[position].detach().requires_grad_(requires_grad)
                return self._aliases.setdefault(identity, alias)
            case ("no state",):
                return defaultdict(dict)
            case "variable", name, path:
                if (part := self._parts_of(name).get(path)) is None:
                    raise NbdistError(
                        f"The copy is tied to `{name}.{path}`, which the `{name}` here lacks: "
                        f"`del {name}` on this rank, and name it too."
                    )
                return part
        host = self._host
        own = {"namespace": host.namespace, "group": dist.group.WORLD, "device": host.device}
        return (own | {"models": host.models})[tie[0]]
