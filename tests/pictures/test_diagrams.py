"""Diagrams of made-up timelines: many ranks, many operations and odd text."""

import pytest
from msgspec.structs import replace

from nbdist.pictures.diagram import draw_cell
from nbdist.pictures.scenes import scenes_of
from tests.support.pictures import (
    HOSTILE,
    SVG,
    drawn_values,
    hosts,
    operation,
    sample,
    timeline_of,
    words,
)


def gather(size, root):
    everyones = tuple(sample(100 + rank) for rank in range(size))
    return {
        rank: timeline_of(
            operation(
                "gather",
                range(size),
                root=root,
                before=(everyones[rank],),
                after=everyones if rank == root else (),
            )
        )
        for rank in range(size)
    }


@pytest.mark.parametrize("size", [16, 64])
def test_many_ranks_are_summarised_around_the_root(size):
    (bundle,) = draw_cell(gather(size, root=9), hosts(size))

    values = drawn_values(bundle.data[SVG])
    assert list(values) == [0, 1, 2, 9, size - 1]
    assert values[9] == (["109"], ["100", "101", "102", "109", str(99 + size)])
    assert "6 more ranks" in words(bundle.data[SVG]) and "… ranks 3-8" in bundle.text


def test_arrows_lead_from_each_giver_to_each_taker():
    (scene,) = scenes_of(gather(3, root=1))

    assert scene.arrows == [(0, 1), (1, 1), (2, 1)]


def test_a_subgroup_is_drawn_with_its_ranks_own_numbers():
    parts = sample(5), sample(7)
    timelines = {
        rank: timeline_of(operation("all_gather", (1, 3), before=(part,), after=parts))
        for rank, part in zip((1, 3), parts, strict=True)
    }

    (bundle,) = draw_cell(timelines, hosts(4))

    assert "group of ranks 1,3" in bundle.text
    assert "from 1 5 from 3 7" in words(bundle.data[SVG])


def test_a_recv_whose_send_was_in_an_earlier_cell_invents_no_values():
    timelines = {1: timeline_of(operation("recv", (0, 1), after=(sample(4),)))}

    (bundle,) = draw_cell(timelines, hosts(2))

    assert drawn_values(bundle.data[SVG]) == {0: (["8 B"], []), 1: ([], ["4"])}


def test_what_is_left_out_is_counted():
    calls = (operation("barrier", [0], key=str(n), where=f"line {n}", called=n) for n in range(20))

    *drawn, note = draw_cell({0: replace(timeline_of(*calls), count=5000)}, hosts(1))

    assert len(drawn) == 12
    assert "Not drawn: 8 later calls (barrier)" in note.text and "5,000" in note.text


def test_host_and_file_names_stay_text():
    timelines = {rank: timeline_of(operation("barrier", where=HOSTILE)) for rank in (0, 1)}

    (bundle,) = draw_cell(timelines, {0: "<b>&amp;", 1: HOSTILE})

    assert '<script>alert("&")</script>' in words(bundle.data[SVG])
    assert "<b>&amp;" in words(bundle.data[SVG])
    assert "\x1b" not in bundle.text
