"""`nbdist.together` on real ranks."""

import re

import psutil
import pytest
import torch

import nbdist
from tests.support.together import (
    LOOP,
    assert_each_item_once,
    assert_equal_and_trained,
    on_each,
    prepare,
)

slow = pytest.mark.slow
STREAM = """
class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count, shuffle=torch.randperm):
        self.count, self.shuffle = count, shuffle
    def __iter__(self):
        return (data[at % 240] for at in self.shuffle(self.count))
"""


@pytest.fixture
def pair(local):
    return prepare(local)


@pytest.mark.parametrize("cluster", ["local", "remote"])
def test_a_pass_takes_each_batch_once_and_ends_with_equal_models(cluster, request):
    notebook = prepare(request.getfixturevalue(cluster))

    cell = notebook.on_ranks(
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(\n"
        "    optimizer, 0.002, total_steps=120)\n"
        "for epoch in range(2):\n"
        "    for batch in nbdist.together(loader, model, optimizer, scheduler):\n"
        "        train(*batch); scheduler.step()"
    )

    line = r"\[ranks 0-1\] 60 batches in .*: rank 0 took \d+, rank 1 took \d+\. Waiting: \d+%\."
    assert len(re.findall(line, cell.text)) == 2, cell.text
    assert not re.search("merged|schedule|learning rate|stepped", cell.text), cell.text
    assert_each_item_once(notebook, passes=2)
    assert_equal_and_trained(notebook)
    assert on_each(notebook, "scheduler.last_epoch") == [120, 120]
    assert notebook.on_ranks("len(nbdist.together(loader, model, optimizer))").text.endswith(" 60")


def test_a_stream_that_shuffles_gives_each_item_once_and_more_to_the_faster_rank(pair):
    cell = pair.on_ranks(
        f"{STREAM}loader = DataLoader(Stream(240), 4)\n"
        f"for epoch in range(2):\n  {LOOP}    time.sleep(0.05 * rank)"
    )

    assert cell.text.count("[ranks 0-1] 60 batches in") == 2, cell.text
    assert_each_item_once(pair, passes=2)
    assert_equal_and_trained(pair)
    fast, slower = on_each(pair, "len(seen)")
    assert fast > slower > 0


def test_an_endless_stream_ends_at_break_and_streams_of_two_lengths_are_named(pair):
    endless = "loader = DataLoader(Stream(10**12, range), 4)"
    cell = pair.on_ranks(f"{STREAM}{endless}\n{LOOP}    if len(seen) == 100: break")
    assert re.search(r"\] \d+ batches in .* ended early", cell.text), cell.text

    unequal = "loader = DataLoader(Stream(80 + 4 * rank, range), 4)"
    assert "ends after 20 batches" in pair.fail(f"%%distributed\n{unequal}\n{LOOP}")
    assert len(set(on_each(pair, "fingerprint()"))) == 1


def test_a_stuck_rank_loses_its_batches_to_the_free_one(pair):
    pair.on_ranks(
        "import pathlib\nflag = pathlib.Path('nearly done'); flag.unlink(missing_ok=True)\n"
        f"dist.barrier()\n{LOOP}"
        "    if len(seen) == 59 * 4: flag.touch()\n"
        "    while rank and not flag.exists(): time.sleep(0.01)\n"
        "    if rank: break"
    )

    assert on_each(pair, "len(seen) // 4")[0] >= 59


_LAST_TO_CLOSE = """
from unittest.mock import patch
from nbdist.features.together import one_pass

class Dawdling(one_pass.Pass):
    def _exchange(self, is_last, starts):
        super()._exchange(is_last, starts)
        it = self._merger
        has_sent_all = it._last_rounds + len(it._deltas[rank]) == len(it.fragments)
        while rank == 0 and has_sent_all and not self._peers.closing():
            time.sleep(0.01)

model = nn.Linear(100, 100, bias=False)
nn.init.zeros_(model.weight).grad = -torch.ones(100, 100)
optimizer = torch.optim.SGD(model.parameters(), 1)
with (
    patch("nbdist.features.together.on_rank.Pass", Dawdling),
    patch.multiple(one_pass, _EXCHANGE_SHARE=0, _MOVES_PER_TURN=1),
):
    for _ in nbdist.together(DataLoader(range(2)), model, optimizer):
        optimizer.step()
"""


def test_the_last_rank_to_close_still_takes_the_last_fragments(pair):
    pair.on_ranks(_LAST_TO_CLOSE)

    extremes = on_each(pair, "[it.item() for it in model.weight.aminmax()]")
    assert extremes == [pytest.approx([1, 1])] * 2


@slow
def test_loader_workers_collation_accumulation_autocast_and_a_scaler(pair):
    pair.on_ranks(
        "model[0].bias.requires_grad_(False).zero_()\n"
        "loader = DataLoader(data, 4, True, num_workers=1, persistent_workers=True,\n"
        "    collate_fn=lambda items: [*map(torch.stack, zip(*items)), os.getpid()])\n"
        "optimizer, scaler = torch.optim.Adam(model.parameters(), 0.003), torch.GradScaler('cpu')\n"
        "makers = set()\n"
        "for epoch in range(3):\n"
        "  for i, (x, y, index, pid) in enumerate(nbdist.together(loader, model, optimizer)):\n"
        "    with torch.autocast('cpu'): loss = loss_on(x, y)\n"
        "    scaler.scale(loss * (float('inf') if (rank, i) == (1, 2) else 1)).backward()\n"
        "    if i % 2: scaler.step(optimizer); scaler.update(); optimizer.zero_grad()\n"
        "    seen += index.tolist(); makers.add(pid); time.sleep(0.02 * rank)\n"
        "del loader"
    )

    assert_each_item_once(pair, passes=3)
    assert_equal_and_trained(pair)
    assert on_each(pair, "len(makers - {os.getpid()})") == [1, 1]
    assert on_each(pair, "model[0].bias.any().item()") == [False, False]


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("model = nn.parallel.DistributedDataParallel(model)", "model = model.module"),
        (f"{STREAM}loader = DataLoader(Stream(240 - rank), 4)", "begin with other batches"),
        ("loader = DataLoader(data, sampler=torch.utils.data.DistributedSampler(data))", "hide"),
        ("optimizer.add_param_group({'params': nn.Parameter(torch.ones(1))})", "trains others"),
        ("loader = DataLoader(data, 4 + rank)", r"60 batches, where rank 1 .* 48 batches"),
        ("inputs += rank; data.tensors[1].add_(9 * rank)", "items differ"),
        ("loader = DataLoader(torch.utils.data.random_split(data, [200, 40])[0])", "fixed seed"),
        ("model.append(nn.Linear(2, 2 + rank))", r"3.weight, float32\[2, 2\], where rank 1"),
        ("model[0].requires_grad_(False)", "frozen weights differ"),
        ("if rank: 1 / 0", "ZeroDivisionError"),
        ("if rank: dist.barrier()", "wait for each other"),
    ],
)
def test_a_mistake_is_named_before_any_step(pair, mistake, words):
    assert re.search(words, pair.fail(f"%%distributed\n{mistake}\n{LOOP}"))
    assert on_each(pair, "seen") == [[], []]


def test_a_nan_is_named_and_does_not_spread(pair):
    text = pair.fail(
        f"%%distributed\n{LOOP}    if rank: model[2].weight.data[0, 0] = float('nan')\n"
        "    if rank: train(*batch)\n"
        "    time.sleep(0.05 * (not rank))"
    )

    assert re.search(r"a NaN or an infinity is in `\S+` on rank 1 .*last finite weights", text)
    pair.on_ranks(f"for epoch in range(2):\n  {LOOP}")
    assert_equal_and_trained(pair)


def test_break_on_one_rank_ends_the_pass_with_equal_weights(pair):
    cell = pair.on_ranks(f"{LOOP}    if rank: break\n    time.sleep(0.2)")

    assert re.search(r"\d+ of 60 batches .* ended early on rank 1", cell.text)
    assert len(set(on_each(pair, "fingerprint()"))) == 1


def test_an_error_in_the_loop_or_the_loader_leaves_equal_weights(pair):
    text = pair.fail(f"%%distributed\nwhile True:\n  {LOOP}    if rank: 1 / 0")
    assert "ZeroDivisionError" in text and len(set(on_each(pair, "fingerprint()"))) == 1

    pair.on_ranks("if rank: loader.collate_fn = lambda items: {}['lost']")
    text = pair.fail(f"%%distributed\nwhile True:\n  {LOOP}")
    assert "KeyError" in text and len(set(on_each(pair, "fingerprint()"))) == 1


def test_stop_leaves_models_that_train_on(pair):
    cell = pair.begin(f"%%distributed\nwhile True:\n  {LOOP}")
    cell.wait_for_text("60 batches in")

    assert "stopped" in cell.stop().settle()

    pair.on_ranks(LOOP)
    assert_equal_and_trained(pair)


def test_an_iterator_that_is_left_open_ends_with_its_cell(pair):
    pair.on_ranks("batches = iter(nbdist.together(loader, model, optimizer)); next(batches, 0);")

    assert len(set(on_each(pair, "fingerprint()"))) == 1


def test_a_fresh_model_is_filled_from_the_trained_one_even_on_rank_0(pair):
    pair.on_ranks(LOOP)
    trained = on_each(pair, "fingerprint()")
    prepare(pair, "--ranks 0")

    cell = pair.on_ranks("for _ in nbdist.together(DataLoader([]), model, optimizer): pass")

    assert "[rank 0] Took the trained model from rank 1" in cell.text
    assert on_each(pair, "fingerprint()") == trained
    assert on_each(pair, "len(optimizer.state)") == [6, 6]


def test_alone_it_is_the_plain_loop(pair):
    loader = torch.utils.data.DataLoader(range(3))
    assert nbdist.together(loader, None, None) is loader

    assert pair.on_ranks(LOOP, "--ranks 1").text == ""
    assert pair.on_ranks(LOOP, "--solo").text == ""
    assert on_each(pair, "len(seen)") == [240, 480]


@slow
@pytest.mark.parametrize("free", ["8 << 30", "1000"])
def test_on_simulated_cards_the_state_lives_where_there_is_room(two_cards, free):
    prepare(two_cards, norm="nn.Identity()").on_ranks(
        "from unittest.mock import patch\n"
        f"with patch('torch.cuda.mem_get_info', lambda card: ({free}, 0)):\n"
        f" for epoch in range(2):\n  {LOOP}"
    )

    assert_each_item_once(two_cards, passes=2)
    assert_equal_and_trained(two_cards)


@slow
def test_a_card_trains_beside_a_processor(one_card):
    prepare(one_card, norm="nn.Identity()").on_ranks(
        f"card = device\nif rank: device = 'cpu'; model.cpu()\nfor epoch in range(2):\n  {LOOP}"
    )

    assert_equal_and_trained(one_card)
    one_card.on_ranks("device = card")


@slow
def test_ranks_that_die_or_fall_silent_are_left_behind(notebook):
    notebook.run("%dist_init -n 3 --device cpu --backend zmq")
    prepare(notebook).on_ranks(
        "from nbdist.group.channels import Channel\n"
        "plain_send = Channel.send\n"
        "def last_delta_reaches_one(self, ranks, data):\n"
        "    if b'together.delta' in data[:40] and len(seen) > 20:\n"
        "        plain_send(self, [1], data); time.sleep(0.3); os._exit(7)\n"
        "    plain_send(self, ranks, data)\n"
        "if rank == 0: Channel.send = last_delta_reaches_one"
    )

    cell = notebook.on_ranks(
        f"saved = []\nfor epoch in range(2):\n  {LOOP}    time.sleep(0.03)\n"
        "  if nbdist.leads(): nbdist.save(epoch, 'epoch.pt'); saved.append(epoch)"
    )

    assert on_each(notebook, "saved", (1, 2)) == [[0, 1], []]
    assert torch.load(notebook.folder / "epoch.pt") == 1
    assert re.search(r"`if rank == 0` have stopped.*nbdist.leads\(\).* on rank 1", cell.text)
    assert re.search(r"\[ranks 1-2\] 60 batches .* Went on without rank 0", cell.text), cell.text
    assert "The cell finished on ranks 1-2" in cell.text and cell.text.count("60 batches in") == 2
    assert_equal_and_trained(notebook, (1, 2))
    seen = [item for items in on_each(notebook, "seen", (1, 2)) for item in items]
    assert set(seen) == set(range(240)) and max(map(seen.count, seen)) == 2

    assert "Took the trained model" in prepare(notebook, "--ranks 0").on_ranks(LOOP).text
    assert_equal_and_trained(notebook, (0, 1, 2))

    (pid,) = on_each(notebook, "os.getpid()", [2])
    cell = notebook.begin(
        "%%distributed\nimport signal; nbdist.group.channels.SILENT_TICKS = 6\n"
        f"{LOOP}    if rank == 2: os.kill(os.getpid(), signal.SIGSTOP); break\n"
        "    time.sleep(0.03)\n"
        "led = nbdist.leads()"
    )
    cell.wait_for_text(r"\[ranks 0-1\] 60 batches .* Went on without rank 2")
    psutil.Process(pid).resume()
    assert cell.wait().error is None, cell.traceback
    assert on_each(notebook, "led", (0, 1, 2)) == [True, False, False]
    notebook.on_ranks(LOOP)
    assert_equal_and_trained(notebook, (0, 1, 2))


@slow
def test_a_windows_rank_trains_beside_this_one(windows_pc):
    prepare(windows_pc).on_ranks(
        "torch.manual_seed(0)  # The two systems draw numbers that differ in their last bits.\n"
        "model.table = nn.Parameter(torch.randn(999), requires_grad=False)\n"
        f"for epoch in range(2):\n  {LOOP}    time.sleep(0.02)"
    )

    assert_each_item_once(windows_pc, passes=2)
    assert_equal_and_trained(windows_pc)
    assert all(on_each(windows_pc, "len(seen)"))
