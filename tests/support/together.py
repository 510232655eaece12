"""A small training run for `nbdist.together`, as the cells that a user would write."""

import ast

from tests.support.waiting import START_SECONDS

SETUP = """
import os, time, zlib, nbdist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
inputs = torch.randn(240, 8)
data = TensorDataset(inputs, inputs[:, :2] * 2, torch.arange(240))
torch.manual_seed(rank)
loader = DataLoader(data, batch_size=4, shuffle=True)
model = nn.Sequential(nn.Linear(8, 400), {norm}, nn.Linear(400, 2)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.002, momentum=0.5)
seen = []

def loss_on(x, y):
    return (model(x.to(device)) - y.to(device)).square().mean()

def train(x, y, index):
    optimizer.zero_grad()
    loss_on(x, y).backward()
    optimizer.step()
    seen.extend(index.tolist())

def fingerprint():
    return zlib.crc32(repr([it.tolist() for it in model.state_dict().values()]).encode())
"""
LOOP = "for batch in nbdist.together(loader, model, optimizer):\n    train(*batch)\n"


def prepare(notebook, flags="", norm="nn.BatchNorm1d(400)"):
    # The first optimizer imports much of torch.
    notebook.run(f"%%distributed {flags}\n{SETUP.format(norm=norm)}", START_SECONDS)
    return notebook


def on_each(notebook, expression, ranks=(0, 1)):
    texts = [notebook.on_ranks(f"print({expression})", f"--ranks {rank}").text for rank in ranks]
    return [ast.literal_eval(text.partition("] ")[2]) for text in texts]


def assert_equal_and_trained(notebook, ranks=(0, 1)):
    assert len(set(on_each(notebook, "fingerprint()", ranks))) == 1
    (loss,) = on_each(notebook, "model.eval() and loss_on(*data[:][:2]).item()", ranks[:1])
    assert loss < 1, loss  # It starts near 4.
    notebook.on_ranks("_ = model.train()", f"--ranks {ranks[0]}")


def assert_each_item_once(notebook, passes=1):
    first, second = on_each(notebook, "seen")
    assert sorted(first + second) == sorted([*range(240)] * passes)
