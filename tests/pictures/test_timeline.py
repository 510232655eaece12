import json
import re
from collections import defaultdict
from itertools import pairwise

import pytest
from msgspec.structs import replace

from nbdist.features.timeline.verdict import verdict
from nbdist.pictures.timeline import draw_timeline, stretches, totals
from nbdist.pictures.trace import chrome_trace
from tests.support.pictures import (
    HOSTILE,
    SVG,
    hosts,
    lockstep,
    operation,
    pictures,
    timeline_of,
    words,
)
from tests.support.workers import init_line, joined

STRAGGLING = (
    "import time\nfor _ in range(3):\n    time.sleep(0.3 * (rank == {}))\n    dist.barrier()"
)


@pytest.mark.parametrize(("cluster", "straggler"), [("local", 0), ("remote", 1)])
def test_a_planted_straggler_is_named(request, cluster, straggler):
    notebook = request.getfixturevalue(cluster)
    notebook.on_ranks(STRAGGLING.format(straggler))

    cell = notebook.run("%dist_timeline")

    sentence = rf"Rank {straggler} \(.*\) is the straggler"
    assert re.search(sentence, cell.text) and re.search(sentence, words(*pictures(cell)))


def test_a_late_sender_is_the_straggler(local):
    local.on_ranks(
        "import time\nx = torch.ones(1)\n"
        "if rank: time.sleep(0.6); dist.send(x, 0)\nelse: dist.recv(x, 1)"
    )

    assert re.search(r"Rank 1 \(.*\) is the straggler", local.run("%dist_timeline").text)


def test_the_saved_trace_has_a_version_and_every_operation(local):
    local.on_ranks("for _ in range(3): dist.all_reduce(torch.ones(4))")

    local.run('%dist_timeline --save "a trace.json"')

    trace = json.loads((local.folder / "a trace.json").read_text(encoding="utf-8"))
    calls = [it for it in trace["traceEvents"] if it.get("cat") == "operation"]
    assert (trace["otherData"]["format"], trace["otherData"]["version"]) == ("nbdist-timeline", 1)
    assert [(it["pid"], it["name"], it["args"]["bytes"]) for it in calls] == [
        (rank, "all_reduce", 16) for rank in (0, 1) for _ in range(3)
    ]


def test_a_trace_that_cannot_be_written_gets_one_sentence(local):
    local.on_ranks("pass")

    assert "Cannot write no/such.json" in local.fail(
        "%dist_timeline --save no/such.json", "NbdistError"
    )


def test_a_failed_cell_has_a_timeline(local):
    local.fail("%%distributed\ndist.all_reduce(torch.ones(rank + 1))")

    assert re.match(r"Cell \d+: .*, 1 operation\n", local.run("%dist_timeline").text)


def test_a_running_cell_is_shown_so_far(local):
    cell = local.begin("%%distributed --background\nimport time\ntime.sleep(120)").wait()
    try:
        local.pump_until(lambda: ", so far" in local.begin("%dist_timeline").wait().text, "lanes")
    finally:
        local.run("%dist_interrupt")

    assert cell.error is None


@pytest.mark.slow
def test_clocks_are_aligned_and_a_restarted_rank_is_left_out(notebook, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nreal = time.time\ntime.time = lambda: real() + 3600\n"
    )
    ahead = {"arguments": ["--procs", "1"], "env": {"PYTHONPATH": str(tmp_path)}}
    with joined(notebook, init_line(1, "-n 1 --device cpu"), tmp_path, ahead):
        assert "No cell has run" in notebook.fail("%dist_timeline", "NbdistError")
        clocks = notebook.on_ranks("import time; dist.barrier(); print(time.time())")
        notebook.run("%dist_timeline --save trace.json")
        notebook.run("%dist_restart --ranks 0")
        after_restart = notebook.run("%dist_timeline").text

    here, there = (float(line.split()[-1]) for line in sorted(clocks.lines))
    events = json.loads((notebook.folder / "trace.json").read_text())["traceEvents"]
    first, second = (it["ts"] + it["dur"] for it in events if it["name"] == "barrier")
    assert there - here > 3500 and abs(first - second) < 10e6
    assert "No record from rank 0" in after_restart


@pytest.mark.parametrize(
    ("timelines", "expected"),
    [
        (lockstep([[0.1] * 9 + [0.4] + [0.1] * 6] * 5), "Rank 9 (pc9) is the straggler"),
        (lockstep([[0.1, 0.4, 0.1, 0.1], [0.1, 0.1, 0.4, 0.1]]), "Ranks 1-2 (pc1, pc2) are"),
        (lockstep([[0.1, 0.4], [0.4, 0.1]] * 4), "The ranks take turns being late"),
        (lockstep([[0.1, 0.11]] * 5, transfer=0.5), "of about 1 MiB, so send less"),
        (lockstep([[0.1, 0.4]] * 5, transfer=0.6), "others also waited up to 1.5 s for rank 1"),
        (lockstep([[1e-4, 1e-4]] * 500, nbytes=4), "so make fewer, larger calls"),
        (lockstep([[1, 1.01]] * 5), "Nothing holds the ranks up"),
        (lockstep([[0.1, 0.4]] * 100, listed=10), "others waited up to 30 s for it, 75%"),
        ({0: timeline_of(), 1: timeline_of()}, "No rank communicated"),
    ],
)
def test_the_sentence_says_what_held_the_cell_up(timelines, expected):
    assert expected in verdict(timelines, hosts(16))


def test_being_late_for_an_async_call_that_blocked_nobody_is_no_fault():
    early, late = (
        operation(asynchronous=True, called=at, matched=0.9, done=0.9) for at in (0, 0.9)
    )

    sentence = verdict({0: timeline_of(early), 1: timeline_of(late)}, hosts(2))

    assert sentence.startswith("Nothing holds the ranks up")


@pytest.mark.parametrize("listed", [100, 10])
def test_a_lane_adds_up_to_its_totals(listed):
    timeline = lockstep([[0.1, 0.3]] * 100, transfer=0.05, listed=listed)[0]

    drawn = defaultdict(float)
    for stretch in stretches(timeline):
        drawn[stretch.state] += (stretch.end - stretch.start) * stretch.share

    assert drawn == pytest.approx(totals(timeline))
    assert drawn == pytest.approx({"computing": 10, "waiting": 20, "transferring": 5})


def test_a_long_cell_makes_a_small_picture_and_keeps_names_as_text():
    timelines = lockstep([[0.1, 0.4, 0.1, 0.1]] * 2500)

    names = hosts(4, HOSTILE)
    svg = draw_timeline(timelines, names, "Cell 1", verdict(timelines, names)).data[SVG]

    assert len(svg) < 30_000
    assert '<script>alert("&")' in words(svg) and "lanes show averages" in words(svg)


def test_overlapping_operations_get_tracks_of_their_own():
    calls = [operation(key=str(at), called=at / 10, done=at / 10 + 0.25) for at in range(6)]

    events = chrome_trace({0: replace(timeline_of(*calls), ended=2)}, hosts(1), 1)["traceEvents"]

    tracks = defaultdict(list)
    for event in events:
        if event.get("cat") == "operation":
            tracks[event["tid"]].append((event["ts"], event["ts"] + event["dur"]))
    assert len(tracks) == 3
    assert all(a[1] <= b[0] for track in tracks.values() for a, b in pairwise(track))
