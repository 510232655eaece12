"""Which models a cell has disturbed. Pure.

The notebook decides, because a model that is repaired on only some ranks is worse off than before.
"""

from collections.abc import Mapping, Sequence

from nbdist.protocol.reports import ModelUse


def models_to_repair(uses: Mapping[int, Sequence[ModelUse]], failed: bool) -> dict[str, bool]:
    """Given each rank's report: by a model's key, whether its gradients are to be dropped too."""
    by_key: dict[str, dict[int, list[ModelUse]]] = {}
    for rank, report in uses.items():
        for use in report:
            by_key.setdefault(use.key, {}).setdefault(rank, []).append(use)
    repairs = {}
    for key, by_rank in by_key.items():
        first, *others = by_rank.values()
        states = {use.state for report in by_rank.values() for use in report}
        in_step = len(by_rank) == first[0].holders and all(other == first for other in others)
        # A cell that catches Stop or an error ends well, and leaves its model cut short.
        if states - {"whole", "fragile"} or (failed and ("fragile" in states or not in_step)):
            repairs[key] = "cut backward" in states
    return repairs
