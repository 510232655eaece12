"""What libraries remember of their place from one cell to the next.

A process under torchrun has one place for life, so they read the environment once. A rank's place
changes with a solo cell, and when the cluster grows or shrinks.
"""

import os
import sys
from typing import Any, NamedTuple

_ACCELERATES_SINGLETONS = ("PartialState", "AcceleratorState", "GradientState")


class Place(NamedTuple):
    rank: int
    size: int
    solo: bool = False


SOLO = Place(0, 1, solo=True)


class LibraryMemory:
    def __init__(self) -> None:
        self._place: Place | None = None
        self._set_aside: dict[Place | None, dict[str, dict[str, Any]]] = {}

    def move_to(self, place: Place) -> None:
        if place == self._place:
            return
        left, self._place = self._place, place
        if lightning := sys.modules.get("lightning_utilities.core.rank_zero"):
            lightning.rank_zero_only.rank = place.rank
        if "ultralytics" in sys.modules:
            _move_ultralytics(place)
        if left and (accelerate := sys.modules.get("accelerate.state")):
            kept = self._set_aside.pop(place, {})
            for name in _ACCELERATES_SINGLETONS:
                singleton = getattr(accelerate, name)
                self._set_aside.setdefault(left, {})[name] = singleton._shared_state
                singleton._shared_state = kept.get(name, {})


def _move_ultralytics(place: Place) -> None:
    """Each of its modules imports a copy of these. It takes -1 for a process that is alone."""
    numbers = {"RANK": place.rank, "LOCAL_RANK": int(os.environ["LOCAL_RANK"])}
    if place.size == 1:
        numbers = dict.fromkeys(numbers, -1)
    numbers["WORLD_SIZE"] = place.size
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "ultralytics" and module:
            vars(module).update({it: numbers[it] for it in numbers.keys() & vars(module)})
