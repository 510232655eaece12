from nbdist.agent import offer
from nbdist.machine.gpus import Gpu


def test_there_is_a_rank_for_each_card_and_more_ranks_share_them(monkeypatch):
    monkeypatch.setattr(offer, "gpus", lambda: [Gpu(i, "RTX 2080", 0, 0, 0) for i in range(2)])

    assert offer.assign_gpus(None, None, "auto") == (0, 1)
    assert offer.assign_gpus(3, None, "auto") == (0, 1, 0)
    assert offer.assign_gpus(None, [1], "auto") == (1,)
    assert offer.assign_gpus(None, None, "cpu") == (None,)
