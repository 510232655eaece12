"""`pytest -m gpu tests/collectives`. All ranks share the first device."""

import pytest
import torch

from tests.collectives import conformance
from tests.collectives.training import TOLERANCES

pytestmark = pytest.mark.gpu

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no MPS device")
DEVICES = [pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]


@pytest.mark.parametrize("device", DEVICES)
def test_every_operation_on_the_device(three, device):
    passed = three.run(
        f"from tests.collectives.conformance import run\nresult = run(range(8), {device!r})"
    )

    assert passed == [8 * len(conformance.CHECKS)] * 3


@pytest.mark.parametrize("device", DEVICES)
def test_one_rank_on_the_device_and_one_on_the_cpu_train_one_model(two, device):
    differences = two.run(f"""
        from tests.collectives.training import train
        result = train("plain", {device!r} if rank else "cpu")
    """)

    assert max(differences) < 1e-2


@needs_cuda
@pytest.mark.parametrize("style", TOLERANCES)
def test_training_on_cuda(two, style):
    differences = two.run(
        f"from tests.collectives.training import *\nresult = train({style!r}, 'cuda')"
    )

    assert max(differences) < 10 * min(TOLERANCES[style], 0.02)


@needs_cuda
def test_copies_follow_the_callers_stream(two):
    results = two.run("""
        x = torch.zeros(10**6, device="cuda")
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**8)
            x += rank + 1
            work = dist.all_reduce(x, async_op=True)
        work.wait()
        result = x.unique().tolist()
    """)

    assert results == [[3], [3]]


@needs_cuda
def test_a_backward_pass_on_cuda_is_released_and_trains_on(two):
    two.run("from tests.collectives.training import *; training = Training('plain', 'cuda')")

    released, _ = two.attempt("training.step(0, lambda: 1 / (1 - rank))")
    two.everywhere("recover")

    assert released.report.released_by == (1,)
    assert max(two.run("training.step(0); result = training.difference()")) < 1e-3
