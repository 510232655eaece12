"""`%dist_init --compress`."""

import pytest

from tests.support import simulated_cuda
from tests.support.notebook import Notebook
from tests.support.together import on_each

pytestmark = pytest.mark.slow

SETUP = """
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
torch.manual_seed(rank)
x = torch.randn(4, 100).to(device)
model = DDP(nn.Sequential(nn.Linear(100, 300), nn.Linear(300, 7)).to(device), bucket_cap_mb=0.005)

def gradient(net, factor=1.0):
    net.zero_grad()
    (net(x).square().mean() * factor).backward()
    return torch.cat([it.grad.reshape(-1) for it in net.parameters()]).cpu()

with model.no_sync():
    exact = gradient(model)
dist.all_reduce(exact)
exact /= world_size

def error(steps):
    mean = sum(gradient(model) for _ in range(steps)) / steps
    return ((mean - exact).norm() / exact.norm()).item()
"""


@pytest.fixture(
    scope="module",
    params=["-n 3 --device cpu --backend zmq", "-n 2 --device cuda"],
    ids=["three on zmq", "two on simulated CUDA"],
)
def cluster(request, tmp_path_factory):
    env = simulated_cuda.environment(1) if "cuda" in request.param else None
    with Notebook(tmp_path_factory.mktemp("compress"), env=env) as notebook:
        notebook.run(f"%dist_init {request.param} --compress")
        yield notebook


def the_same(notebook, expression):
    """The ranks' output is merged only if it is equal."""
    label, _, value = notebook.on_ranks(f"print({expression})").text.partition("] ")
    assert label.startswith("[ranks 0-") and "\n" not in value
    return float(value)


def test_gradients_are_rounded_alike_and_the_rounding_is_made_up_for(cluster):
    cluster.on_ranks(SETUP)

    assert 0.02 < the_same(cluster, "error(1)") < 0.3
    assert the_same(cluster, "error(1) and error(20)") < 0.02


def test_an_overflow_reaches_all_ranks_and_leaves_nothing_behind(cluster):
    cluster.on_ranks(
        f"{SETUP}error(2)\n"
        "hook = model.module[0].bias.register_hook(lambda it: it * (float('inf') if rank else 1))\n"
        "overflowed = gradient(model, 1e6); hook.remove()"
    )

    assert the_same(cluster, "int(overflowed.isfinite().all())") == 0
    assert the_same(cluster, "error(1)") < 0.3


def test_a_model_goes_on_compressing_after_a_fault(cluster):
    cluster.on_ranks(f"{SETUP}error(2)")

    cluster.fail("%%distributed\nloss = model(x).sum() * 1e6\nif rank: 1 / 0\nloss.backward()")

    assert 0.02 < the_same(cluster, "error(1)") < 0.3


def test_a_hook_of_the_users_is_kept_or_refused_clearly(cluster):
    register = (
        "from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook\n"
        "model.register_comm_hook(None, allreduce_hook)"
    )
    cluster.on_ranks(f"{SETUP}error(1)")
    assert "before the first step" in cluster.fail(f"%%distributed\n{register}")

    cluster.on_ranks(f"model = DDP(model.module)\n{register}")

    assert the_same(cluster, "error(1)") < 1e-5


def test_a_failure_to_install_the_hook_is_raised_and_the_next_step_compresses(cluster):
    cluster.on_ranks(f"{SETUP}model = DDP(model.module)\nfrom unittest.mock import patch")

    assert "no room" in cluster.fail(
        "%%distributed\n"
        "with patch.object(dist, '_register_comm_hook', side_effect=RuntimeError('no room')):\n"
        "    error(1)"
    )

    assert 0.02 < the_same(cluster, "error(1)") < 0.3


def test_nothing_is_rounded_by_default(local):
    local.on_ranks(f"{SETUP}found = error(1); del model")

    assert max(on_each(local, "found")) < 1e-5
