"""What a batch changes in a trainer's or a module's attributes, recorded for all ranks to repeat.

Items added to a list, sums and plain assignments are repeated in the order of the batches, which
gives one PC's values. Any other change is named.
"""

import contextlib
import copy
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy
from torch import Tensor
from torch.nn import Module

from nbdist.features.together.accumulation.attribute_uses import Use, uses_in
from nbdist.features.together.notices import say

_MODULES_OWN = vars(Module()).keys()
_DEPTH = 3
_MEMBERS = 1024  # A longer list or dict is taken for data, and its members are not read.
_COUNTER_BYTES = 1 << 20  # So is a larger array.
_ITEMS = 128  # The objects in a longer list are not looked into.
_NUMBER = int | float | numpy.generic
_ARRAY = Tensor | numpy.ndarray
_TWINS: dict[type, type] = {it: type(it.__name__, (it,), {}) for it in (int, float, str)}
_TWINS[bool] = _TWINS[int]
_IS_FIRST_RANK = ("is_world_process_zero", "is_local_process_zero", "is_global_zero")


class Change(NamedTuple):
    path: tuple[Any, ...]  # A name such as `self.sums`, and the keys that lead on from it.
    value: Any
    is_added: bool  # With a value of None, the batch may or may not have assigned that.


class _Seen(NamedTuple):
    value: Any = None
    mark: Any = None
    earlier: Any = None  # A copy, since a list or an array may change in place.
    members: dict[Any, "_Seen"] | None = None
    items: dict[int, "_Seen"] | None = None  # The objects in a list or a tuple.


_MISSING = _Seen()


class AttributeWatch:
    """`methods` compute a batch. What is `skipped` is the caller's.

    That is a method's or an attribute's name, or a pair such as `("self.sums", key)`.
    """

    def __init__(self, owner: object, methods: Collection[str], skipped: Collection[Any]) -> None:
        self._owner, self._skipped = owner, {*skipped, *_MODULES_OWN}
        self.uses, self._variables = uses_in(owner, methods, skipped)
        for name in (it.removeprefix("self.") for it in self.uses if it.startswith("self.")):
            start = getattr(type(owner), name, None)  # A count that the class starts for all.
            if "added" in self.uses[f"self.{name}"] and isinstance(start, _NUMBER | list | dict):
                vars(owner).setdefault(name, start)

    def name_tests_of_rank(self) -> None:
        for name in (it for it in _IS_FIRST_RANK if f".{it}" in self.uses):
            say(
                f"Batches ask `{name}`, so what they log or count under it misses the "
                "batches of other ranks. `self.log` needs no such test."
            )

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Change]]:
        """The list is filled at the end, and what `replay` will do is undone."""
        before, changes = {}, list[Change]()
        for name in self._names():
            before[name] = self._look((name,), *self._place([name]), self.uses.get(name, set()))
        try:
            yield changes
        finally:
            for name in self._names():
                changes += self._changes((name,), *self._place([name]), before.get(name, _MISSING))

    def replay(self, changes: list[Change]) -> None:
        for path, value, is_added in changes:
            if is_added and value is None:
                self._check_none(path)
                continue
            holder, key = self._place(path)
            if is_added and key not in holder and (start := _default_count(holder)) is not None:
                holder[key] = start
            (_add if is_added else operator.setitem)(holder, key, value)

    def _check_none(self, path: tuple[Any, ...]) -> None:
        """None has no twin, so assigning it over None does not show."""
        with contextlib.suppress(KeyError):  # An earlier batch has replaced its holder.
            holder, key = self._place(path)
            if holder.get(key) is not None:
                say(
                    f"Batches replace a None in `{path[0]}`. If a later batch of the same step "
                    "assigns None again, that is lost: append each batch's value to a list."
                )

    def _names(self) -> list[str]:
        own = [*vars(self._owner), *vars(self._owner).get("_buffers", ())]
        variables = [name for name in self.uses if name in self._variables]
        return [*(f"self.{name}" for name in own if name not in self._skipped), *variables]

    def _place(self, path: Collection[Any]) -> tuple[Any, Any]:
        name, *keys = path
        key, own = name.removeprefix("self."), vars(self._owner)
        holder = own["_buffers"] if key in own.get("_buffers", ()) else own
        holder = self._variables if key == name else holder
        for inner in keys:
            holder, key = _items(holder[key]) or _fields(holder[key]), inner
        return holder, key

    def _keys(self, name: str, value: Any, keys: Iterable[Any]) -> list[Any]:
        if isinstance(value, dict):
            return [it for it in keys if (name, it) not in self._skipped]
        return [it for it in keys if it not in _MODULES_OWN or not isinstance(value, Module)]

    def _look(
        self,
        path: tuple[Any, ...],
        holder: dict[Any, Any],
        key: Any,
        uses: set[Use],
        is_in_object: bool = False,
    ) -> _Seen:
        value = holder.get(key)
        if uses == {"set"} and type(value) in _TWINS:  # Or assigning an equal value would not show.
            holder[key] = _TWINS[type(value)](value)
            return _Seen(holder[key], _mark(value), value)
        if isinstance(value, list | tuple):
            is_open = uses and not is_in_object and len(path) <= _DEPTH and len(value) <= _ITEMS
            inner = _items(value) if is_open else {}
            items = {  # No sum can be put in an array's place here, so a change to one is named.
                at: self._look((*path, at), inner, at, set() if isinstance(it, _ARRAY) else uses)
                for at, it in inner.items()
                if not (it is None or isinstance(it, _NUMBER | str))
            }
            earlier = list(value) if len(value) <= _MEMBERS else ()
            return _Seen(value, _mark(value), earlier, items=items)
        fields = _fields(value)
        is_object = fields is not value
        is_closed = is_in_object or not fields or isinstance(value, _ARRAY | ModuleType | type)
        if not (is_object and is_closed) and len(path) <= _DEPTH and len(fields) <= _MEMBERS:
            members = {}
            for it in self._keys(path[0], value, fields):
                # A twin is no bool, so an object's other fields must stay as they are.
                is_set = not is_object or "set" in self.uses.get(f".{it}", ())
                own = uses if is_set else uses - {"set"}
                members[it] = self._look((*path, it), fields, it, own, is_in_object or is_object)
            return _Seen(value, _mark(value), members=members)
        is_kept = "added" in uses and _is_small(value)
        return _Seen(value, _mark(value), _copied(value) if is_kept else None)

    def _changes(
        self, path: tuple[Any, ...], holder: dict[Any, Any], key: Any, was: _Seen
    ) -> Iterator[Change]:
        value: Any = holder.get(key)
        uses = self.uses.get(path[0], set())
        if was is _MISSING and isinstance(holder, defaultdict) and holder.default_factory:
            start = self._look(path, {key: holder.default_factory()}, key, uses - {"set"})
            # Each rank makes its own default, which need not be picklable.
            if start.members is not None and type(start.value) is type(value):
                was = start._replace(value=value)
        is_same = value is was.value and was is not _MISSING
        if is_same and was.items:
            now = _items(value)
            for at, item in was.items.items():
                if now.get(at) is item.value:
                    yield from self._changes((*path, at), now, at, item)
        if is_same and value is None and uses == {"set"}:
            yield Change(path, None, True)
        if is_same and was.members is not None:
            fields = _fields(value)
            for inner in self._keys(path[0], value, was.members | fields):
                yield from self._changes(
                    (*path, inner), fields, inner, was.members.get(inner, _MISSING)
                )
            return
        if is_same and type(value) in _TWINS.values():
            _restore(holder, key, was)
            return
        if uses == {"set"} and not is_same and key in holder and _is_small(value):
            yield Change(path, _copied(value), False)
            _restore(holder, key, was)
            return
        is_grown = is_same and isinstance(value, list) and len(value) >= was.mark[1]
        is_grown = is_grown and all(map(operator.is_, was.earlier, value))
        is_new = was is _MISSING and value is not None and "added" in uses
        if _mark(value) == was.mark and not is_new and (is_grown or not isinstance(value, list)):
            return
        is_counted = uses - {"read"} == {"added"} and _is_small(value)
        is_first = was.value is None and (is_counted or isinstance(value, list))
        default = _default_count(holder) if was is _MISSING else None
        if is_grown:
            yield Change(path, value[was.mark[1] :], True)
            del value[was.mark[1] :]
        elif is_first and "set" not in uses and (gain := _beyond(default, value)) is not None:
            yield Change(path, gain, True)
            _restore(holder, key, was)
        elif is_counted and isinstance(value, _NUMBER | _ARRAY) and was.earlier is not None:
            yield Change(path, _copied(value) - was.earlier, True)
            _restore(holder, key, was)
            if is_same:
                (was.value.detach() if isinstance(value, Tensor) else was.value)[...] = was.earlier
        else:
            say(
                f"Batches change `{path[0]}`, and each rank's copy sees only its own. All ranks "
                "get what a batch appends to a list or adds with `+=`: work out the rest from that."
            )
            return
        if "read" in uses:
            say(
                f"Batches both change and read `{path[0]}`. Each reads it without the changes of "
                "its step's other batches, so what it works out may differ from one PC's."
            )


@contextlib.contextmanager
def shadowed(owner: object, name: str, value: Callable[..., Any]) -> Iterator[None]:
    """Replaces one object's method for a while."""
    before = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if before:
            vars(owner)[name] = before


def _restore(holder: dict[Any, Any], key: Any, was: _Seen) -> None:
    holder[key] = was.earlier if type(was.value) in _TWINS.values() else was.value
    if was is _MISSING:
        del holder[key]


def _fields(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else getattr(value, "__dict__", {})


def _items(value: Any) -> dict[int, Any]:
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def _default_count(holder: dict[Any, Any]) -> Any:
    """What a new key begins with, if batches can add to that. It must count only once."""
    factory = holder.default_factory if isinstance(holder, defaultdict) else None
    return start if factory and isinstance(start := factory(), _NUMBER | _ARRAY | list) else None


def _beyond(start: Any, value: Any) -> Any:
    """What was added to `start`. None if something else was done to it."""
    if start is None:
        return _copied(value)
    if isinstance(start, list) and isinstance(value, list):
        is_grown = len(value) >= len(start) and all(map(operator.is_, start, value))
        return value[len(start) :] if is_grown else None
    is_sum = isinstance(value, _NUMBER | _ARRAY) and not isinstance(start, list)
    return _copied(value) - start if is_sum else None


def _mark(value: Any) -> Any:
    """Something that changes with it. None for what is no data, such as a function."""
    if isinstance(value, Tensor):
        if value.is_inference():  # It counts no versions.
            return id(value), repr(value.tolist()) if value.numel() <= _MEMBERS else ""
        return id(value), value._version
    if isinstance(value, numpy.ndarray):
        return id(value), value.tobytes() if value.nbytes <= _COUNTER_BYTES else b""
    if isinstance(value, list | dict | set | tuple):
        return id(value), len(value)
    if isinstance(value, deque):
        return id(value), len(value), id(value[-1]) if value else 0
    return repr(value) if isinstance(value, _NUMBER | str) else None


def _is_small(value: Any) -> bool:
    """Whether it is plain data that may travel with each batch."""
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return len(value) <= _MEMBERS and all(map(_is_small, members))
    if isinstance(value, _ARRAY):
        return value.nbytes <= _COUNTER_BYTES
    return value is None or isinstance(value, _NUMBER | str)


def _copied(value: Any) -> Any:
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _add(holder: dict[Any, Any], key: Any, value: Any) -> None:
    if holder.get(key) is None:
        holder[key] = value
    elif isinstance(value, dict):
        for inner, member in value.items():
            _add(holder[key], inner, member)
    elif isinstance(value, list):
        holder[key].extend(value)
    else:
        holder[key] = holder[key] + value
