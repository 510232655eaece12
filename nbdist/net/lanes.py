"""Which payloads may be overtaken on the link, so that bulk data holds back nothing else.

Someone waits for every answer, and so for every request: those can afford to come late. A message
never overtakes one of its own family, which is the part of its tag before the dot.
"""

from collections.abc import Collection

from nbdist.net.delivery import MAIN_LANE, Delivery
from nbdist.protocol.encoding import REPLY, pack_as, unpack

_SMALL_BYTES = 1024
_BULK_BYTES = 256 * 1024
# These rely on each other's order: all that a cell shows comes before its end.
_ORDERED_FAMILIES = {"agent", "cell", "group", "output", "rank"}


def lane_of(payload: bytes, busy_lanes: Collection[str]) -> str:
    packet = unpack(payload)
    is_small = len(payload) <= _SMALL_BYTES
    if packet.tag == REPLY:
        return MAIN_LANE if is_small else "bulk reply" if len(payload) > _BULK_BYTES else REPLY
    family = packet.tag.partition(".")[0]
    can_wait = packet.call and not is_small and family not in _ORDERED_FAMILIES
    return family if can_wait or family in busy_lanes else MAIN_LANE


def withdraw(delivery: Delivery, calls: Collection[int]) -> None:
    """Spare the link the bulk of these calls, asked or answered, as nobody waits for it."""
    nothing = pack_as(REPLY, None, (), 0)  # An answer to no call is ignored.
    for lane, queue in delivery.waiting.items():
        for queued in queue if lane != MAIN_LANE else ():
            if unpack(queued.payload).call in calls:
                delivery.substitute(queued, nothing)
