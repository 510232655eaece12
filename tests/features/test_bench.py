import re

import pytest

from nbdist.features.bench.messages import PairSpeed, Timing
from nbdist.features.bench.picture import all_reduce_seconds, draw_bench
from nbdist.notebook.magics.measuring import parameter_count
from tests.support.pictures import HOSTILE, hosts, pictures, words
from tests.support.workers import SUM

TIMINGS = [Timing(1000, 0.002), Timing(1_001_000, 0.102)]


def test_the_benchmark_shows_the_link_a_plot_and_an_estimate(local):
    local.on_ranks("kept, dist = dist, 'a variable of the same name'")
    try:
        cell = local.run("%dist_bench --params 25M")
    finally:
        local.on_ranks("dist = kept")

    assert re.search(r"rank 0 \(.*\) +rank 1 \(.*\) +[\d.]+ \w+ +[\d.]+ \w+/s", cell.text)
    assert "all_reduce on 2 ranks, over gloo" in words(*pictures(cell))
    assert re.search(r"25,000,000 +95.4 MiB", cell.text)


def test_stop_ends_the_benchmark_and_leaves_the_group_whole(remote):
    cell = remote.begin("%dist_bench")
    cell.wait_for_text("Measuring")

    cell.stop()
    remote.begin("%dist_wait").wait()

    assert "did not finish" in cell.text
    assert remote.on_ranks(SUM).text == "[ranks 0-1] 3"


@pytest.mark.parametrize(("nbytes", "seconds"), [(4, 0.002), (501_000, 0.052), (10_010_000, 1.02)])
def test_a_step_is_estimated_from_the_nearest_sizes(nbytes, seconds):
    assert all_reduce_seconds(TIMINGS, nbytes) == pytest.approx(seconds)


def test_many_machines_show_their_slowest_pairs_with_names_as_text():
    pairs = [PairSpeed((a, b), 0.001, 1e6 * (50 - a - b)) for b in range(16) for a in range(b)]

    links, _, _ = draw_bench(pairs, TIMINGS, hosts(16, HOSTILE), "gloo")

    assert re.match(r"rank 14 .* rank 15 .*168 Mbit/s", links.text.splitlines()[1])
    assert "The slowest 15 of 120 pairs" in links.text
    assert "<script>" not in links.data["text/html"]


def test_a_model_size_may_be_written_as_people_say_it():
    sizes = ["85000", "85,000", "85k", "1.5B", "25m", "2e6"]

    assert list(map(parameter_count, sizes)) == [85_000] * 3 + [1.5e9, 25e6, 2e6]


@pytest.mark.parametrize("size", ["0", "many", "1.2.3M"])
def test_a_wrong_model_size_gets_one_sentence(local, size):
    assert "is not a count such as" in local.fail(f"%dist_bench --params {size}", "NbdistError")


def test_the_estimate_says_when_one_machine_is_faster_and_what_to_do():
    *_, models = draw_bench([], TIMINGS, hosts(3), "gloo", parameters=2_502_500)

    assert re.search(r"1.02 s .* 510 ms$", models.text.splitlines()[1].strip())
    assert "alone is faster" in models.text and "nbdist.together" in models.text
