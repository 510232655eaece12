import pytest

STEPS = """
import torch
scaled = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
torch.nn.init.zeros_(scaled.module.weight)
stepper, scaler = torch.optim.SGD(scaled.parameters(), lr=1), torch.amp.GradScaler("cpu", {})
for _ in range(2):
    stepper.zero_grad()
    for _ in range(rank):
        with scaled.no_sync():
            scaler.scale(scaled(torch.ones(1)).sum()).backward()
    scaler.scale(scaled(torch.ones(1)).sum()).backward()
    scaler.step(stepper)
    scaler.update()
"""


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("enabled=rank == 1", "not on rank 0"), ("2.0 + 2 * rank", "2 on rank 0, 4 on rank 1")],
)
def test_scalers_that_differ_are_refused_before_the_first_step(local, arguments, cause):
    assert cause in local.fail("%%distributed" + STEPS.format(arguments))
    local.on_ranks("assert scaled.module.weight.item() == 0")


@pytest.mark.parametrize("enabled", [True, False])
def test_scalers_that_agree_train_even_with_unequal_accumulation(local, enabled):
    local.on_ranks(STEPS.format(f"enabled={enabled}") + "assert scaled.module.weight.item() == -3")


JOINED = """
scaled = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
torch.nn.init.zeros_(scaled.module.weight)
stepper, scaler = torch.optim.SGD(scaled.parameters(), lr=1), torch.amp.GradScaler("cpu", {})
with scaled.join():
    for _ in range({}):
        stepper.zero_grad()
        scaler.scale(scaled(torch.ones(1)).sum()).backward()
        scaler.step(stepper)
        scaler.update()
"""


def test_under_join_they_are_compared_although_a_rank_has_no_batch(local):
    text = local.fail("%%distributed" + JOINED.format("2.0 + 2 * rank", "1 + rank"))
    assert "2 on rank 0, 4 on rank 1" in text
    local.on_ranks("assert scaled.module.weight.item() == 0")
    local.on_ranks(JOINED.format("4.0", "2 * rank") + "assert scaled.module.weight.item() == -1")


IN_THREAD = """
import concurrent.futures
with concurrent.futures.ThreadPoolExecutor(1) as pool:
    pool.submit(exec, {!r}, globals()).result()
"""


def test_in_another_thread_they_are_compared_too(local):
    assert "4 on rank 1" in local.fail(
        "%%distributed" + IN_THREAD.format(STEPS.format("2.0 + 2 * rank"))
    )
    local.on_ranks(IN_THREAD.format(STEPS.format("")) + "assert scaled.module.weight.item() == -3")


@pytest.mark.slow
def test_a_compiled_ddp_model_trains_and_its_scalers_are_compared(local):
    compiling = "scaled = torch.compile(scaled, backend='aot_eager')\nstepper, "
    steps = STEPS.replace("stepper, ", compiling)
    local.on_ranks(steps.format("") + "assert scaled.module.weight.item() == -3")
    assert "4 on rank 1" in local.fail("%%distributed" + steps.format("2.0 + 2 * rank"))
