import random

import pytest

from nbdist.features.spread.placement import FreeMemory, ModelSizes, place, too_large

GB = 10**9
# Llama 3's 8B model in float16, with its separate head.
LLAMA = ModelSizes((436_224_000,) * 32, 2_101_354_496, 1_050_673_152, 8_388_608, 268_435_456)
SMALL = ModelSizes((1000,) * 30, 500, 0, 10, 100)


def memories(*sizes, devices=("cuda:0",) * 9):
    return [
        FreeMemory(rank, f"pc{rank}", devices[rank], int(size)) for rank, size in enumerate(sizes)
    ]


def counts(placement):
    return [len(own) for _, own in sorted(placement.layers.items())]


def test_an_8_and_a_12_gib_card_hold_a_model_of_17_gb():
    sizes = LLAMA._replace(layers=(436_224_000,) * 34)

    placement = place(sizes, memories(7.3 * 2**30, 11.3 * 2**30))

    assert sum(sizes.layers) + sizes.shared > 16.9 * GB
    assert counts(placement) == [13, 21] and placement.embedding_on_host


def test_layers_are_divided_by_free_memory_or_by_shares():
    cards = memories(12 * GB, 8 * GB)

    assert place(SMALL, cards).layers == {0: range(18), 1: range(18, 30)}
    assert counts(place(SMALL, cards, [1, 2])) == [10, 20]
    assert counts(place(SMALL, cards, [0, 1])) == [0, 30]
    assert not place(LLAMA, memories(24 * GB, 24 * GB)).embedding_on_host


def test_a_mac_and_a_cpu_take_only_what_the_cards_cannot_and_run_last():
    devices = "cpu", "mps", "cuda:0"

    assert counts(place(SMALL, memories(GB, GB, GB, devices=devices))) == [0, 0, 30]
    assert counts(place(SMALL, memories(GB, GB, 22_000, devices=devices))) == [0, 10, 20]
    crowded = place(SMALL, memories(GB, 6000, 22_000, devices=devices))
    assert list(crowded.layers.items()) == [(2, range(20)), (1, range(20, 25)), (0, range(25, 30))]


def test_ranks_on_one_card_do_not_count_its_memory_twice():
    assert place(SMALL, memories(20_000, 20_000))
    assert not place(SMALL, [FreeMemory(rank, "pc", "cuda:0", 20_000) for rank in (0, 1)])


@pytest.mark.parametrize("seed", range(3))
def test_every_layer_has_one_rank_that_has_room_for_it(seed):
    draw, placed = random.Random(seed), 0
    for _ in range(100):
        layers = tuple(draw.randint(1, 100) for _ in range(draw.randint(2, 40)))
        sizes = ModelSizes(layers, 60, draw.choice([0, 30]), 3, 20)
        devices = draw.choices(["cuda:0", "mps", "cpu"], k=4)
        free = memories(*(draw.randint(90, 1500) for _ in range(4)), devices=devices)

        if placement := place(sizes, free):
            placed += 1
            assert [at for own in placement.layers.values() for at in own] == [*range(len(layers))]
            for rank, own in placement.layers.items():
                moved = placement.embedding_on_host and devices[rank] == "cuda:0"
                used = sum(layers[at] + 3 for at in own) + 80 - moved * sizes.embedding
                assert used <= free[rank].size
        else:  # Each rank wastes less than a layer.
            assert sum(layers) + 3 * len(layers) > sum(0.95 * it.size - 184 for it in free)
    assert placed > 50


def test_a_model_that_does_not_fit_is_told_what_would():
    smaller = {
        f"{bits} bits": LLAMA._replace(layers=(436_224_000 * bits // 16,) * 32) for bits in (8, 4)
    }

    message = str(too_large(LLAMA, smaller, memories(4 * GB, 4 * GB)))

    assert "They take 15.0 GiB. It needs 15.7 GiB" in message
    assert "3.5 GiB on rank 0 (pc0, cuda:0), 3.5 GiB on rank 1" in message
    assert "It would fit with 4 bits." in message
    assert "add a machine" in str(too_large(LLAMA, smaller, memories(GB, GB)))
    assert "without `shares`" in str(too_large(LLAMA, smaller, memories(9 * GB, 20 * GB), [3, 1]))
