"""A rank's part in a map: it takes tasks until none is left, and writes the results to its disk."""

import contextlib
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Set
from functools import partial
from typing import Any, BinaryIO
from weakref import WeakValueDictionary

import numpy
import torch

from nbdist.disk.copying import explained
from nbdist.errors import NbdistError, describe
from nbdist.features.map import folders, records
from nbdist.features.map import messages as m
from nbdist.features.map.dealing import HAND_SECONDS, Dealer
from nbdist.features.map.peers import SharedDealer, dealing_with_peers
from nbdist.features.map.records import Header, StoredRecord
from nbdist.group.callsite import cell_number_of, name_file
from nbdist.packing.payload import Arriving, Packed
from nbdist.protocol.text import escaped
from nbdist.rank.rank_host import RankHost
from nbdist.transfer.copying import copy, new_transfer
from nbdist.wording import counted

_SYNC_SECONDS = 5  # A power cut costs at most so much finished work.
_FAILURE_CHARS = 300
_TRIES = 10  # A second apart. The notebook may restart, or reach one PC before another.
_QUEUE_SECONDS = 30  # How long queued cells are held up for the notebook's answer.


def install(host: RankHost) -> None:
    dealers: WeakValueDictionary[int, Dealer] = WeakValueDictionary()  # By cell.

    def halt(request: m.Halt) -> None:
        if dealer := dealers.get(request.cell):
            dealer.halt()

    host.serve(m.HasName, lambda it: it.name in host.namespace)
    host.serve(m.Halt, halt)
    host.serve_job(m.MapItems, lambda job: _run(host, job, dealers))


def _run(host: RankHost, job: m.MapItems, dealers: MutableMapping[int, Dealer]) -> None:
    cell, world, rank = host.cell, host.world, host.place.rank
    assert cell and world
    dealer = dealers[cell.id] = Dealer(rank, cell.ranks, job.tasks, _card_size(host.device))
    folder = folders.folder_of(job.sweep)
    with contextlib.ExitStack() as stack:
        find = partial(_find_untouched, host, job, cell.background)
        peers = stack.enter_context(dealing_with_peers(world.channels, dealer, find))
        try:
            with explained("open the map's files in", folder):
                tasks = stack.enter_context(open(folder / folders.tasks_name(job.round), "rb"))
                name = folders.results_name(job.round, rank)
                stack.callback(_close, log := open(folder / name, "xb"))  # noqa: SIM115
            _MapWorker(host, job, peers, records.TaskFile(tasks), log).work()
        except BaseException:
            if not job.keep_going:
                dealer.halt()
            raise


def _find_untouched(
    host: RankHost, job: m.MapItems, is_background: bool, rank: int, hand: list[int]
) -> list[int]:
    """Only the dead rank's disk shows which task was running, and only the notebook reaches it."""
    if not is_background:  # The notebook starts another round.
        return []
    deadline = time.monotonic() + _QUEUE_SECONDS

    def check_queue() -> None:
        if time.monotonic() > deadline and host.has_queued_cells():
            raise TimeoutError

    request = m.GetUntouched(job.sweep, job.round, rank, hand)
    with contextlib.suppress(TimeoutError):
        for _ in range(_TRIES):
            with contextlib.suppress(NbdistError):
                return host.to_notebook.ask(request, check_queue)
            time.sleep(1)
    return []


def _close(log: BinaryIO) -> None:
    with contextlib.suppress(OSError):  # It tries a write again that has already been reported.
        log.close()


class _MapWorker:
    def __init__(
        self,
        host: RankHost,
        job: m.MapItems,
        peers: SharedDealer,
        tasks: records.TaskFile,
        log: BinaryIO,
    ) -> None:
        self._host, self._job, self._peers, self._tasks, self._log = host, job, peers, tasks, log
        self._synced = time.monotonic()
        log.write(records.FIRST_LINE)

    def work(self) -> None:
        function = self._function()
        while hand := self._peers.next_hand():
            self._work_through(hand, function)

    def _function(self) -> Callable[[Any], Any]:
        if self._job.brings_function:
            ((_, record),) = self._read([m.FUNCTION])
            function = record.unpack()
        else:
            function = eval(self._job.name, self._host.namespace)  # Only names and dots.
        if not callable(function):
            raise NbdistError(
                f"{self._job.name} is a {type(function).__name__} there: name a function."
            )
        return function

    def _work_through(self, hand: list[int], function: Callable[[Any], Any]) -> None:
        started, count = time.perf_counter(), 0
        for task, record in self._read(hand):
            with self._peers.dealer() as dealer:
                if not dealer.holds(task):
                    continue
            count += self._attempt(task, record, function)
            if time.perf_counter() - started > 2 * HAND_SECONDS:
                break  # They were not so small after all, so others may have the rest.
        if count:
            with self._peers.dealer() as dealer:
                dealer.note_pace(count, time.perf_counter() - started)

    def _read(self, hand: list[int]) -> Iterator[tuple[int, StoredRecord]]:
        """Those that went ahead, or else as many as the notebook sends at once."""
        if ahead := [task for task in hand if task in self._tasks.offsets]:
            yield from ((task, self._tasks.read(task)) for task in ahead)
            return
        notebook, fetched = self._host.to_notebook, []
        with new_transfer(notebook) as transfer:
            for sent in notebook.ask(m.GetTasks(self._job.sweep, self._job.round, hand, transfer)):
                value = Arriving(sent.layout)
                value.write(0, memoryview(sent.data))
                if not sent.data:
                    copy(transfer, notebook, value, sent.layout.size)
                fetched.append(StoredRecord(Header("task", sent.items), value))
        yield from zip(hand, fetched, strict=False)

    def _attempt(self, task: int, record: StoredRecord, function: Callable[[Any], Any]) -> bool:
        """Whether it gave a result."""
        items = record.header.items
        self._write(Header("began", items, task=task))
        try:
            result = function(record.unpack())
            if self._job.is_batched:
                result = _rows_of(result, len(items), self._job.name)
            packed = Packed({"result": result})
        except (Exception, SystemExit) as error:
            is_full = _is_out_of_memory(error)
            with self._peers.dealer() as dealer:
                if not (is_passed_on := is_full and dealer.pass_on(task)):
                    dealer.settle(task)
            self._write(Header("passed on" if is_passed_on else "failed", items, None, _how(error)))
            # With a broken context, this rank would fail every other item in a moment.
            if not is_passed_on and (not self._job.keep_going or self._host.has_broken_cuda()):
                raise
        else:
            self._write(Header("results" if self._job.is_batched else "result", items), packed)
            with self._peers.dealer() as dealer:
                dealer.settle(task)
            return True
        if is_full:
            gc.collect()  # Circles of references keep what the task held on the card.
        return False

    def _write(self, header: Header, packed: Packed | None = None) -> None:
        with explained("write the map's results to", self._log.name):
            records.write(self._log, header, packed)
            self._log.flush()
            if packed and time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._log.fileno())
                self._synced = time.monotonic()


def _rows_of(result: Any, count: int, name: str) -> Any:
    """An array or a tensor stays whole, which is far quicker to pack than its rows."""
    is_array = isinstance(result, torch.Tensor | numpy.ndarray)
    # These have a length, but iterating gives no results in the items' order.
    misleads = isinstance(result, str | bytes | Set | Mapping) or hasattr(result, "columns")
    if misleads or not hasattr(result, "__iter__") or (is_array and not result.ndim):
        found = f"a value of type {type(result).__name__}"
    elif len(rows := result if is_array else list(result)) != count:
        found = counted(len(rows), "result")
    else:
        return rows
    raise NbdistError(
        f"{name} returned {found} for a batch of {counted(count, 'item')}. With --batch, it must "
        "return a list, an array or a tensor with one result for each item."
    )


def _how(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    in_cells = [frame for frame in frames[1:] if cell_number_of(frame.filename) is not None]
    place = "".join(f" ({name_file(it.filename)}, line {it.lineno})" for it in in_cells[-1:])
    try:
        text = describe(error).strip().partition("\n")[0]
    except Exception:
        text = type(error).__name__
    return escaped(text[:_FAILURE_CHARS] + place)


def _is_out_of_memory(error: BaseException) -> bool:
    """MPS, cuBLAS and the driver raise a plain RuntimeError."""
    signs = "MPS backend out of memory", "CUDA error: out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
    is_plain = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return is_plain or isinstance(error, torch.OutOfMemoryError)


def _card_size(device: torch.device) -> int:
    """Less what other programs use."""
    with contextlib.suppress(RuntimeError):  # A broken context need not stop work on the CPU.
        if device.type == "cuda":
            return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return torch.mps.recommended_max_memory() if device.type == "mps" else 0
