"""Whether the ranks' calls fit together. Pure: every rank reaches the same verdict and text."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

from nbdist.group.rules.messages import Fault, Record, SendOffer, Signature, Spec
from nbdist.group.rules.phrases import INTACT, name_tensors, rank_table

T = TypeVar("T")


class _Conflict(NamedTuple):
    advice: str
    giver: int | None = None  # With `taker`, the members whose tensors do not fit.
    taker: int | None = None


_RACE = _Conflict(
    "These calls do not come from the same callback of a future, and callbacks run in no fixed "
    "order. Wait for the future that `then` returns before the group's next collective, or give "
    "each callback a group of its own."
)

# One exchange, with one tensor in place of a list. Libraries choose the form by the rank's device.
_LIST_FORMS = {
    "all_gather_into_tensor": "all_gather",
    "reduce_scatter_tensor": "reduce_scatter",
    "all_to_all_single": "all_to_all",
}


def share(shares: Sequence[T], member: int) -> T:
    """One member's entry in a list that may hold a single entry for all."""
    return shares[member if len(shares) > 1 else 0]


def fits(given: Spec, taken: Spec) -> bool:
    """Shapes may differ in dimensions of size 1, and a flat tensor fits any of its size."""
    if given[0] != taken[0] or math.prod(given[1]) != math.prod(taken[1]):
        return False
    one, other = ([size for size in shape if size != 1] for _, shape in (given, taken))
    return one == other or len(one) <= 1 or len(other) <= 1 or 0 in one


def check_collective(
    members: Sequence[int], records: Sequence[Record], hosts: Mapping[int, str]
) -> Fault | None:
    """`records` holds one for each member, in order."""
    if len({record.callback for record in records}) > 1:
        conflict: _Conflict | None = _RACE
    else:
        conflict = _find_conflict(tuple([record.signature for record in records]))
    if conflict is None:
        return None
    kinds = {record.signature.kind for record in records}
    subject = kinds.pop() if len(kinds) == 1 else "collective"
    rows = {
        rank: (_describe(record.signature, members), record.where)
        for rank, record in zip(members, records, strict=True)
    }
    lines = [
        f"Ranks disagree on {subject} #{records[0].key[2] + 1}, so it was not started.",
        rank_table(rows, hosts),
    ]
    if conflict.giver is not None and conflict.taker is not None:
        given = share(records[conflict.giver].signature.gives, conflict.taker)
        taken = share(records[conflict.taker].signature.takes, conflict.giver)
        lines.append(
            f"Rank {members[conflict.giver]} sends {name_tensors(given)} where "
            f"rank {members[conflict.taker]} expects {name_tensors(taken)}."
        )
    return Fault("mismatch", "\n".join([*lines, f"{conflict.advice} {INTACT}"]))


def check_send(
    source: int,
    offer: SendOffer,
    destination: int,
    spec: Spec,
    where: str,
    hosts: Mapping[int, str],
) -> Fault | None:
    if fits(offer.spec, spec):
        return None
    rows = {
        source: (f"send {name_tensors([offer.spec])}", offer.where),
        destination: (f"recv {name_tensors([spec])}", where),
    }
    return Fault(
        "mismatch",
        f"A send and its recv disagree, so nothing was received.\n{rank_table(rows, hosts)}\n"
        f"Receive into a tensor of the shape and dtype that is sent. {INTACT}",
    )


@functools.lru_cache(maxsize=256)  # Training repeats its calls, and the pairs grow as n squared.
def _find_conflict(signatures: tuple[Signature, ...]) -> _Conflict | None:
    if len({_LIST_FORMS.get(signature.kind, signature.kind) for signature in signatures}) > 1:
        return _Conflict("Call the same collectives in the same order on every rank.")
    for field, advice in (
        ("root", "Name the same source or destination on every rank."),
        ("reduction", "Pass the same op on every rank."),
        ("sparse", "Pass the same layout, shape and dtype on every rank."),
    ):
        if len({getattr(signature, field) for signature in signatures}) > 1:
            return _Conflict(advice)
    if signatures[0].sparse:
        layouts = {signature.gives[0][0][1][0] for signature in signatures}
        return _Conflict("Pass equally many sparse dimensions.") if len(layouts) > 1 else None
    for giver, giving in enumerate(signatures):
        for taker, taking in enumerate(signatures):
            given, taken = share(giving.gives, taker), share(taking.takes, giver)
            if given != taken and (len(given) != len(taken) or not all(map(fits, given, taken))):
                return _Conflict("Pass matching shapes and dtypes on every rank.", giver, taker)
    return None


def _describe(signature: Signature, members: Sequence[int]) -> str:
    words = [signature.kind]
    if signature.sparse:
        words.append(f"sparse {name_tensors([signature.sparse])}")
    elif specs := next(filter(None, [*signature.gives, *signature.takes]), None):
        words.append(name_tensors(specs))
    if signature.reduction:
        words.append(signature.reduction)
    if signature.root is not None:
        direction = "from" if signature.kind in ("broadcast", "scatter") else "to"
        words.append(f"{direction} rank {members[signature.root]}")
    return " ".join(words)
