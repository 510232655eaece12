"""What a cell and its libraries see of the cluster: all of it, or a world of one."""

import contextlib
from collections.abc import Iterator

from nbdist.group.held_interrupts import held_interrupts
from nbdist.group.installation import world_of_one
from nbdist.rank import torchrun
from nbdist.rank.library_memory import SOLO, LibraryMemory, Place
from nbdist.rank.seating import Seating


class CellEnvironment:
    def __init__(self, seating: Seating) -> None:
        self._seating = seating
        self._environment, self._memory = torchrun.Environment(), LibraryMemory()
        torchrun.hide_the_prompt()

    @contextlib.contextmanager
    def of_cell(self, solo: bool) -> Iterator[None]:
        self._show_cluster()
        if not solo:
            yield
            return
        with world_of_one():
            try:
                self._show(torchrun.solo_seat(), SOLO)
                yield
            finally:
                self._show_cluster()

    def _show_cluster(self) -> None:
        self._show(self._seating.variables, place_of(self._seating))

    def _show(self, seat: dict[str, str], place: Place) -> None:
        with held_interrupts:  # Half of a solo seat would pass for the user's choice, and stay.
            self._environment.give(torchrun.variables_for(seat, self._seating.device))
            self._memory.move_to(place)


def place_of(seating: Seating) -> Place:
    """In the cluster, even during a solo cell."""
    seat = seating.variables
    return Place(int(seat["RANK"]), int(seat["WORLD_SIZE"]))
