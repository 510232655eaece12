"""A rank's part in pushes, pulls, uploads and checkpoints.

Chunks move on the listener's thread. Only the main thread touches variables.
"""

from pathlib import Path
from typing import Any, TypeVar

from nbdist.errors import NbdistError
from nbdist.features.checkpoints.on_rank import Saver
from nbdist.features.files.reloading import Reloader
from nbdist.features.values.payload import Arriving, Packed
from nbdist.protocol import transfers as t
from nbdist.rank.main_thread import Job
from nbdist.rank.rank_host import Parts

T = TypeVar("T")


def install(parts: Parts) -> None:
    folder, shell = Path.cwd(), parts.kernel.shell
    _Values(parts)
    reloader = Reloader(folder, shell.user_ns)
    parts.errands.serve(t.ReloadModules, "a module's reload", lambda it: reloader.reload(it.paths))
    saver = Saver(parts.link, folder)
    saver.install()
    shell.events.register("post_execute", saver.await_arrival)


class _Values:
    def __init__(self, parts: Parts) -> None:
        self._namespace: dict[str, Any] = parts.kernel.shell.user_ns
        self._transfers: dict[int, Arriving | Packed | dict[str, Any]] = {}
        board, on_main = parts.link.board, parts.main.post
        board.serve(t.ExpectValue, self._expect)
        board.serve(t.WriteValue, self._write)
        parts.errands.serve(t.UnpackValue, "the unpickling of a push", self._unpack)
        board.serve(t.AssignValue, self._assign, on_main)
        parts.errands.serve(t.PackValue, "the pickling of a pull", self._pack)
        board.serve(t.ReadValue, lambda it: self._at(it.transfer, Packed).read(it.offset))
        board.on(t.DropValue, lambda it, _: on_main(self._dropper(it.transfer)))

    def _at(self, transfer: int, stage: type[T]) -> T:
        if not isinstance(found := self._transfers.get(transfer), stage):
            raise NbdistError("it was restarted during the transfer: run that again.")
        return found

    def _expect(self, request: t.ExpectValue) -> None:
        self._transfers[request.transfer] = Arriving(request.layout, request.copies)

    def _write(self, chunk: t.WriteValue) -> None:
        self._at(chunk.transfer, Arriving).write(chunk.offset, chunk.data)

    def _unpack(self, request: t.UnpackValue) -> None:
        self._transfers[request.transfer] = self._at(request.transfer, Arriving).unpack()

    def _assign(self, request: t.AssignValue) -> None:
        self._namespace.update(self._at(request.transfer, dict))

    def _pack(self, request: t.PackValue) -> t.Layout:
        name, *attributes = request.name.split(".")
        if name not in self._namespace:
            raise NbdistError(
                f"there is no variable {name} there: set it in a %%distributed cell, "
                "or name the ranks that have it with --ranks."
            )
        value = self._namespace[name]
        for attribute in attributes:
            value = getattr(value, attribute)
        packed = self._transfers[request.transfer] = Packed({request.name: value})
        return packed.layout

    def _dropper(self, transfer: int | None) -> Job:
        # Chosen now, but done in turn: the main thread may still be working on the transfer.
        ended = list(self._transfers) if transfer is None else [transfer]

        def drop() -> None:
            for each in ended:
                self._transfers.pop(each, None)

        return drop
