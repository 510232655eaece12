"""Pushing variables to the ranks, and pulling them back."""

import contextlib
import keyword
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.errors import NbdistError
from nbdist.features.values import messages as m
from nbdist.packing.payload import Arriving, Packed, check_room
from nbdist.ranks import RankSpec, name_ranks
from nbdist.transfer.copying import copy, new_transfer
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import name_size


def push(host: ClusterHost, values: Mapping[str, Any], spec: RankSpec, scatter: bool) -> None:
    if not isinstance(values, Mapping) or not values:
        raise NbdistError('Give the variables by name, as in `cluster.push({"x": x})`.')
    for name in values:
        if not _is_name(name):
            raise NbdistError(f"{name!r} cannot be a variable's name: use one like `batch`.")
    messenger, ranks, names = host.messenger, host.select(spec), ", ".join(values)
    progress = ProgressPanel(host.screen, f"Pushing {names}", "The ranks keep what they had.")
    same_disk = set(ranks).issubset(host.membership.local_ranks)
    with progress, _transfer(host, ranks) as transfer:
        if scatter:
            shares = [
                ([rank], Packed(_share(values, place, len(ranks)), same_disk))
                for place, rank in enumerate(ranks)
            ]
        else:
            shares = [(ranks, Packed(values, same_disk))]
        progress.total = sum(packed.layout.size for _, packed in shares)
        expected: dict[int, Future[None]] = {}
        for receivers, packed in shares:
            for member in host.membership.machines:
                if there := [rank for rank in member.ranks if rank in receivers]:
                    request = m.ExpectValue(transfer, packed.layout, len(there))
                    expected |= messenger.call(there, request)
        messenger.gather(expected)
        for receivers, packed in shares:
            sink = messenger.to_ranks(receivers)
            copy(transfer, packed, sink, packed.layout.size, progress.advance)
        messenger.gather(messenger.call(ranks, m.UnpackValue(transfer)), pulse=progress.advance)
        progress.if_stopped = f"{names} had already arrived."
        messenger.gather(messenger.call(ranks, m.AssignValue(transfer)))
    verb = "Scattered" if scatter else "Pushed"
    progress.finish(f"{verb} {names} ({name_size(progress.total)}) to {name_ranks(ranks)}.")


def pull(host: ClusterHost, name: str, spec: RankSpec) -> Any:
    if not isinstance(name, str) or not all(map(_is_name, name.split("."))):
        raise NbdistError(
            f"{name!r} is not a variable's name: assign it to one in a %%distributed cell, "
            "and pull that."
        )
    messenger, ranks = host.messenger, host.select(spec)
    what = f"{name} from {name_ranks(ranks)}"
    progress = ProgressPanel(host.screen, f"Pulling {what}", "The notebook keeps what it had.")
    with progress, _transfer(host, ranks) as transfer:
        layouts = messenger.gather(messenger.call(ranks, m.PackValue(transfer, name)))
        progress.total = sum(layout.size for layout in layouts.values())
        with _in_notebook(what):
            check_room(progress.total)
        values = []
        for rank, layout in layouts.items():
            source = f"{name} from rank {rank} ({host.membership.host_names[rank]})"
            with _in_notebook(source):
                arriving = Arriving(layout)
            copy(transfer, messenger.to_ranks([rank]), arriving, layout.size, progress.advance)
            with _in_notebook(source):
                values.append(arriving.unpack()[name])
    form = ", as a list" if len(ranks) > 1 else ""
    progress.finish(f"Pulled {name} ({name_size(progress.total)}) from {name_ranks(ranks)}{form}.")
    return values if len(ranks) > 1 else values[0]


@contextlib.contextmanager
def _transfer(host: ClusterHost, ranks: list[int]) -> Iterator[int]:
    messenger = host.messenger
    with new_transfer(messenger.to_ranks(ranks)) as transfer, messenger.passing_stop_to(ranks):
        yield transfer


@contextlib.contextmanager
def _in_notebook(what: str) -> Iterator[None]:
    try:
        yield
    except NbdistError as error:
        raise NbdistError(f"Cannot bring {what} to the notebook: {error}") from None


def _is_name(name: object) -> bool:
    return isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name)


def _share(values: Mapping[str, Any], place: int, count: int) -> dict[str, Any]:
    """One of `count` consecutive parts of each value. The first parts take the odd rows."""
    share = {}
    for name, value in values.items():
        try:
            each, odd = divmod(_rows(value), count)
            start, stop = (at * each + min(at, odd) for at in (place, place + 1))
            part = share[name] = getattr(value, "iloc", value)[start:stop]
        except (AttributeError, LookupError, TypeError, NotImplementedError):
            raise NbdistError(
                f"{name} ({type(value).__name__}) has no rows to scatter: give a tensor, an array "
                "or a list, or push it whole, without --scatter."
            ) from None
        if not _has_rows(part, stop - start):  # A datasets.Dataset gives a dict of columns.
            raise NbdistError(
                f"{name} ({type(value).__name__}) cannot be scattered, as a slice of it is a "
                f"{type(part).__name__}, not those rows: give a tensor, an array or a list, or "
                "push it whole, and let each rank take its part."
            )
    return share


def _rows(value: Any) -> int:
    return len(value) if isinstance(value, list | tuple | range) else value.shape[0]


def _has_rows(part: Any, count: int) -> bool:
    try:
        return _rows(part) == count
    except (AttributeError, LookupError, TypeError):
        return False
