"""A collective's list form on one rank pairs with its single-tensor form on the others."""

import pytest


@pytest.mark.parametrize("length", [3, 40_000])
def test_both_forms_give_the_same_values(three, length):
    results = three.run(f"""
        def rows_of(rank):
            return torch.arange(3.0 * {length}).view(3, -1) + 1000 * rank
        mine, everyones = rows_of(rank), torch.stack([rows_of(it) for it in range(3)])
        gathered, swapped, summed = torch.empty_like(mine), torch.empty_like(mine), mine[0].clone()
        if rank == 1:
            dist.all_gather(list(gathered), mine[0])
            dist.all_to_all(list(swapped), list(mine))
            dist.reduce_scatter(summed, list(mine))
        else:
            dist.all_gather_into_tensor(gathered.view(-1), mine[0])
            dist.all_to_all_single(swapped, mine)
            dist.reduce_scatter_tensor(summed, mine.view(-1))
        result = [
            torch.equal(gathered, everyones[:, 0]),
            torch.equal(swapped, everyones[:, rank]),
            torch.equal(summed, everyones[:, rank].sum(0)),
        ]
    """)

    assert results == [[True] * 3] * 3


def test_their_shapes_are_still_compared(two):
    endings = two.attempt("""
        if rank == 0: dist.all_gather(list(torch.empty(2, 2, 3)), torch.ones(2, 3))
        if rank == 1: dist.all_gather_into_tensor(torch.empty(12), torch.ones(3, 2))
    """)

    assert [end.error for end in endings] == ["CollectiveMismatch"] * 2
    assert "Rank 1 sends float32[3, 2] where rank 0 expects float32[2, 3]" in endings[0].message
