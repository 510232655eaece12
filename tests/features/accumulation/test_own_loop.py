"""`nbdist.together(..., accumulate=K)` gives one PC's losses and weights."""

import re

import pytest
import torch

import nbdist
from tests.support.accumulation import OWN_LOOP
from tests.support.together import on_each
from tests.support.waiting import START_SECONDS

SAME = "torch.testing.assert_close(state(), alone, rtol=1e-4, atol=1e-5)"


def prepared(notebook):
    notebook.run(f"%%distributed\n{OWN_LOOP}\nbuild()", START_SECONDS)
    return notebook


def compare(notebook, code, flags=""):
    notebook.on_ranks(f"{code}\nalone = state()", "--solo")
    return notebook.on_ranks(f"{code}\n{SAME}", flags)


@pytest.mark.parametrize("cluster", ["local", "remote"])
def test_it_gives_one_pcs_numbers_on_both_transports(request, cluster):
    notebook = prepared(request.getfixturevalue(cluster))
    cell = compare(notebook, "build(nn.BatchNorm1d(16)); train()")
    line = r"\[ranks 0-1\] 4 steps in .*: rank 0 took \d+% of the batches, rank 1 took \d+%\. "
    assert re.match(line + r"Exchanging: \d+%\. \d\.\d\d times rank \d alone\.", cell.lines[0])
    assert sum(on_each(notebook, "taken")) == 2 * 23
    assert len(set(on_each(notebook, "fingerprint()"))) == 1


def test_a_stream_and_a_cumulative_batch_norm_in_a_together_cell(local):
    code = "build(nn.BatchNorm1d(16, momentum=None), stream=True); train()"
    assert "repeats" not in compare(prepared(local), code, "--together").text


def test_a_model_may_have_a_sparse_buffer(local):
    code = "build(); model.register_buffer('graph', torch.eye(3).to_sparse{}()); train(1)"
    for layout in "", "_csr":
        compare(prepared(local), code.format(layout))
        local.on_ranks("for _ in nbdist.together(loader, model, optimizer): optimizer.step()")


def test_all_ranks_skip_an_overflow_together(local):
    code = "build(); scaler = torch.amp.GradScaler('cpu', 2.0**20); train(scaler=scaler)"
    compare(prepared(local), code)
    (scale,) = set(on_each(local, "scaler.get_scale()"))
    assert 2**12 < scale < 2**20  # Some steps were skipped, and some taken.


@pytest.mark.gpu
def test_on_simulated_cards(two_cards):
    compare(prepared(two_cards), "build(); train(scaler=torch.amp.GradScaler('cuda', 2.0**20))")


def test_a_slow_rank_takes_fewer_batches_and_dropout_does_not_depend_on_it(local):
    code = "build(dropout=0.5); train(1, lambda: time.sleep(0.08 * (rank == {})))"
    prepared(local).on_ranks(code.format(0) + "; alone = state()")
    slow, fast = on_each(local, "taken")
    assert slow < fast
    local.on_ranks(f"{code.format(1)}; {SAME}")


def test_ranks_with_their_own_seeds_take_the_first_ones_weights_and_order(local):
    code = "build(); torch.manual_seed({0}); model.head.reset_parameters(); ema = []; train(1)"
    prepared(local).on_ranks(code.format(0) + "; alone = state()", "--solo")
    assert "rank 1" in local.on_ranks(f"{code.format('rank')}; {SAME}").lines[0]


def test_each_pass_draws_anew_although_its_loader_draws_nothing(local):
    code = """
build(); draws = []
for _ in range(2):
    for step in nbdist.together([rows[:4]] * 4, model, optimizer, accumulate=4):
        for x, y in step:
            model(x).sum().backward()
            step.add(torch.rand(()))
        draws.append(step.total)
"""
    prepared(local).on_ranks(code)
    assert on_each(local, "len(set(draws))") == [2, 2]


def test_weights_that_one_rank_trained_further_win(local):
    prepared(local).on_ranks("train(1)")
    local.on_ranks("train(1); further = fingerprint()", "--ranks 1")
    local.on_ranks("for _ in nbdist.together([], model, optimizer, scheduler, accumulate=6): pass")
    assert on_each(local, "fingerprint()") == 2 * on_each(local, "further", (1,))


def test_a_rank_without_a_batch_steps_its_scaler_too(local):
    code = """
build(); scaler = torch.amp.GradScaler("cpu", 4.0)
for step in nbdist.together(loader, model, optimizer, accumulate=1):
    for x, y in step:
        scaler.scale(nn.functional.mse_loss(model(x), y)).backward()
    scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
"""
    compare(prepared(local), code)


def test_the_loop_may_clear_gradients_thaw_a_weight_or_skip_before_a_steps_batches(local):
    code = """
build(); model.head.requires_grad_(False)
for number, step in enumerate(nbdist.together(loader, model, optimizer, accumulate=4)):
    if number == 1:
        continue
    if number != 4:
        optimizer.zero_grad(set_to_none=number < 3)
    model.head.requires_grad_(number > 1)
    for x, y in step:
        nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
"""
    compare(prepared(local), code)


SMALL_CARD = """
build(nn.BatchNorm1d(16)); tried = 0
for step in nbdist.together(loader, model, optimizer, accumulate=6):
    for x, y in step:
        with {}:
            tried += 1
            step.add(loss := nn.functional.mse_loss(model(x), y))
            loss.backward()
            if dist.get_world_size() > 1 and rank == 1 and tried == 2:
                raise torch.OutOfMemoryError
    optimizer.step(); optimizer.zero_grad(); losses.append(step.total)
"""


def test_a_batch_that_does_not_fit_is_redone_elsewhere_or_the_error_says_how(local):
    compare(prepared(local), SMALL_CARD.format("step.attempt()"))
    assert on_each(local, "tried")[1] == 3  # And the last batch, which is smaller.
    cell = local.begin("%%distributed" + SMALL_CARD.format("torch.enable_grad()")).wait()
    assert "OutOfMemoryError" in cell.traceback
    assert re.search(r"\[rank 1\] A batch did not fit .* `with step.attempt\(\):`", cell.text)


def test_gradients_larger_than_the_links_window_with_weights_of_any_layout(local):
    code = """
torch.manual_seed(0); losses = ema = []
model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Flatten(), nn.Linear(3, 1700), nn.Linear(1700, 1700))
model.to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), 0.1, fused=True)
for step in nbdist.together(torch.randn(8, 1, 2, 2, 2), model, optimizer, accumulate=4):
    for x in step:
        model(x).square().mean().backward()
    optimizer.step(); optimizer.zero_grad()
"""
    compare(prepared(local), code)


# The first two steps time the ranks, so each takes one batch. In the second, the two swap pieces.
CHANGED_AFTER_BACKWARD = """
from nbdist.features.together.accumulation.training import running
torch.manual_seed(0); losses = ema = []; early = []
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for number, step in enumerate(nbdist.together(torch.randn(4, 8), model, optimizer, accumulate=2)):
    for x in step:
        model(x).square().mean().backward()
        early += [bool(it.gradients._sent) for it in running]
        if number == {}:
            {}
    optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("number", "change", "early"),
    [
        (0, "model(x).mean().backward()", [True, False]),
        (1, "model[1].bias.grad.data.add_(1)", [True, True]),
    ],
)
def test_gradients_leave_during_the_backward_pass_and_again_if_the_batch_changes_them(
    local, number, change, early
):
    compare(prepared(local), CHANGED_AFTER_BACKWARD.format(number, change))
    assert on_each(local, "early") == [early, early]
    assert len(set(on_each(local, "fingerprint()"))) == 1


def test_stop_leaves_equal_weights_when_only_one_rank_has_stepped(local):
    """Rank 1 holds both gradients when Stop comes, and has yet to step."""
    code = """
build()
for number, step in enumerate(nbdist.together(loader, model, optimizer, accumulate=6)):
    for x, y in step:
        model(x).sum().backward()
    if rank == 1 and number == 1:
        print("holding", flush=True)
        while not nbdist.group.held_interrupts.held_interrupts.pending():
            time.sleep(0.01)
    optimizer.step(); optimizer.zero_grad()
    if rank == 0 and number == 1:
        print("stepped", flush=True)
"""
    cell = prepared(local).begin(f"%%distributed\n{code}")
    cell.wait_for_text("holding")
    cell.wait_for_text("stepped")
    cell.stop().settle()
    assert cell.error == "KeyboardInterrupt", cell.traceback
    assert len(set(on_each(local, "fingerprint()"))) == 1


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("rows.tensors[1][:] += rank; train()", "other batches for step 1, which was not taken"),
        ("loader = DataLoader(rows, 4 + rank); train()", "differ in the number of batches"),
        ("train(scaler=torch.amp.GradScaler('cpu', rank + 1.0))", "scale their losses differently"),
        ("build(nn.utils.spectral_norm(nn.Linear(16, 16))); train()", "changes the buffer"),
        ("optimizer = torch.optim.LBFGS(model.parameters()); train()", "LBFGS does not take"),
        ("model.head.requires_grad_(rank > 0); train()", "train other weights"),
        ("train(each=optimizer.step)", "run to its end"),
        ("train(each=lambda: 1 / (1 - rank))", "ZeroDivisionError"),
    ],
)
def test_what_cannot_be_dealt_is_refused_before_any_step(local, code, words):
    prepared(local)
    assert words in local.fail(f"%%distributed\n{code}")
    assert on_each(local, "len(optimizer.state)") == [0, 0]


# Each rank rounds the sum of its own batches, so the error depends on the deal: 0.7% to 2.1%.
EVEN_DEAL = """
from nbdist.features.together.accumulation.dealing import StepDealer
StepDealer.deal = lambda self, sizes, *_: {0: list(sizes)[:3], 1: list(sizes)[3:]}
StepDealer.owners = lambda self, hands: [0, 1]
"""


def test_compress_stays_close_to_one_pc_and_equal_on_all_ranks(notebook):
    notebook.run("%dist_init -n 2 --device cpu --compress", START_SECONDS)
    prepared(notebook).on_ranks("train(); alone = state()", "--solo")
    notebook.on_ranks(
        f"{EVEN_DEAL}build(); train(); error = (state()[0] / alone[0] - 1).abs().max()\n"
        "assert 1e-5 < error < 0.02, error"
    )
    assert len(set(on_each(notebook, "fingerprint()"))) == 1


def test_break_ends_the_pass_and_too_few_batches_are_named(local):
    code = """
for number, step in enumerate(nbdist.together(loader, model, optimizer, accumulate=1)):
    for x, y in step:
        model(x).sum().backward()
    optimizer.step()
    if number == 2:
        break
"""
    text = prepared(local).on_ranks(code).text
    assert "Divide the batch size by 2, and multiply accumulate by 2" in text
    assert "3 steps in" in text and len(set(on_each(local, "fingerprint()"))) == 1


def test_training_that_is_not_dealt_is_named(local):
    code = "model(rows[:4][0]).sum().backward(); optimizer.step()"
    (line,) = prepared(local).on_ranks(code, "--together").lines
    assert line.startswith("[ranks 0-1] Every rank repeats all the training of this SGD")


def test_outside_a_cluster_it_yields_every_batch():
    model = torch.nn.Linear(1, 1)
    steps = nbdist.together(range(5), model, torch.optim.SGD(model.parameters()), accumulate=2)
    assert (len(steps), [list(it) for it in steps]) == (3, [[0, 1], [2, 3], [4]])
    with pytest.raises(nbdist.NbdistError, match="number of batches in a step"):
        nbdist.together([], model, None, accumulate=0)
