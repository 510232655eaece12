import pytest

from tests.group.harness import Ranks
from tests.group.mishaps import DDP_STYLES, FAULTS, FSDP_STYLES
from tests.group.recovering import IMPORT, assert_trains_right, attempt, train_through_faults

STYLES = DDP_STYLES + FSDP_STYLES
CUT_SHORT = "trial.train_into('backward', 1 if rank else -1, 0.5)"


@pytest.fixture
def pair(rank_pool):
    return Ranks(rank_pool.take(2), "gloo")


@pytest.fixture
def cards(one_card_pool):
    ranks = Ranks(one_card_pool.take(2), "gloo")
    yield ranks
    ranks.run(IMPORT + "free_the_card()")


def build(ranks, style="plain"):
    ranks.run(IMPORT + f"trial = Trial({style!r}, device); model = trial.model")


@pytest.mark.parametrize("style", ["frozen", "copy", "accumulation", "fsdp"])
def test_gradients_are_right_after_random_faults(pair, style):
    assert train_through_faults(pair, style, seed=0) >= 4


def test_a_stop_that_skips_the_exit_of_no_grad_or_autocast_leaves_neither_behind(pair):
    entered = "torch.no_grad().__enter__(); torch.autocast('cpu').__enter__()"
    pair.attempt(f"{entered}; raise KeyboardInterrupt")

    modes = pair.run("""
        torch.autocast_increment_nesting()
        depth = torch.autocast_decrement_nesting()
        result = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), depth
    """)
    assert modes == [[True, False, 0]] * 2


def test_gradients_are_right_after_random_faults_on_simulated_cuda(cards):
    assert train_through_faults(cards, "plain", seed=0) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("style", [*STYLES, "compiled"])
@pytest.mark.parametrize(("pool", "transport"), [("rank_pool", "zmq"), ("one_card_pool", "gloo")])
def test_gradients_are_right_after_many_random_faults(request, pool, transport, style):
    ranks = Ranks(request.getfixturevalue(pool).take(2), transport)

    assert train_through_faults(ranks, style, 1, [*FAULTS, "stop", "stop"]) >= 3


@pytest.mark.parametrize(
    "change",
    [
        "trial.net.layers[0].requires_grad_(False)",
        "trial.net.requires_grad_(True)",
        "trial.net.head.weight = nn.Parameter(trial.net.head.weight.detach().clone())",
        "trial.net.double().float()",
    ],
)
@pytest.mark.parametrize("fault", ["1 / 0", CUT_SHORT])
def test_recovery_works_from_the_model_as_it_is(pair, change, fault):
    build(pair, "frozen")
    pair.run("trial.step(0)")

    attempt(pair, f"try:\n {fault}\nfinally:\n {change}")
    pair.run("trial.optimizer = torch.optim.SGD(model.parameters(), 0.05)")

    assert_trains_right(pair)


@pytest.mark.parametrize("part", ["trial.net", "trial.net.layers[2]"])
def test_what_was_frozen_during_a_recovery_is_averaged_once_it_is_thawed(pair, part):
    build(pair)
    attempt(pair, CUT_SHORT)

    errors = pair.run(f"""
        {part}.requires_grad_(False)
        model(batch(0, rank))
        {part}.requires_grad_(True)
        result = trial.gradient_error(0)
    """)

    assert max(errors) < 1e-4


def test_a_change_on_only_one_rank_is_an_error_and_is_then_recovered_from(pair):
    build(pair)
    pair.run("trial.step(0); trial.step(1)")

    (moved, _), _ = attempt(pair, "rank or trial.net.double().float(); trial.step(2)")

    assert "on only some ranks" in moved.message
    assert_trains_right(pair)


def test_ranks_that_freeze_different_layers_do_not_add_them_up(pair):
    build(pair)

    endings, _ = attempt(pair, "trial.net.layers[rank].requires_grad_(False); trial.step(0)")

    assert all("on only some ranks" in end.message for end in endings)


def test_a_model_that_the_cell_did_not_disturb_is_left_alone(pair):
    build(pair)
    pair.run("twin = Trial('plain', device); reducer = twin.model.reducer")
    pair.run("pending = loss(twin.model, batch(0, rank))")

    attempt(pair, "1 / 0")
    attempt(pair, CUT_SHORT)
    gradients = pair.run("pending.backward(); result = twin.net.head.weight.grad.tolist()")
    attempt(pair, "twin.step(0); 1 / 0")

    assert gradients[0] == gradients[1]
    assert pair.run("twin.step(1); result = twin.model.reducer is reducer") == [True, True]


def test_a_backward_pass_that_fails_in_a_later_cell_than_its_forward_pass(pair):
    build(pair)
    pair.run("trial.step(0); pending = loss(model, batch(0, rank))")

    attempt(pair, "pending.backward()", on=[0])
    [refused], _ = attempt(pair, "pending.backward()", on=[1])

    assert "would not be averaged" in refused.message
    assert_trains_right(pair)


@pytest.mark.parametrize("style", ["views", "fsdp"])
def test_only_the_gradients_of_a_backward_pass_that_was_cut_short_are_dropped(pair, style):
    build(pair, style)
    kept = "result = {at.grad is not None for at in model.parameters()}"

    attempt(pair, "trial.backward(0); 1 / rank; loss(model, batch(0, rank))")
    assert pair.run(kept) == [[True]] * 2
    attempt(pair, CUT_SHORT)
    assert pair.run(kept) == [[False]] * 2


@pytest.mark.parametrize("style", ["plain", "fsdp"])
def test_a_fault_that_the_cell_catches_is_recovered_from(pair, style):
    build(pair, style)

    endings, _ = attempt(
        pair, "with contextlib.suppress(ZeroDivisionError): trial.train_into('backward', 1, 0.5)"
    )

    assert not any(end.error for end in endings)
    assert_trains_right(pair)


def test_a_hook_that_was_refused_does_not_replace_the_one_in_use(pair):
    build(pair, "hook")
    endings, _ = attempt(pair, "model.register_comm_hook(None, default_hooks.fp16_compress_hook)")
    attempt(pair, CUT_SHORT)

    assert all(end.error for end in endings)
    assert_trains_right(pair)


def test_power_sgd_starts_again_with_the_fresh_reducer(pair):
    pair.run(
        IMPORT + "from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power\n"
        "trial = Trial('plain', device); trial.model = DistributedDataParallel(trial.net)\n"
        "state = power.PowerSGDState(None, start_powerSGD_iter=2)\n"
        "trial.model.register_comm_hook(state, power.powerSGD_hook)\n"
        "for number in range(3): trial.step(number)"
    )
    attempt(pair, CUT_SHORT)

    first, second = pair.run("""
        for number in range(4): trial.step(number)
        result = state.iter, trial.net.head.weight.tolist()
    """)

    assert first == second and first[0] == 4


def test_a_deleted_model_is_freed(pair):
    build(pair, "hook")
    attempt(pair, CUT_SHORT)

    freed = pair.run("""
        import gc, weakref
        trial.step(0)
        weight = weakref.ref(trial.net.head.weight)
        del trial, model
        gc.collect()
        result = weight() is None
    """)

    assert freed == [True, True]


def test_recovery_needs_no_memory_on_the_card(cards):
    build(cards)
    cards.run("card = torch.cuda.simulated; trial.step(0); trial.optimizer.zero_grad()")
    _, recoveries = attempt(
        cards, "card.limit_bytes(card.used_bytes() + 15_000 * rank); trial.step(1)"
    )

    cards.run("card.limit_bytes(card.used_bytes() + 15_000); model(batch(0, rank, device))")

    assert [at["problems"] for at in recoveries] == [[], []]
    cards.run("free_the_card()")
    assert_trains_right(cards)


def test_a_model_refuses_to_train_until_its_recovery_succeeds(cards):
    build(cards)
    attempt(cards, f"words = batch(0, rank, device); {CUT_SHORT}")

    for _ in range(2):
        (_, full), _ = attempt(cards, "rank and torch.cuda.simulated.limit_bytes(0); model(words)")
        assert "does not train" in full.message and "Free some memory" in full.message

    cards.run("free_the_card()")
    assert_trains_right(cards)


def test_a_changed_torch_makes_ddp_refuse_to_train_but_not_to_predict(pair):
    build(pair)
    attempt(pair, CUT_SHORT)

    endings, _ = attempt(pair, "model._ddp_init_helper = lambda other: None; trial.step(0)")

    assert all("does not train" in end.message and "pip install" in end.message for end in endings)
    pair.run("with torch.no_grad(): model(batch(0, rank))")
    pair.run("del model._ddp_init_helper")
    assert_trains_right(pair)


def test_fsdp_is_refused_until_it_is_rebuilt_where_torch_cannot_reset_it(pair):
    build(pair, "fsdp")
    pair.run("""
        from torch.distributed.fsdp import FSDPModule
        reset = FSDPModule.reset_iter_state
        del FSDPModule.reset_iter_state
    """)
    try:
        attempt(pair, "trial.step(0); 1 / 0")
        assert_trains_right(pair)
        _, recoveries = attempt(pair, CUT_SHORT)
        assert all(at["problems"][0].startswith("`model`: This FSDP2") for at in recoveries)
        assert train_through_faults(pair, "fsdp", 0, ["forward", "backward"]) == 2
    finally:
        pair.run("FSDPModule.reset_iter_state = reset")


def test_a_prediction_does_not_hide_a_backward_pass_that_was_cut_short(pair):
    pair.run(IMPORT + "trial = Trial('plain', device)")

    attempt(
        pair,
        """
        try:
            trial.train_into("backward", 2, 0.0)
        except ZeroDivisionError:
            with torch.no_grad():
                trial.model(batch(0, rank, device))
        """,
    )

    assert_trains_right(pair)


def test_the_weights_of_a_model_inside_a_trainer_are_compared(pair):
    pair.run(IMPORT + "trial = Trial('plain', device)")

    _, alike = attempt(pair, "trial.train_into('step', 2, 0.0)")
    _, apart = attempt(pair, "trial.train_into('step', 2, float(rank))")

    assert alike[0]["checksums"] == alike[1]["checksums"]
    assert apart[0]["checksums"].keys() == apart[1]["checksums"].keys()
    assert apart[0]["checksums"] != apart[1]["checksums"]
