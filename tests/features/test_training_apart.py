"""The note for ranks that divide the data and exchange no gradients, whatever trains them."""

import pytest

APART = "training a separate model"
TOOLS = """
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler
import nbdist

def parts(wrap=lambda it: it, **sampling):
    torch.manual_seed(0)
    data, net = torch.randn(8, 2), torch.nn.Linear(2, 1)
    loader = DataLoader(data, 2, sampler=DistributedSampler(data, **sampling))
    return loader, wrap(net), torch.optim.SGD(net.parameters(), 0.1)

def learn(net, optimizer, x):
    net(x).sum().backward(); optimizer.step(); optimizer.zero_grad(set_to_none=False)

@torch.no_grad()
def mix(net):
    for weight in net.parameters():
        dist.all_reduce(weight, dist.ReduceOp.AVG)

def train_as_ultralytics_does(loader, net, optimizer):
    batches = iter(loader)
    first = next(batches)
    dist.barrier()
    for x in [first, *batches]:
        learn(net, optimizer, x)
        print("stepped", file=__import__("sys").stderr)
    dist.broadcast_object_list([False], 0)
"""
LOOP = "for x in loader:\n    learn(net, optimizer, x)\n"
PLAIN = "loader, net, optimizer = parts()\n"
WRAPPED = "loader, net, optimizer = parts(DistributedDataParallel)\n"
RIGHT = {
    "ddp": WRAPPED + LOOP,
    "accumulation": WRAPPED
    + "first, second = loader\nwith net.no_sync(): net(first).sum().backward()\n"
    + "learn(net, optimizer, second)",
    "closure": WRAPPED + "for x in loader: optimizer.step(lambda: net(x).sum().backward())",
    "local steps in ddp": f"{WRAPPED}with net.no_sync(): learn(net, optimizer, next(iter(loader)))",
    "gradients by hand": f"{PLAIN}for x in loader:\n"
    "    net(x).sum().backward(); dist.reduce(net.weight.grad, 0); optimizer.step()",
    "local sgd": f"{PLAIN}{LOOP}mix(net)",
    "torch's averager": f"{PLAIN}averager = PeriodicModelAverager(2)\n{LOOP}"
    "    averager.average_parameters(net.parameters())",
    "together": f"{PLAIN}list(loader)\n"
    "for x in nbdist.together(DataLoader(loader.dataset), net, optimizer):\n"
    "    learn(net, optimizer, x)",
    "all the data": f"loader, net, optimizer = parts(num_replicas=1, rank=0)\n{LOOP}",
    "divided evaluation": f"{PLAIN}with torch.no_grad(): list(loader)\n"
    "learn(net, optimizer, loader.dataset)",
}


@pytest.fixture(scope="module")
def ranks(local):
    local.on_ranks(TOOLS)
    yield local
    local.on_ranks("loader = net = optimizer = averager = None")


def test_the_note_comes_once_at_the_first_step(ranks):
    first, *rest = ranks.on_ranks("train_as_ultralytics_does(*parts())").lines
    assert first.startswith("[ranks 0-1]") and APART in first and "--solo" in first
    assert "stepped" in rest[0] and APART not in "".join(rest)
    assert APART in ranks.on_ranks(PLAIN + LOOP).text
    assert ranks.on_ranks(PLAIN + LOOP, "--solo").text == ""


@pytest.mark.parametrize("program", RIGHT)
def test_a_correct_program_gets_no_note(ranks, program):
    assert APART not in ranks.on_ranks(RIGHT[program]).text


def test_a_stop_that_a_library_turns_into_an_exit_gives_no_advice_on_exiting(local):
    cell = local.begin(
        "%%distributed\nimport sys, time\n"
        "try: print('asleep'); time.sleep(600)\nexcept KeyboardInterrupt: sys.exit(1)"
    )
    cell.wait_for_text(r"ranks 0-1\] asleep")
    cell.stop().settle()
    assert cell.error == "KeyboardInterrupt" and cell.lines == ["[ranks 0-1] asleep"]
