"""The ways to get a cell stuck or wrong, each with the right result. Run on every transport."""

import re

from tests.support.workers import SUM

MODEL = """
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(200, 200))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
def step(before_backward=lambda: None, before_step=lambda: None):
    optimizer.zero_grad()
    loss = model(torch.randn(4, 200) + rank).square().mean()
    before_backward(); loss.backward(); before_step(); optimizer.step()
def weights_agree():
    mine = model.module.weight.detach()
    first = mine.clone(); dist.broadcast(first, 0)
    return torch.allclose(mine, first, rtol=0, atol=1e-7)  # Unlike builds round differently.
"""
NAP = "time.sleep(600)"
STUCK = {
    "loop": "while True: pass",
    "sleep": NAP,
    "await": "await asyncio.sleep(600)",
    "child": "subprocess.run([sys.executable, '-c', 'import time; time.sleep(600)'])",
    "process": "import multiprocessing as mp\n"
    "child = mp.get_context('spawn').Process(target=time.sleep, args=[600])\n"
    "child.start(); child.join()",
    "collective": f"{NAP} if rank else dist.all_reduce(torch.ones(1))",
    "recv": f"{NAP} if rank else dist.recv(torch.ones(1), 1)",
    "new group": f"{NAP} if rank else dist.barrier(dist.new_group([0, 1]))",
    "backward": f"step(lambda: rank and {NAP})",
}
MISMATCHES = {
    "shape": (
        "dist.all_reduce(torch.ones(100))",
        "dist.all_reduce(torch.ones(200))",
        "[100]",
        "[200]",
    ),
    "dtype": ("dist.all_reduce(x)", "dist.all_reduce(x.long())", "float32", "int64"),
    "reduction": ("dist.all_reduce(x)", "dist.all_reduce(x, dist.ReduceOp.MAX)", "SUM", "MAX"),
    "operation": ("dist.all_reduce(x)", "dist.broadcast(x, 0)", "all_reduce", "broadcast"),
    "send size": (
        "dist.send(torch.ones(200), 1)",
        "dist.recv(torch.ones(100), 0)",
        "[200]",
        "[100]",
    ),
    "send dtype": ("dist.send(x, 1)", "dist.recv(x.long(), 0)", "float32", "int64"),
}


def prepare(notebook):
    notebook.on_ranks(f"import asyncio, os, subprocess, sys, time\nx = torch.ones(4)\n{MODEL}")


def assert_healthy(notebook):
    """Variables are kept, small and large sums are right, and the model trains on."""
    large = "large = torch.full((300_000,), rank + 1.0); dist.all_reduce(large)"
    cell = notebook.on_ranks(f"{SUM}\n{large}\nstep()\nprint(large.unique(), weights_agree())")
    assert cell.lines == ["[ranks 0-1] 3", "[ranks 0-1] tensor([3.]) True"], cell.text


def check_stop(notebook, case):
    cell = notebook.begin(f"%%distributed\nprint('in')\n{STUCK[case]}")
    cell.wait_for_text(r"\[ranks 0-1\] in")
    if "rank" in STUCK[case]:
        cell.wait_for_text(r"rank 0: waiting for rank 1 in \w+ \(cell")

    cell.stop()

    assert cell.error == "KeyboardInterrupt"
    assert "stopped" in cell.settle()
    assert_healthy(notebook)


def check_raising_rank(notebook):
    text = notebook.fail("%%distributed\nif rank == 1: 1 / 0\ndist.all_reduce(torch.ones(1) * 100)")

    assert re.match(r"RemoteError: rank 1 \(.+\) raised ZeroDivisionError", text)
    assert re.fullmatch(r"\[rank 0\] all_reduce .* rank 1 .*", text.splitlines()[-1])
    assert_healthy(notebook)


def check_mismatch(notebook, case):
    first, second, *sides = MISMATCHES[case]

    text = notebook.fail(f"%%distributed\nif rank == 0: {first}\nif rank == 1: {second}")

    for rank, side in enumerate(sides):
        assert re.search(
            rf"rank {rank} .*{re.escape(side)}.* cell [0-9]+, line {rank + 1}", text
        ), text
    assert_healthy(notebook)


def check_death(notebook, dying, status):
    cell = notebook.begin(
        "%%distributed\nif rank == 1: [print('step', n) for n in range(60)]; "
        f"os.write(2, b'last words\\n'); {dying}\n"
        "dist.all_reduce(torch.ones(300_000))"
    ).wait()

    text = cell.traceback
    assert re.findall(r"\[rank 1\] step (.+)", cell.text) == [str(n) for n in range(60)], cell.text
    assert re.match(rf"RemoteError: rank 1 \(.+\) died with exit status {status}", text), text
    assert "last words" in text
    lines = notebook.on_ranks("print('x' in globals())").lines
    assert lines == ["[rank 0] True", "[rank 1] False"], lines
    prepare(notebook)
    assert_healthy(notebook)
