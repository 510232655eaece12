"""A Python value as a run of bytes, read and written in place so that it is never held twice."""

import contextlib
import io
import itertools
import pickle
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from importlib.util import find_spec
from types import CodeType
from typing import Any
from weakref import WeakSet

import cloudpickle
import psutil

from nbdist.disk import shards
from nbdist.errors import NbdistError, describe
from nbdist.packing.layout import Layout
from nbdist.packing.portable import reduce_portably
from nbdist.transfer.ends import Segments, Sink, Source
from nbdist.wording import name_size

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_SMALL_BUFFER_BYTES = 2**16
_MAX_TENSORS = 1_000_000
_MAX_SEARCHED = 100_000

_arriving_tensors: ContextVar[list[Any]] = ContextVar("tensors")
_own_classes: WeakSet[type] = WeakSet()
_arrived_classes: WeakSet[type] = WeakSet()


class _Bytes:
    """Separate stretches of memory, addressed as one."""

    def __init__(self, layout: Layout, parts: list[memoryview]) -> None:
        self.layout, self._parts = layout, parts
        self._segments = Segments(map(len, parts))

    def _pieces(self, offset: int, size: int) -> Iterator[memoryview]:
        for index, start, length in self._segments.within(offset, size):
            yield self._parts[index][start : start + length]


class Packed(_Bytes, Source):
    """Variables, ready to leave. Packed together, they keep what they share."""

    def __init__(self, variables: Mapping[str, Any], same_disk: bool = False) -> None:
        """With `same_disk`, the receiver can open the files that a dataset lies in."""
        stream = io.BytesIO()
        buffers: list[memoryview] = []
        pickler = _Pickler(stream, buffers, same_disk)
        try:
            pickler.dump(dict(variables))
        except Exception as error:
            raise NbdistError(_cannot_pack(variables, pickler.latest, error)) from None
        table, storages = b"", list[memoryview]()
        if pickler.tensors:
            from nbdist.packing import tensors

            table, storages = tensors.flatten(pickler.tensors)
        pickled = memoryview(stream.getvalue())
        sizes = list(map(len, buffers)), list(map(len, storages))
        layout = Layout(len(pickled), len(table), *sizes, pickler.code, PYTHON)
        super().__init__(layout, [pickled, memoryview(table), *buffers, *storages])

    def read(self, offset: int, size: int) -> memoryview:
        pieces = list(self._pieces(offset, size))
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))


class Arriving(_Bytes, Sink):
    """The memory that the arriving arrays and tensors will own."""

    def __init__(self, layout: Layout, copies: int = 1) -> None:
        import numpy

        _check_python(layout)
        check_room(layout.size * copies)
        sizes = layout.pickle, layout.table, *layout.buffers
        parts = [numpy.empty(size, numpy.uint8).data for size in sizes]
        self._storages = []
        if layout.storages:
            from nbdist.packing import tensors

            self._storages = [tensors.new_storage(size) for size in layout.storages]
            parts += map(tensors.memory_of, self._storages)
        super().__init__(layout, parts)

    def write(self, offset: int, data: memoryview) -> None:
        for piece in self._pieces(offset, len(data)):
            piece[:], data = data[: len(piece)], data[len(piece) :]

    def unpack(self) -> dict[str, Any]:
        """Runs whatever the pickle says to."""
        pickled, table, *buffers = self._parts[: 2 + len(self.layout.buffers)]
        rebuilt = []
        if self._storages:
            if find_spec("torch") is None:
                raise NbdistError(
                    "the value holds tensors, and there is no torch there: "
                    "send tensor.numpy() or tensor.tolist() instead."
                )
            from nbdist.packing import tensors

            rebuilt = tensors.rebuild(table, self._storages)
        token = _arriving_tensors.set(rebuilt)
        try:
            return pickle.loads(pickled, buffers=buffers)
        except ModuleNotFoundError as error:
            raise NbdistError(
                f"the value needs the module {error.name}, which is missing there: install it, "
                "or copy it with %dist_upload or %dist_download."
            ) from None
        except (Exception, SystemExit) as error:
            raise NbdistError(
                f"the value could not be rebuilt there ({describe(error)}): "
                "send its plain contents instead, such as a state_dict()."
            ) from None
        finally:
            _arriving_tensors.reset(token)


def check_room(size: int) -> None:
    """Running out of memory would end the process, and every variable with it."""
    if size < _SMALL_BUFFER_BYTES:  # Asking the system costs more than unpacking so little.
        return
    memory = psutil.virtual_memory()
    room = memory.total if sys.platform == "darwin" else memory.available  # macOS makes room.
    if size > room:
        raise NbdistError(
            f"that needs {name_size(size)} of memory, and {name_size(room)} is free there: "
            "send a part of it, or send it as a file."
        )


def _check_python(layout: Layout) -> None:
    if layout.code and layout.python != PYTHON:
        raise NbdistError(
            f"the value holds the code of {layout.code} from Python {layout.python}, which Python "
            f"{PYTHON} there cannot run. Define it in a %%distributed cell or an uploaded module, "
            "and send only data, such as a state_dict()."
        )


class _Pickler(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, buffers: list[memoryview], same_disk: bool) -> None:
        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if not (small := len(buffer.raw()) < _SMALL_BUFFER_BYTES):
                buffers.append(buffer.raw())
            return small

        super().__init__(stream, protocol=5, buffer_callback=stays_inside)
        self.tensors: list[Any] = []
        self.code = ""
        self._same_disk = same_disk
        self.latest: object = None  # If pickling fails, this is what it failed on.
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _CellGlobals()

    def reducer_override(self, value: Any) -> Any:
        self.latest = value
        if portable := reduce_portably(value, self._same_disk):
            return portable
        torch = sys.modules.get("torch")  # Without it there are no tensors, so do not import it.
        if torch and isinstance(value, torch.Tensor):
            return self._reduce_tensor(value)
        if torch and torch.is_storage(value) and value.device.type not in ("cpu", "meta"):
            return value.cpu().__reduce__()
        if isinstance(value, CodeType):
            self.code = self.code or value.co_qualname
        reduced = super().reducer_override(value)
        if isinstance(value, type) and reduced is not NotImplemented and len(reduced) == 6:
            if value not in _arrived_classes:
                _own_classes.add(value)
            make, arguments, state, _, _, fill = reduced
            return make, arguments, (fill, state), None, None, _fill_class
        return reduced

    def _reduce_tensor(self, tensor: Any) -> Any:
        from nbdist.packing import tensors

        if shards.is_distributed(tensor):
            raise _Spread
        if not tensors.is_plain(tensor):
            return NotImplemented
        if len(self.tensors) == _MAX_TENSORS:
            raise NbdistError(f"there are over {_MAX_TENSORS:,} tensors; torch.stack joins them")
        self.tensors.append(tensor)
        return _tensor_at, (len(self.tensors) - 1, tensor.requires_grad, vars(tensor) or None)


class _Spread(Exception):
    """The pickler met a tensor that is spread over the ranks."""


def _tensor_at(index: int, requires_grad: bool, attributes: dict[str, Any] | None) -> Any:
    tensor = _arriving_tensors.get()[index]
    vars(tensor).update(attributes or {})
    return tensor.requires_grad_(requires_grad)


def _fill_class(cls: type, how: tuple[Callable[[type, Any], object], Any]) -> None:
    # cloudpickle would replace the methods of a class that comes home with frozen copies.
    if cls not in _own_classes:
        _arrived_classes.add(cls)
        fill, state = how
        fill(cls, state)


class _CellGlobals(dict[str, Any]):
    """What a cell's function brought along. Other names, like `rank`, are found where it runs."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]


def _cannot_pack(variables: Mapping[str, Any], culprit: object, error: Exception) -> str:
    place = _place_of(culprit, variables) or f"Part of {', '.join(variables)}"
    if isinstance(error, _Spread):
        return f"{place} cannot be copied, as it is spread over the ranks. {shards.HOW_TO_GATHER}"
    return (
        f"{place} cannot be copied ({describe(error)}). Leave it out, or make it where it is used."
    )


def _place_of(culprit: object, variables: Mapping[str, Any]) -> str:
    """An expression that leads to `culprit`, such as state['lock']."""
    queue, room = deque(variables.items()), _MAX_SEARCHED
    while queue:
        place, value = queue.popleft()
        if value is culprit:
            return place
        with contextlib.suppress(Exception):  # These are the user's objects.
            children = list(itertools.islice(_children(value), room))
            room -= len(children)
            queue.extend((place + step, child) for step, child in children)
    return ""


def _children(value: object) -> Iterator[tuple[str, object]]:
    if isinstance(value, dict):
        return ((f"[{key!r:.40}]", child) for key, child in value.items())
    if isinstance(value, list | tuple):
        return ((f"[{index}]", child) for index, child in enumerate(value))
    return ((f".{name}", child) for name, child in vars(value).items())
