"""Which ranks are told that their shares have ended, while machines are admitted meanwhile."""

import threading
from types import SimpleNamespace

from nbdist.cluster.membership import Member, Membership, RankSeat
from nbdist.cluster.roster_events import Admit
from nbdist.features.share.messages import Shares
from nbdist.features.share.on_cluster import Sharing
from nbdist.protocol.frames import Held, Hello, Host


def machine_with_variables(rank):
    host = Host(f"pc{rank}", "Linux", "python", f"/pc{rank}", f"10.0.0.{rank}", "10.0.0.9")
    hello = Hello(host, 1, held=Held((rank,), (0,), 1, {}))
    return Member(b"%d" % rank, b"key", hello, ranks=(rank,), slots=(0,))


def test_a_machine_that_is_admitted_while_a_cell_begins_still_hears_of_the_shares_end(tmp_path):
    first, late = machines = [machine_with_variables(rank) for rank in range(2)]
    listeners, sent = {}, []
    host = SimpleNamespace(
        folder=tmp_path,
        port=1,
        membership=Membership(
            tuple(RankSeat(it.id) for it in machines), {it.id: it for it in machines}
        ),
        runs=SimpleNamespace(queue=list),
        messenger=SimpleNamespace(send=lambda ranks, message: sent.append((ranks, message))),
        listen=listeners.__setitem__,
        on_close=lambda _: None,
        before_cell=[],
        after_cell=[],
    )
    sharing = Sharing(host, lambda ranks, sources: [])
    admitting = threading.Thread(target=listeners[Admit], args=[Admit(late)])

    class Overtaken(set):
        """The other thread gets its chance between the reading of the set and its writing."""

        def __isub__(self, others):
            rest = set(self) - others
            admitting.start()
            admitting.join(0.1)  # It is held up for good if the lock works.
            return rest

    sharing._sharing_seats = Overtaken()
    listeners[Admit](Admit(first))
    (before_cell,) = host.before_cell
    before_cell([0])
    admitting.join()
    sent.clear()

    before_cell([1])

    (told,) = (message for ranks, message in sent if ranks == [1])
    assert isinstance(told, Shares) and not told.sites
