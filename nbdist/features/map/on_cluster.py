"""Calling a function on each of the notebook's items, on whichever rank is free."""

import reprlib
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nbdist.cluster.cluster_host import ClusterHost
from nbdist.cluster.roster_events import RankEnded
from nbdist.cluster.runs import Run, Solo
from nbdist.errors import NbdistError, RemoteError, Stopped
from nbdist.features.map import messages as m
from nbdist.features.map.items import pack_item
from nbdist.features.map.state import MapState
from nbdist.net.dispatcher import Caller
from nbdist.packing.payload import Packed
from nbdist.ranks import RankSpec, name_ranks, name_with_hosts
from nbdist.transfer.progress import ProgressPanel
from nbdist.wording import counted, first_few, format_duration

Function = str | Callable[[Any], Any]


class UnknownFunction(NbdistError):
    """None of the ranks has a variable of that name."""


def install(host: ClusterHost) -> "Maps":
    return Maps(host)


class Maps:
    def __init__(self, host: ClusterHost) -> None:
        self._host = host
        self._states: dict[int, MapState] = {}
        for form in (m.Turn, m.ExpectResult):
            host.on(form, self._deliver)
        host.listen(RankEnded, self._tell_of_loss)

    def _deliver(self, request: Any, caller: Caller) -> None:
        if state := self._states.get(request.map):
            state.post(request, caller)
        elif isinstance(request, m.Turn):
            caller.reply([])
        else:
            caller.fail("The map has ended.")

    def _tell_of_loss(self, loss: RankEnded) -> None:
        for state in list(self._states.values()):
            state.post_loss(loss)

    def map(self, function: Function, items: Iterable[Any], spec: RankSpec) -> list[Any]:
        ranks = self._host.select(spec)
        job, packed = self._job_for(function, ranks)
        if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
            raise NbdistError(f"The items are a {type(items).__name__}: give a list of them.")
        if not (listed := list(items)):
            return []
        state = self._states[job.map] = MapState(self._host, listed, ranks)
        if packed and job.function and not job.function.data:
            state.open_transfer(None, job.function.transfer, packed)
        progress = ProgressPanel(self._host.screen, f"Mapping {job.name}", "")
        progress.total, progress.name_total = len(listed), lambda count: counted(count, "item")
        started = time.monotonic()

        def attend(run: Run) -> bool:
            needs_no_more = state.attend(run)
            progress.reach(len(state.dealer.finished))
            return needs_no_more

        trouble: RemoteError | Stopped | None = None
        try:
            self._host.run(Solo(job), ranks, attend=attend)
        except (RemoteError, Stopped) as error:
            trouble = error
        finally:
            del self._states[job.map]
            state.close()
        progress.finish(self._summary(state, time.monotonic() - started))
        if isinstance(trouble, Stopped) or not state.dealer.is_complete:
            raise _error(trouble, state, listed) from None
        return state.results

    def _job_for(self, function: Function, ranks: list[int]) -> tuple[m.MapItems, Packed | None]:
        number = secrets.randbits(60)
        if callable(function):
            name = getattr(function, "__name__", type(function).__name__)
            packed = Packed({name: function})
            return m.MapItems(number, name, pack_item(m.FUNCTION, packed)), packed
        if not isinstance(function, str) or not all(map(str.isidentifier, function.split("."))):
            raise NbdistError(
                f"{reprlib.repr(function)} is neither a function nor the name of one."
            )
        name, messenger = function.partition(".")[0], self._host.messenger
        has_it = messenger.gather(messenger.call(ranks, m.HasName(name)))
        if lacking := [rank for rank in ranks if not has_it[rank]]:
            raise (UnknownFunction if lacking == ranks else NbdistError)(
                f"There is no {name} on {name_ranks(lacking)}: define it in a %%distributed cell."
            )
        return m.MapItems(number, function, None), None

    def _summary(self, state: MapState, seconds: float) -> str:
        shares = ", ".join(f"rank {rank} took {count:,}" for rank, count in state.counts.items())
        done = counted(len(state.dealer.finished), "item")
        text = f"{done} in {format_duration(seconds)}: {shares}."
        if state.dealer.left_behind and state.dealer.is_complete:
            who = name_with_hosts(state.dealer.left_behind, self._host.membership.host_names)
            text += f"\n{who} left, and the others took over."
        return text


def _error(
    trouble: RemoteError | Stopped | None, state: MapState, items: Sequence[Any]
) -> BaseException:
    """It names the items at fault, and has the finished results as `results`."""
    finished = state.dealer.finished
    missing = [str(item) for item in range(len(items)) if item not in finished]
    kept = f"Kept: {counted(len(finished), 'result')}." if finished else "No item was finished."
    if finished and missing:
        kept += f" None stands for the others, at {first_few(missing)}."
    error: Any
    if isinstance(trouble, Stopped):
        error = Stopped(f"{trouble}\n{kept}")
    else:
        causes = [f"{_name(suspects, items)} {how}" for suspects, how in state.failures]
        head = "\n".join([*causes, kept])
        error = NbdistError(head)
        if trouble:
            drawn = "\n".join(trouble._render_traceback_()).removeprefix("RemoteError: ")
            error = RemoteError(
                f"{head}\n{trouble}", trouble.ranks, f"RemoteError: {head}\n{drawn}"
            )
    error.results = state.results if finished else None
    return error


def _name(suspects: list[int], items: Sequence[Any]) -> str:
    if len(suspects) > 1:
        return f"One of the items at {first_few(list(map(str, suspects)))}"
    value = " ".join(reprlib.repr(items[suspects[0]]).split())
    return f"The item at index {suspects[0]} (value {value})"
