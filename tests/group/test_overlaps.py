import pytest

from tests.group.harness import Ranks


@pytest.mark.parametrize("size", [1, 2, 3])
def test_inputs_and_outputs_may_overlap_in_any_way_at_any_size(rank_pool, transport, size):
    ranks = Ranks(rank_pool.take(size), transport)

    results = ranks.run("from tests.group import overlaps; result = overlaps.run(range(12))")

    assert results == [[120, []]] * size


@pytest.mark.parametrize("length", [4, 100_000])
def test_the_commonest_overlaps_end_as_on_plain_gloo(rank_pool, transport, length):
    code = f"""
        buffer = torch.arange(2.0 * {length}) + rank * 10**6
        dist.all_gather_into_tensor(buffer, buffer[:{length}])
        same = [torch.zeros({length})] * 2
        dist.all_gather(same, torch.full(({length},), rank + 1.0))
        result = [buffer[:: {length} // 2].tolist(), same[0].unique().tolist()]
    """

    plain = Ranks(rank_pool.take(2), "gloo", plain=True).run(code)

    assert Ranks(rank_pool.take(2), transport).run(code) == plain
