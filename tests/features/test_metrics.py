"""`nbdist.log`."""

import math
import subprocess
import sys
from concurrent.futures import Future

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbdist.features.metrics.on_rank import MAX_NAMES, MAX_SPANS, MetricsLog, Series
from nbdist.features.metrics.picture import draw_metrics
from nbdist.pictures.svg import colour_of
from tests.support.pictures import HOSTILE, SVG, elements, pictures, words


def curve_of(values, steps=None):
    series = Series()
    for index, value in enumerate(values):
        series.add(value, steps and steps[index])
    return series.curve


def test_the_saved_plot_has_a_line_for_each_rank_and_the_last_value(remote):
    cell = remote.on_ranks(
        "import nbdist, numpy\nfor i in range(50):\n"
        "    loss = torch.tensor([100.0 * rank + i], requires_grad=True)\n"
        "    nbdist.log(loss=loss, rate=numpy.float32(0.5), step=torch.tensor(10 * i))"
    )

    (picture,) = pictures(cell)
    strokes = [path.get("stroke") for path in elements(picture, "path")]
    assert [strokes.count(colour_of(rank)) for rank in (0, 1)] == [2, 2]
    assert cell.lines == [
        "loss",
        "  rank 0: 0 -> 49 (50 values, to step 490)",
        "  rank 1: 100 -> 149 (50 values, to step 490)",
        "rate",
        "  ranks 0-1: 0.5 -> 0.5 (50 values, to step 490)",
    ]


def test_the_plot_shows_while_the_cell_runs_and_outlasts_stop(local):
    cell = local.begin("%%distributed\nimport nbdist, time\nnbdist.log(loss=3)\ntime.sleep(120)")
    try:
        cell.wait_for_text("ranks 0-1: 3 -> 3")
        was_running = not cell.done
    finally:
        cell.stop()

    assert was_running and len(pictures(cell)) == 1


def test_a_flood_of_values_makes_one_small_picture(local):
    cell = local.on_ranks("import nbdist\nfor i in range(50_000): nbdist.log(n=i)", "--ranks 0")

    assert "50,000 values" in cell.text and len(*pictures(cell)) < 15_000
    assert cell.messages < 500


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("loss=torch.ones(2, 3)", "loss has shape [2, 3], but must be one number"),
        ("loss='0.5'", "loss is a str"),
        ("loss=1, step=float('nan')", "step is nan"),
    ],
)
def test_what_is_not_a_number_is_refused_by_name(local, call, complaint):
    said = local.fail(f"%%distributed --ranks 1\nimport nbdist\nnbdist.log({call})")

    assert complaint in said and "rank 1" in said


def test_outside_a_rank_it_does_nothing_and_needs_no_torch():
    code = "import sys, nbdist; nbdist.log(loss=1, step=2); print('torch' in sys.modules)"

    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert (ran.stdout.strip(), ran.stderr) == ("False", "")


def test_a_long_curve_stays_small_and_keeps_its_mean_and_its_spike():
    values = [1000.0 if index == 12_345 else 1.0 for index in range(30_000)]

    curve = curve_of(values)

    assert len(curve.spans) <= MAX_SPANS and len(msgspec.msgpack.encode(curve)) < 9000
    assert sum(it.mean * it.count for it in curve.spans) == pytest.approx(sum(values))
    (spike,) = (span for span in curve.spans if span.high == 1000)
    assert abs(spike.step - 12_345) <= spike.count


class SleepingNotebook:
    def __init__(self):
        self.sent = []

    def call(self, message):
        self.sent.append(msgspec.to_builtins(message))
        self.answer = Future()
        return self.answer


def test_nothing_piles_up_while_the_notebook_is_away():
    link = SleepingNotebook()
    logbook = MetricsLog(link, lambda: 1)

    for value in range(100):
        logbook.add({"loss": value}, None)
        logbook.offer()
    link.answer.set_result(None)
    logbook.offer()

    assert [message["curves"]["loss"]["count"] for message in link.sent] == [1, 100]


def test_endless_new_names_are_left_out_with_one_warning(capsys):
    link = SleepingNotebook()
    logbook = MetricsLog(link, lambda: 1)

    for index in range(100):
        logbook.add({f"layer{index}": 1}, None)
    logbook.flush()

    assert len(link.sent[0]["curves"]) == MAX_NAMES
    assert capsys.readouterr().err.count("left out") == 1


def test_a_loss_that_became_nan_is_pointed_out():
    bundle = draw_metrics({"loss": {0: curve_of([2, 1, 1]), 1: curve_of([2, math.nan, math.inf])}})

    for form in (bundle.text, words(bundle.data[SVG])):
        assert "loss was NaN or infinite on rank 1, first at step 1" in form


def test_a_name_stays_text():
    bundle = draw_metrics({HOSTILE: {0: curve_of([math.nan])}})

    assert '<script>alert("&")</script>' in words(bundle.data[SVG])


@settings(deadline=None, max_examples=150)
@given(st.lists(st.tuples(st.floats(), st.floats(-1e18, 1e18)), min_size=1, max_size=5))
def test_any_numbers_can_be_plotted(points):
    values, steps = zip(*points, strict=True)

    svg = draw_metrics({"x": {0: curve_of(values, steps)}}).data[SVG]

    outlines = "".join(path.get("d") for path in elements(svg, "path"))
    assert "nan" not in outlines and "inf" not in outlines
