"""Loops that do more than step one model: `together` merges it, or says that it cannot."""

import re

import pytest

import nbdist
from tests.support.together import LOOP, on_each, prepare

SCHEDULED = "for i, batch in enumerate(nbdist.together(loader, model, optimizer, scheduler)):\n"
NO_STEPS = "for _ in nbdist.together(DataLoader([]), model, optimizer): pass"


@pytest.fixture
def pair(local):
    return prepare(local)


def assert_equal(pair):
    assert len(set(on_each(pair, "fingerprint()"))) == 1


@pytest.mark.parametrize(
    ("before", "in_loop", "words"),
    [
        (
            "ema = torch.optim.swa_utils.AveragedModel(model)",
            "ema.update_parameters(model)",
            "`ema`",
        ),
        (
            "kit = types.SimpleNamespace(shadow=copy.deepcopy(model.state_dict()))",
            "kit.shadow['0.bias'] = kit.shadow['0.bias'] + 1",
            "`kit.shadow` changes in the loop, and is not merged",
        ),
        (
            "scale = nn.Parameter(torch.ones(1)); other = torch.optim.Adam([scale])",
            "scale.sum().backward(); other.step()",
            "other Adam trains are not merged",
        ),
        (
            "forgotten = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)",
            "forgotten.step(); train(*batch)",
            "Pass the scheduler after the optimizer",
        ),
    ],
)
def test_what_changes_beside_the_model_is_named_at_the_first_step(pair, before, in_loop, words):
    cell = pair.on_ranks(
        f"import copy, types\nteacher, view = copy.deepcopy(model).eval(), model.state_dict()\n"
        f"{before}\n{LOOP}    teacher(batch[0]); {in_loop}\n"
        "    if len(seen) > 4: print('on'); break"
    )

    assert words in cell.text.partition("] on")[0], cell.text
    assert "teacher" not in cell.text and "`view`" not in cell.text


def test_a_variable_that_hides_its_attributes_is_passed_over(pair):
    pair.on_ranks(f"import asyncio\nlater = asyncio.Future()\n{NO_STEPS}")


_WRAPPER = """
from nbdist.features.together.replica import ModelReplica

class Wrapper(torch.optim.Optimizer):  # As SAM is.
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, inner.param_groups = inner, self.param_groups
    def step(self):
        self.inner.step()

wrapper = Wrapper(optimizer)
for _ in nbdist.together(DataLoader(range(4)), model, wrapper):
    wrapper.step(); optimizer.step(); seen += [0, 0]
"""


def test_the_steps_inside_a_wrapped_optimizer_count_once(pair):
    pair.on_ranks(_WRAPPER)

    assert on_each(pair, "ModelReplica(model, wrapper, None).age") == on_each(pair, "len(seen)")


_AVERAGING = """
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9))
both = nn.ModuleList([model, ema])
for epoch in range({}):
    for batch in nbdist.together(loader, both, optimizer):
        train(*batch); ema.update_parameters(model); time.sleep(0.3 * (rank == 0))
model = ema
"""


def test_an_average_that_is_passed_is_merged_though_rank_0_is_slow(pair):
    loss = "loss_on(*data[:][:2]).item()"
    prepare(pair, norm="nn.Identity()").on_ranks(_AVERAGING.format(1), "--ranks 1")
    (after_half_the_batches,) = on_each(pair, loss, [1])

    cell = prepare(pair, norm="nn.Identity()").on_ranks(_AVERAGING.format(2))

    assert "not merged" not in cell.text
    assert_equal(pair)
    assert on_each(pair, loss)[0] < after_half_the_batches


def test_weights_that_changed_on_one_rank_alone_win_and_any_replacing_is_said(pair):
    assert re.search(r"differed, so rank 1 .* took those of rank 0", pair.on_ranks(LOOP).text)
    assert "differed" not in pair.on_ranks(NO_STEPS).text

    pair.on_ranks(f"for epoch in range(5):\n  {LOOP}", "--ranks 1")
    pair.on_ranks("_ = model(inputs)  # It changes the buffers.", "--ranks 0")
    trained = on_each(pair, "fingerprint()")[1]

    assert re.search(r"so rank 0 .* took those of rank 1", pair.on_ranks(NO_STEPS).text)
    assert on_each(pair, "fingerprint()") == [trained] * 2


def test_after_stop_a_frozen_average_is_made_equal_and_a_loaded_checkpoint_wins(pair):
    pair.on_ranks(
        "model.register_parameter('average', nn.Parameter(torch.zeros(2), requires_grad=False))"
    )
    loop = f"{LOOP}    model.average.data.lerp_(model[2].bias.data + rank, 0.1)\n"
    cell = pair.begin(f"%%distributed\n{loop}    print('stepped', rank); time.sleep(60)")
    cell.wait_for_text("(?s)stepped.*stepped")
    cell.stop().settle()
    assert len(set(map(tuple, on_each(pair, "model.average.tolist()")))) == 2
    pair.on_ranks("model.load_state_dict({'2.bias': torch.ones(2)}, strict=False)", "--ranks 1")

    pair.on_ranks(NO_STEPS)

    assert_equal(pair)
    assert on_each(pair, "model[2].bias.tolist()") == [[1, 1]] * 2


@pytest.mark.parametrize(
    "spoil", ["model.average.fill_(torch.nan)", "model.average.copy_(model[2].bias.div_(0))"]
)
def test_a_frozen_average_that_is_not_finite_replaces_no_clean_one(pair, spoil):
    text = pair.fail(
        "%%distributed\nmodel.average = nn.Parameter(torch.zeros(2), requires_grad=False)\n"
        "for _ in nbdist.together(DataLoader(range(1)), model, optimizer):\n"
        f"    with torch.no_grad(): {spoil}"
    )

    assert "All ranks hold the last finite weights." in text
    assert on_each(pair, "model.average.tolist()") == [[0, 0]] * 2


def test_frozen_weights_may_differ_by_rounding_and_by_nothing_more(pair):
    code = (
        "torch.manual_seed(0); model[0].requires_grad_(False).reset_parameters()\n"
        "model[0].bias.mul_(1 + 2e-7 * rank); model[0].weight[0, 0] += {} * rank\n"
        f"before = fingerprint()\n{NO_STEPS}"
    )

    assert "frozen weights differ" in pair.fail(f"%%distributed\n{code.format(1e-4)}")
    assert on_each(pair, "fingerprint() == before") == [True, True]
    pair.on_ranks(code.format(0))
    assert on_each(pair, "fingerprint() == before") == [True, False]
    assert_equal(pair)


_TABLE = """
torch.manual_seed(0)
model = nn.ModuleList([nn.Linear(2, 2), nn.Embedding(3000, 7).requires_grad_(False)])
table = nn.init.zeros_(model[1].weight)
optimizer = torch.optim.SGD(model.parameters(), 1)
for _ in nbdist.together(DataLoader(range(2)), model, optimizer):
"""


@pytest.mark.parametrize("afterwards", ["pass", "table.requires_grad_(False)"])
def test_a_weight_that_is_unfrozen_in_the_loop_is_merged(pair, afterwards):
    pair.on_ranks(
        f"{_TABLE}    table.requires_grad_(True)[1 + rank].sum().neg().backward()\n"
        f"    optimizer.step(); {afterwards}"
    )

    assert_equal(pair)
    assert on_each(pair, "table[:4, 0].tolist()")[0] == pytest.approx([0, 0.5, 0.5, 0])


def test_a_weight_that_one_rank_unfreezes_is_merged_in_that_pass_and_the_next(pair):
    pair.on_ranks(
        f"{_TABLE}    if rank: table.requires_grad_(True)[1].sum().neg().backward()\n"
        f"    optimizer.step()\n{NO_STEPS}"
    )

    assert_equal(pair)
    assert 0.49 < on_each(pair, "table[1, 0].item()")[0] < 1.01


def test_the_closing_check_misses_no_value_of_a_frozen_weight(pair):
    pair.on_ranks(f"{_TABLE}    table.data[0, 1] = rank + 1")

    assert on_each(pair, "table[0, 1].item()") == [1, 1]


_IMAGES = """
class Images(torch.utils.data.Dataset):
    def __len__(self): return 40
    def __getitem__(self, index):
        image = torch.rand(3, 64, 64, generator=torch.Generator().manual_seed(index))
        return image, classes.index("abcde"[index % 5])
"""


@pytest.mark.parametrize("workers", [0, 1])
def test_labels_that_differ_are_refused_beside_large_images(pair, workers):
    loop = "for _ in nbdist.together(loader, model, optimizer): seen.append(0)"
    pair.on_ranks(
        f"{_IMAGES}classes = list('abced' if rank else 'abcde')\n"
        f"loader = DataLoader(Images(), 4, num_workers={workers})"
    )

    assert re.search(r"(?s)items differ.*`item\[1\]`", pair.fail(f"%%distributed\n{loop}"))
    assert on_each(pair, "seen") == [[], []]
    pair.on_ranks(f"classes.sort()\n{loop}")
    assert sum(on_each(pair, "len(seen)")) == 10


def test_quantized_weights_whose_scales_differ_are_refused(pair):
    pair.on_ranks(
        "from types import SimpleNamespace as State\n"
        "packed = nn.Parameter(torch.ones(32, 1, dtype=torch.uint8), requires_grad=False)\n"
        "nested = State(absmax=torch.ones(1) + rank, code=torch.ones(256), state2=None)\n"
        "packed.quant_state = State(absmax=torch.ones(4).byte(), offset=0.5, state2=nested)\n"
        "model.register_parameter('packed', packed)"
    )

    assert "scales (`packed.quant_state.state2.absmax`) differ" in pair.fail(
        f"%%distributed\n{LOOP}"
    )
    pair.on_ranks(f"nested.absmax.fill_(1 + 1e-6 * rank)  # As another card rounds.\n{LOOP}")


@pytest.mark.parametrize("workers", [0, 1])
def test_ranks_with_one_seed_draw_different_numbers(pair, workers):
    pair.on_ranks(
        "import random, numpy\n"
        "class Noise(torch.utils.data.Dataset):\n"
        "    def __len__(self): return 20\n"
        "    def __getitem__(self, _):\n"
        "        return torch.rand((), dtype=float), random.random(), numpy.random.rand()\n"
        "torch.manual_seed(0); random.seed(0); numpy.random.seed(0)\n"
        f"loader = DataLoader(Noise(), num_workers={workers}, generator=torch.Generator())\n"
        "for epoch in range(2):\n"
        "    for draws in nbdist.together(loader, model, optimizer): seen += map(float, draws)\n"
        "later = torch.rand(()).item(), random.random(), numpy.random.rand()"
    )

    first, second = on_each(pair, "seen")
    assert len({*first, *second}) == 2 * 20 * 3
    assert len(set(on_each(pair, "later"))) == 1


def test_two_passes_at_once_are_an_error(pair):
    one = "nbdist.together(loader, model, optimizer)"

    for loops in (f"for _ in zip({one}, {one}): pass", f"for _ in {one}:\n  for _ in {one}: pass"):
        assert "one pass at a time" in pair.fail(f"%%distributed\n{loops}")


@pytest.mark.parametrize("condition", ["i % 4 == 0", "i % 4 == 3 or i + 1 == len(loader)"])
def test_accumulation_is_named_and_never_passes_the_end_of_the_schedule(pair, condition):
    cell = pair.on_ranks(
        "loader = DataLoader(TensorDataset(*data[:104]), 4)\n"
        "scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.002, total_steps=70)\n"
        f"for epoch in range(10):\n  {SCHEDULED}"
        f"    if {condition}: train(*batch); scheduler.step()\n"
        "    time.sleep(0.004)"
    )

    assert "as accumulation does" in cell.text.partition("26 batches in")[0]
    first, second = on_each(pair, "len(seen) // 4")
    assert on_each(pair, "scheduler.last_epoch") == [min(first + second, 70)] * 2


def test_a_step_after_the_pass_is_named(pair):
    cell = pair.on_ranks(f"{LOOP}train(*data[rank : rank + 4])")

    assert "stepped after nbdist.together's pass had ended" in cell.text
    assert pair.on_ranks("train(*data[:4])").text == ""


_PLATEAU = """
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
for epoch in range(4):
    for batch in nbdist.together(DataLoader(range(2)), model, optimizer, {}):
        seen.append(optimizer.param_groups[0]["lr"])
    scheduler.step(epoch if rank else -epoch)
"""


def test_a_plateau_on_each_ranks_own_loss_leaves_one_learning_rate_or_is_named(pair):
    assert "learning rates differed, so rank 1" in pair.on_ranks(_PLATEAU.format("scheduler")).text
    assert on_each(pair, "seen") == [[0.002] * 4] * 2

    text = prepare(pair).on_ranks(_PLATEAU.format("None")).text
    assert "learning rates differ: rank 0 has 0.002; rank 1 has 0.001" in text


def test_breaking_out_of_both_loops_names_the_counter(pair):
    text = pair.fail(
        f"%%distributed\nstep = 0\nfor epoch in range(3):\n  {LOOP}"
        "    step += 1; time.sleep(0.1 * rank)\n"
        "    if step == 20: break\n"
        "  if step == 20: break"
    )

    assert "`max_steps`, counts only its own rank's batches" in text
    assert_equal(pair)


def test_a_stream_that_one_rank_begins_once_more_names_the_counter_too(pair):
    text = pair.fail(
        "%%distributed\nclass Empty(torch.utils.data.IterableDataset):\n"
        "    def __iter__(self): return iter(())\n"
        "for epoch in range(1 + rank):\n"
        "    for _ in nbdist.together(DataLoader(Empty()), model, optimizer): pass"
    )

    assert "`max_steps`, counts only its own rank's batches" in text


def test_one_rank_of_the_cell_leads(pair):
    assert nbdist.leads()
    for flags, expected in [
        ("", [True, False]),
        ("--ranks 1", [True, True]),
        ("--solo", [True] * 2),
    ]:
        pair.on_ranks("led = nbdist.leads()", flags)
        assert on_each(pair, "led") == expected
        pair.on_ranks("led = nbdist.leads()")


def test_every_item_of_a_map_leads_its_own_trial(pair):
    pair.on_ranks(
        "def trial(_):  # Each rank holds its item until the other has one.\n"
        "    open(f'trial {rank}', 'w').close()\n"
        "    while not os.path.exists(f'trial {1 - rank}'): time.sleep(0.01)\n"
        "    return rank, nbdist.leads()\n"
        "import os, time"
    )

    cell = pair.run("%dist_map trial range(20) --as led\nprint(sorted(set(led)))")

    assert cell.lines[-1] == "[(0, True), (1, True)]"


def test_a_long_pass_shows_one_bar_until_its_closing_line(pair):
    cell = pair.begin(
        "%%distributed\nimport pathlib\nflag = pathlib.Path('bar seen')\n"
        f"{LOOP}    time.sleep(0 if flag.exists() else 0.4)"
    )

    cell.wait_for_text(r"\[rank 0\] nbdist.together \[#*-+\] \d+% of 60 batches, .* left")
    assert cell.text.count("% of") == 1
    (pair.folder / "bar seen").touch()
    assert "60 batches in" in cell.wait().text and "% of" not in cell.text
    (pair.folder / "bar seen").unlink()


@pytest.mark.parametrize("module", ["tqdm", "tqdm.notebook"])
def test_tqdm_becomes_one_bar_with_all_ranks_batches(pair, module):
    cell = pair.on_ranks(
        f"from {module} import tqdm\n"
        "bar = tqdm(nbdist.together(loader, model, optimizer), 'Epoch 1')\n"
        "for batch in bar: train(*batch); bar.set_postfix(loss=2)"
    )

    assert on_each(pair, "bar.total") == [60, 60]
    assert "[rank 0] Epoch 1 [####################] 100% of 60 batches, loss=2" in cell.lines
    if module == "tqdm":
        assert cell.text.count("Epoch 1") == 1, cell.text
    else:  # A closed widget leaves the page, though its plain text stays in the file.
        assert on_each(pair, "bar.container.comm") == [None, None]
