import random
import re

import pytest

from nbdist.output import logs
from nbdist.output.alignment import align
from nbdist.output.cell_output import CellOutput
from nbdist.output.tables import table
from nbdist.ranks import parse_ranks


def output_of(*texts, chunk=10**9):
    output = CellOutput(range(len(texts)), lambda rank: f"rank-{rank}.log")
    for rank, text in enumerate(texts):
        for start in range(0, len(text), chunk):
            with output.editing(rank) as transcript:
                transcript.write("stdout", text[start : start + chunk])
    return output


def printed(*ranks):
    """Each rank is a list of what it gives to `print`."""
    output = CellOutput(range(len(ranks)), str)
    for rank, texts in enumerate(ranks):
        with output.editing(rank) as transcript:
            for text in texts:
                transcript.write("stdout", f"{text}\n", [(0, len(text))])
    return output.text().splitlines()


def read_back(lines, size):
    found = (re.fullmatch(r"\[ranks? (.+?)\] ?(.*)", line) for line in lines)
    return [(parse_ranks(it[1], size), it[2]) for it in found]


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


def test_a_value_that_another_rank_has_elsewhere_stays_under_its_own_heading():
    ranks = ["weight", "1", "bias", "2"], ["weight", "2", "bias", "3"]

    assert printed(*ranks) == [f"[rank {n}] {line}" for n in (0, 1) for line in ranks[n]]


@pytest.mark.parametrize("values", [("5", "7", "5", "8"), ("7", "5", "8", "5"), "1223"])
def test_an_equal_value_is_not_taken_from_under_a_ranks_own_heading(values):
    ranks = [[f"loss of {n}", values[2 * n], f"score of {n}", values[2 * n + 1]] for n in (0, 1)]

    assert printed(*ranks) == [f"[rank {n}] {line}" for n in (0, 1) for line in ranks[n]]


def test_an_accuracy_that_another_rank_reaches_later_stays_under_its_epoch():
    ranks = [
        [line for e, a in enumerate(values) for line in (f"Epoch {e}", f"accuracy {a}")]
        for values in ((91, 94, 96, 97), (94, 96, 97, 98))
    ]

    assert printed(*ranks) == [
        line
        for e, a, b in ((0, 91, 94), (1, 94, 96), (2, 96, 97), (3, 97, 98))
        for line in (f"[ranks 0-1] Epoch {e}", f"[rank 0] accuracy {a}", f"[rank 1] accuracy {b}")
    ]


def test_numbers_of_any_width_or_form_keep_the_ranks_in_step():
    shown = printed(["rates", "[  1, 0.001]"] * 2, ["rates", "[-20, 1e-05]"] * 2)

    assert shown == ["[ranks 0-1] rates", "[rank 0] [  1, 0.001]", "[rank 1] [-20, 1e-05]"] * 2


def test_ranks_that_print_different_things_share_only_their_closing_lines():
    ranks = ["Epoch 1", "saved", "loss 3", "best 3"], ["Epoch 1", "loss 4", "best 3"]

    assert printed(*ranks) == [
        *(f"[rank {n}] {line}" for n in (0, 1) for line in ranks[n][:-1]),
        "[ranks 0-1] best 3",
    ]


def test_all_that_follows_each_ranks_own_first_line_is_shared():
    assert printed(["0", "3", "4"], ["1", "3", "4"]) == [
        "[rank 0] 0",
        "[rank 1] 1",
        "[ranks 0-1] 3",
        "[ranks 0-1] 4",
    ]


def training_logs(dice):
    """Few distinct values, so that they often coincide; and the ways in which ranks drift."""
    size, epochs = dice.randrange(2, 5), dice.randrange(1, 7)
    extra, missing, skipping, behind = (dice.choice([0, 0, 0.3]) for _ in range(4))
    names = dice.sample(["accuracy {}", "loss: 0.{}", "{}", "tensor({})"], dice.randrange(1, 4))
    opening, closing = (dice.choice([[], [line]]) for line in ("Loaded 60 rows", "Done"))
    logs = []
    for _ in range(size):
        log = [*opening]
        for epoch in range(epochs):
            if epoch and dice.random() < skipping:
                continue
            log.append(f"Epoch {epoch}")
            for name in names:
                log += ["Saved"] * (dice.random() < extra)
                log += [name.format(dice.randrange(3))] * (dice.random() >= missing)
        log += closing
        logs.append(log[: dice.randrange(len(log))] if dice.random() < behind else log)
    return logs


def under_headings(lines):
    """Each value with its ranks and the nearest heading above it, whoever printed that."""
    heading = None
    for ranks, line in lines:
        if line.startswith("Epoch"):
            heading = line
        elif line not in ("Loaded 60 rows", "Done"):
            yield ranks, heading, line


@pytest.mark.parametrize("seed", range(5))
def test_no_value_in_a_training_log_stands_under_another_heading(seed):
    dice = random.Random(seed)
    for _ in range(400):
        ranks = training_logs(dice)

        shown = read_back(printed(*ranks), len(ranks))

        for rank, log in enumerate(ranks):
            assert [line for who, line in shown if rank in who] == log
            own = [it[1:] for it in under_headings(([rank], line) for line in log)]
            assert [it[1:] for it in under_headings(shown) if rank in it[0]] == own, ranks


def test_a_terminal_shares_no_line_that_one_rank_prints_an_epoch_later():
    output, seen = output_of("Epoch 0\n91\nEpoch 1\n", "Epoch 0\n"), {}
    output.take_new(seen, unfinished_too=False)

    for rank in (0, 1):
        with output.editing(rank) as transcript:
            transcript.write("stdout", "94\n")

    assert output.take_new(seen, unfinished_too=False) == "[rank 1] 94\n[rank 0] 94"


def test_tracebacks_that_end_alike_stay_whole():
    ranks = [["Traceback (most recent call last):", f"  line {n}", "KeyError"] for n in (0, 1)]

    assert printed(*ranks) == [f"[rank {n}] {line}" for n in (0, 1) for line in ranks[n]]


@pytest.mark.parametrize("seed", range(20))
def test_each_ranks_text_reads_back_in_order_and_no_table_is_split(seed):
    dice = random.Random(seed)
    words = ["a", "b", "c:", "1", "2", "", "<x y\n0 1\nend>", "<x y\n0 2\nend>", "<x\n\nend>"]
    for _ in range(30):
        common = dice.choices(words, k=dice.randrange(10))
        ranks = [
            [it if dice.random() < 0.8 else dice.choice(words) for it in common]
            + dice.choices(words, k=dice.randrange(2))
            for _ in range(dice.randrange(2, 6))
        ]
        for texts in ranks:
            if texts and dice.random() < 0.3:
                del texts[dice.randrange(len(texts))]

        shown = read_back(printed(*ranks), len(ranks))

        for rank, texts in enumerate(ranks):
            own = [line for who, line in shown if rank in who]
            assert own == [line for text in texts for line in text.split("\n")]
        for at, (who, line) in enumerate(shown):
            if line.startswith("<"):
                assert [(it, text[-1:] == ">") for it, text in shown[at + 1 : at + 3]] == [
                    (who, False),
                    (who, True),
                ]
        if all(texts == ranks[0] for texts in ranks):
            assert all(len(who) == len(ranks) for who, _ in shown)


@pytest.mark.parametrize("seed", range(30))
def test_merging_keeps_every_line_of_every_rank_in_its_order(seed):
    dice = random.Random(seed)
    sequences = {rank: dice.choices("aAbB", k=dice.randrange(12)) for rank in range(5)}

    aligned = align(sequences, str.lower)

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
