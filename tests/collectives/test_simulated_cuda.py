"""What only simulated CUDA can show: that it is strict, and what ranks do to their cards."""

import pytest

from tests.collectives.harness import Ranks

pytestmark = pytest.mark.slow


def test_a_missing_wait_gives_a_wrong_number(one_card_pool):
    (seen,) = Ranks(one_card_pool.take(1), "zmq").run("""
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            x = torch.ones(1, device=device) + 1
        early = x.isnan().item()
        torch.cuda.current_stream().wait_stream(side)
        result = [early, x.item()]
    """)

    assert seen == [True, 2]


def test_a_notebook_seats_its_ranks_on_the_cards(two_cards):
    cell = two_cards.on_ranks(
        "x = torch.ones(1, device=device); dist.all_reduce(x); print(x.device, x.item())"
    )

    assert "cuda:0 2.0" in cell.text and "cuda:1 2.0" in cell.text
