"""`nbdist.save`: checkpoints that land beside the notebook."""

import functools
import os
import pickle
import secrets
import sys
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, BinaryIO, cast

import torch

from nbdist.disk import copying, paths, shards
from nbdist.errors import NbdistError
from nbdist.features.checkpoints.messages import Arrival, AskArrival, Saved, Saving
from nbdist.features.checkpoints.outbox import Outbox, checkpoint_name
from nbdist.machine.whole_files import write_whole
from nbdist.net.dispatcher import result_of

if TYPE_CHECKING:  # `save` also works outside a rank, where its kernel would be slow to import.
    from nbdist.rank.rank_host import RankHost

_AWAY_SECONDS = 10  # Silence for so long means that the laptop is away.
_POLL_SECONDS = 0.01
_QUIET_SECONDS = 1
_FRAME_SECONDS = 0.1
_PIECE_BYTES = 8 * 2**20
_NOT_THERE_YET = (
    "The notebook was out of reach, so what nbdist.save saved may not be there yet: "
    "it waits on this machine, and follows when the link is back."
)

_saving: ContextVar[bool] = ContextVar("saving", default=False)
_saver: "Saver | None" = None


def install(host: "RankHost") -> None:
    global _saver
    _saver = Saver(host)
    host.shell.events.register("post_execute", _saver.await_arrival)


def save(obj: Any, path: str | os.PathLike[str]) -> None:
    """Like `torch.save`, except that on a rank the file lands beside the notebook.

    Returns once it is on this machine's disk, where it waits if the notebook is away. Tensors are
    saved as CPU tensors. Outside a rank, `path` is simply written here.

        if nbdist.leads():
            nbdist.save(model.state_dict(), "ckpt.pt")
    """
    if not isinstance(path, str | os.PathLike):
        raise NbdistError('The object comes first, then its name: nbdist.save(state, "ckpt.pt").')
    write = functools.partial(_write, obj)
    with copying.explained("save", path):
        if _saver and _saver.pid == os.getpid():
            _saver.save(path, write)
        else:
            _save_here(Path(path), write)


def _save_here(target: Path, write: Callable[[BinaryIO], None]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    write_whole(target, target.parent / f".{secrets.token_hex(6)}{copying.PARTIAL_SUFFIX}", write)


class _WholeTensorsOnly(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and shards.is_part(value):
            raise NbdistError(
                "Nothing was saved: these tensors are spread over the ranks, and this rank has "
                f"only its part of each. {shards.HOW_TO_GATHER}"
            )
        return NotImplemented


def _write(obj: Any, stream: BinaryIO) -> None:
    _register_cpu_tag()
    token = _saving.set(True)
    try:
        torch.save(obj, stream, SimpleNamespace(__name__="pickle", Pickler=_WholeTensorsOnly))
    except RuntimeError as error:
        # torch's writer buries a Stop or a full disk under its own complaint.
        if isinstance(error.__context__, KeyboardInterrupt | OSError):
            raise error.__context__ from None
        raise
    finally:
        _saving.reset(token)


@functools.cache
def _register_cpu_tag() -> None:
    """So that a laptop without CUDA loads the file with no `map_location`."""

    def tag(storage: Any) -> str | None:
        return "cpu" if _saving.get() and storage.device.type != "meta" else None

    torch.serialization.register_package(-12356, tag, lambda storage, location: None)


class _ReportingStream:
    """Tells how much is written. torch never goes back to change it."""

    def __init__(self, tell: Callable[[str, int], object]) -> None:
        self.file, self.size, self.told, self._tell = "", 0, 0, tell

    def around(self, stream: BinaryIO) -> BinaryIO:
        self.file, self._stream = Path(stream.name).name, stream
        self.flush, self.seek = stream.flush, stream.seek  # Under `skip_data`, it seeks ahead.
        return cast(BinaryIO, self)

    def write(self, data: bytes | memoryview) -> int:
        for start in range(0, len(data), _PIECE_BYTES):
            self._stream.write(data[start : start + _PIECE_BYTES])
            self.size = self._stream.tell()
            # Ever more rarely, as these messages pile up while the laptop sleeps.
            if self.size - self.told >= max(_PIECE_BYTES, self.told // 4):
                self.flush()
                self.told = self.size
                self._tell(self.file, self.size)
        return len(data)


class Saver:
    """A rank's side of `save`."""

    def __init__(self, host: "RankHost") -> None:
        self.pid = os.getpid()
        self._host, self._folder = host, host.folder
        self._outbox = Outbox.of_rank(host.folder)
        self._has_saved = False

    def save(self, path: str | os.PathLike[str], write: Callable[[BinaryIO], None]) -> None:
        name = checkpoint_name(paths.relative(path, self._folder))
        stream = _ReportingStream(lambda file, size: self._host.send(Saving(name, file, size)))
        self._outbox.put(name, lambda it: write(stream.around(it)))
        self._has_saved = True
        if stream.told:
            self._host.send(Saving(name, stream.file, stream.size, time.time()))
        self._host.send(Saved())

    def await_arrival(self) -> None:
        """At a cell's end, so that the next cell finds the files. The notebook ends it on Stop."""
        if not self._has_saved:
            return
        self._has_saved = False
        next_frame, shown = time.monotonic() + _QUIET_SECONDS, ""
        while (arrival := self._ask()) and arrival.pending:
            if time.monotonic() > next_frame and arrival.progress not in ("", shown):
                print(f"\r{arrival.progress:{len(shown)}}", end="", flush=True)
                next_frame, shown = time.monotonic() + _FRAME_SECONDS, arrival.progress
            time.sleep(_POLL_SECONDS)
        if shown:
            print(f"\r{'':{len(shown)}}\r", end="", flush=True)
        for problem in arrival.problems if arrival else [_NOT_THERE_YET]:
            print(problem, file=sys.stderr)

    def _ask(self) -> Arrival | None:
        deadline = time.monotonic() + _AWAY_SECONDS

        def check() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        try:
            return result_of(self._host.call(AskArrival()), check)
        except TimeoutError:
            return None
        except NbdistError:  # The notebook restarted, so ask the new one.
            self._host.send(Saved())
            return Arrival(pending=True)
