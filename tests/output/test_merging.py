import random

import pytest

from nbdist.output import logs
from nbdist.output.cell_output import CellOutput
from nbdist.output.merge import align
from nbdist.output.tables import table


def output_of(*texts, chunk=10**9):
    output = CellOutput(range(len(texts)), lambda rank: f"rank-{rank}.log")
    for rank, text in enumerate(texts):
        for start in range(0, len(text), chunk):
            with output.editing(rank) as transcript:
                transcript.write("stdout", text[start : start + chunk])
    return output


def test_equal_lines_are_shown_once_even_between_different_ones():
    output = output_of("start\nepoch 1\nepoch 2\nend\n", "start\nend\n", "start\nend\n")

    assert output.text().splitlines() == [
        "[ranks 0-2] start",
        "[rank 0] epoch 1",
        "[rank 0] epoch 2",
        "[ranks 0-2] end",
    ]


def test_a_printed_matrix_is_not_merged_row_by_row():
    output = output_of("tensor([[1],\n        [2]])\n", "tensor([[1],\n        [3]])\n")

    assert [line[:8] for line in output.text().splitlines()] == ["[rank 0]"] * 2 + ["[rank 1]"] * 2


@pytest.mark.parametrize("seed", range(30))
def test_merging_keeps_every_line_of_every_rank_in_its_order(seed):
    dice = random.Random(seed)
    sequences = {rank: dice.choices("abcd", k=dice.randrange(12)) for rank in range(5)}

    aligned = align(sequences)

    for rank, sequence in sequences.items():
        assert [item for ranks, item in aligned if rank in ranks] == sequence


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("\r 1%\r50%\r99%\n", "99%"),
        ("windows\r\nlines\r\n", "windows\nlines"),
        ("ab\bc", "ac"),
        ("long text\r\x1b[Kok", "ok"),
        ("\router 0\n\rinner 0\x1b[A\n\rinner 1\x1b[A\router 1", "outer 1\ninner 1"),
    ],
)
def test_a_terminals_cursor_moves_are_obeyed(written, shown):
    assert output_of(written).text_of(0) == shown


@pytest.mark.parametrize("chunk", [999, 65536])
def test_a_flood_keeps_its_beginning_and_end_and_counts_the_rest(chunk):
    lines = output_of("".join(f"{n}\n" for n in range(50_000)), chunk=chunk).text().splitlines()

    assert lines[:1000] == [f"[rank 0] {n}" for n in range(1000)]
    assert lines[1000] == "[rank 0] … 48,000 lines cut here; the full log is rank-0.log"
    assert lines[1001:] == [f"[rank 0] {n}" for n in range(49_000, 50_000)]


def test_one_endless_line_is_bounded_too():
    assert len(output_of("." * 5_000_000, chunk=50_000).text()) < 300_000


def test_a_terminal_gets_each_line_once_and_only_when_it_is_whole():
    output, seen = output_of("one\ntw"), {}

    first = output.take_new(seen, unfinished_too=False)
    with output.editing(0) as transcript:
        transcript.write("stdout", "o\n")

    assert (first, output.take_new(seen, unfinished_too=True)) == ("[rank 0] one", "[rank 0] two")


def test_a_host_name_stays_text_in_a_table():
    html = table(["host"], [["<script>alert(1)</script>"]], "<b>").data["text/html"]

    assert "<script>" not in html
    assert "<b>" not in html
    assert "&lt;script&gt;" in html


def test_a_ranks_log_is_bounded_and_keeps_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "_FILE_BYTES", 1000)
    rank_logs = logs.RankLogs(tmp_path)

    for number in range(5000):
        rank_logs.write(0, 1, f"{number}\n")
    rank_logs.flush()

    kept = "".join(path.read_text() for path in tmp_path.glob("*/*"))
    assert "4999\n" in kept
    assert len(kept) < 3000
