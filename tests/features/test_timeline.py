"""`%%distributed --show` on real ranks."""

import json

import pytest

from nbdist.pictures.svg import colour_of
from tests.support.pictures import drawn_values, elements, pictures, words

# Each case sets what a rank gives and takes, and calls one operation. The values are random, so
# only the real tensors can match the picture.
HARNESS = """
import json
def fresh(count=2): return torch.randint(1, 99, (count,))
def several(): return [fresh() for _ in range(world_size)]
def flat(tensors): return [str(v) for t in tensors for v in t.flatten().tolist()]
x, first = fresh(), rank == 0
gives, takes = {tensors}
before = flat(gives)
{call}
print(json.dumps([rank, before, flat(takes)]))
"""
CASES = {
    "all_reduce (SUM)": ("[x], [x]", "dist.all_reduce(x)"),
    "all_reduce (BXOR)": (
        "[x], [x]",
        "dist.all_reduce(x, dist.ReduceOp.BXOR, async_op=True).wait()",
    ),
    "all_reduce (MAX)": ("[[fresh(4)[::2]]] * 2", "dist.all_reduce(gives[0], dist.ReduceOp.MAX)"),
    "broadcast from rank 1": ("[] if first else [x], [x]", "dist.broadcast(x, 1)"),
    "reduce (SUM) to rank 0": ("[x], [x] if first else []", "dist.reduce(x, 0)"),
    "all_gather": ("[x], several()", "dist.all_gather(takes, x)"),
    "all_gather_into_tensor": ("[x], [fresh(4)]", "dist.all_gather_into_tensor(takes[0], x)"),
    "gather to rank 0": ("[x], several() if first else []", "dist.gather(x, takes or None, 0)"),
    "scatter from rank 0": ("several() if first else [], [x]", "dist.scatter(x, gives or None, 0)"),
    "reduce_scatter (SUM)": ("several(), [x]", "dist.reduce_scatter(x, gives)"),
    "reduce_scatter_tensor (SUM)": ("[fresh(4)], [x]", "dist.reduce_scatter_tensor(x, gives[0])"),
    "all_to_all": ("several(), several()", "dist.all_to_all(takes, gives)"),
    "all_to_all_single": (
        "[fresh(4)], [fresh(2 if first else 6)]",
        "dist.all_to_all_single(takes[0], gives[0], [1, 1] if first else [3, 3], [1, 3])",
    ),
    "send / recv": (
        "[x], [fresh()]",
        "sending = dist.isend(x, 1 - rank); dist.recv(takes[0]); sending.wait()",
    ),
}


def reported(cell):
    rows = (
        json.loads(line.split("] ", 1)[1])
        for line in cell.lines
        if "] [0, [" in line or "] [1, [" in line
    )
    return {rank: (before, after) for rank, before, after in rows}


@pytest.mark.parametrize("title", CASES)
def test_the_drawn_values_are_the_real_tensors(local, title):
    tensors, call = CASES[title]

    cell = local.on_ranks(HARNESS.format(tensors=tensors, call=call), "--show")

    (picture,) = pictures(cell)
    assert words(picture).startswith(f"{title} cell")
    assert drawn_values(picture) == reported(cell)


def test_remote_ranks_are_drawn_too_with_a_text_form(remote):
    cell = remote.on_ranks("dist.all_reduce(torch.tensor([0.5, 2.0]) * (rank + 1))", "--show")

    assert cell.lines[1:] == [
        "  rank 0  [0.5, 2]  ->  [1.5, 6]",
        "  rank 1  [1, 4]    ->  [1.5, 6]",
    ]
    assert "line 1 · float32[2] · 8 B" in cell.lines[0]


def test_values_keep_the_colour_of_the_rank_that_they_came_from(local):
    (picture,) = pictures(local.on_ranks("dist.broadcast(torch.ones(2), 1)", "--show"))

    assert {box.get("fill") for box in elements(picture, "rect")} == {colour_of(1), "none"}


def test_a_large_tensor_shows_its_shape_and_first_values(local):
    code = "dist.all_reduce(torch.arange(300_000).view(1000, 300))"

    (picture,) = pictures(local.on_ranks(code, "--show"))

    assert "int64[1000, 300] · 2.3 MiB" in words(picture)
    *values, dots = drawn_values(picture)[1][1]
    assert dots == "…" and values == [str(2 * index) for index in range(len(values))] != []


def test_a_long_loop_is_drawn_once(local):
    code = "for i in range(60): dist.all_reduce(torch.tensor([i + 1]))\ndist.barrier()"

    loop, barrier = pictures(local.on_ranks(code, "--show"))

    assert "the first of 60 calls" in words(loop)
    assert drawn_values(loop)[0] == (["1"], ["2"])
    assert words(barrier).startswith("barrier")


@pytest.mark.parametrize(
    ("tensor", "after"),
    [
        ("torch.tensor(1.5, dtype=torch.bfloat16)", ["3"]),
        ("torch.tensor([float('nan'), float('inf'), 1e-9])", ["nan", "inf", "2e-9"]),
        ("torch.tensor([True, False])", ["True", "False"]),
        ("torch.tensor([2**60 + 1])", [str(2**61 + 2)]),
        ("torch.zeros(0)", ["empty"]),
        ("torch.tensor([0, rank + 5]).to_sparse()", ["1", "5", "1", "6"]),
    ],
)
def test_unusual_tensors_are_drawn(local, tensor, after):
    (picture,) = pictures(local.on_ranks(f"dist.all_reduce({tensor})", "--show"))

    assert drawn_values(picture)[0][1] == after


def test_a_cell_without_communication_says_so(local):
    assert local.on_ranks("pass", "--show --ranks 1").text.startswith("Nothing to draw")


def test_a_mismatch_that_the_cell_caught_is_not_drawn_as_a_transfer(local):
    code = "try: dist.all_reduce(torch.ones(rank + 1))\nexcept RuntimeError: pass"

    cell = local.on_ranks(code, "--show")

    assert not pictures(cell) and "all_reduce (SUM) failed, at cell" in cell.text


def test_nothing_is_drawn_unless_asked_for(local):
    assert not pictures(local.on_ranks("dist.all_reduce(torch.ones(2))"))
