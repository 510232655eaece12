"""What a batch changes in its trainer reaches all ranks as on one PC, or is named."""

import linecache
import pickle
import re
from collections import Counter, defaultdict, deque
from types import SimpleNamespace

import numpy
import pytest
import torch

from nbdist.features.together.accumulation import attributes

CELL = """
class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.x = {start}
        self.register_buffer("count", torch.zeros(()))

    def step(self, n):
        self.inner(n)

    def inner(self, n):
        global total
        {code}

    @property
    def twice(self):
        return 2 * self.x

    def log(self):
        print(self.x); self.x = {start}

total, seen = 0, []
"""


def new_rank(start, code):
    """The owner, and the variables of a notebook's cell."""
    source = CELL.format(start=start, code=code.replace("\n", "\n        "))
    linecache.cache["<cell>"] = len(source), None, source.splitlines(True), "<cell>"
    variables = {"__name__": "__main__", "torch": torch, "numpy": numpy, "deque": deque}
    variables |= {"defaultdict": defaultdict, "Counter": Counter, "Meter": SimpleNamespace}
    exec(compile(source, "<cell>", "exec"), variables)
    return variables["Owner"](), variables


def state(owner, variables):
    values = [owner.x, vars(owner).get("y"), owner.count, variables["total"], variables["seen"]]
    return re.sub(" at 0x\\w+", "", repr(values))


def dealt(start, code):
    """Two steps of four batches on two ranks. Returns each one's state."""
    ranks = [new_rank(start, code) for _ in range(2)]
    watches = [attributes.AttributeWatch(owner, ["step"], ["log"]) for owner, _ in ranks]
    for step in ((3, 1, 4, 1), (5, 9, 2, 6)):
        recorded = []
        for at, batch in enumerate(step):
            with watches[at // 2].recording() as changes:
                ranks[at // 2][0].step(batch)
            recorded.append(pickle.dumps(changes))
        for watch in watches:
            for changes in recorded:
                watch.replay(pickle.loads(changes))
    return [state(*it) for it in ranks]


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(attributes, "say", (lines := set()).add)
    return lines


@pytest.mark.parametrize(
    ("start", "code"),
    [
        ("0", "self.x += n"),
        ("0.0", "self.x = self.x - torch.tensor(n)"),
        ("torch.zeros(2)", "self.x[n % 2] += n; self.count += 1"),
        ("numpy.zeros((2, 2))", "self.x[n % 2, 1] += 1"),
        ("None", "self.x = {'last': n}"),
        ("0", "self.y = n if n != 6 else None"),
        ("{}", "self.x[n > 4] = n if n in (3, 5) else None"),
        ("defaultdict(lambda: 0.5)", "self.x[n % 2] += n"),
        ("defaultdict(lambda: torch.ones(2))", "self.x[n % 3][n % 2] += n"),
        ("defaultdict(lambda: [0])", "self.x[n % 2].append(n)"),
        ("[Meter(total=1), Meter(total=0)]", "self.x[n % 2].total += n"),
        ("([], {'sum': 0})", "self.x[0].append(n); self.x[1]['sum'] += n"),
        ("1", "self.x = n"),
        ("6", "self.x = n"),
        ("{}", "self.x[n % 2] = n"),
        ("[]", "self.x.append(n); seen.extend([n, n]); total += n"),
        ("Counter()", "self.x[n % 3] += 1"),
        ("{}", "self.x[n % 3] = self.x.get(n % 3, 0) + n"),
        ("{}", "self.x.setdefault(n % 2, []).append(n)"),
        ("{'a': defaultdict(list)}", "self.x['a'][n % 2].append(n)"),
        ("{}", "if n not in self.x:\n    self.x[n] = 0\nself.x[n] += 1"),
        ("0", "if not hasattr(self, 'y'):\n    self.y = 0\nself.y += n"),
        ("Meter(total=0, items=[])", "self.x.total += n; self.x.items.append(n)"),
        ("0.5", "return self.x * n"),
        ("defaultdict(dict)", "self.x['a'][n] = n"),
        ("0", "self.y = getattr(self, 'y', 0) + n"),
        ("0", "if getattr(self, 'y', None) is None:\n    self.y = 0\nself.y += n"),
        ("defaultdict(lambda: Meter(total=0))", "self.x['loss'].total += n"),
        ("0", "if not hasattr(self, 'y'):\n    self.y = 1\nelse:\n    self.y += 1"),
        ("{'training': [], 'log': []}", "self.x['training'].append(n); self.x['log'] += [n]"),
        ("Meter(task=0, on=True)", "self.x.task = n; torch.ones(1).sum(0, vars(self)['x'].on)"),
        ("{'loss': Meter(total=0)}", "self.x['loss'].total += n"),
    ],
)
def test_sums_lists_and_last_values_are_one_pcs(said, start, code):
    owner, variables = new_rank(start, code)
    for batch in (3, 1, 4, 1, 5, 9, 2, 6):
        owner.step(batch)
    assert dealt(start, code) == 2 * [state(owner, variables)] and not said


@pytest.mark.parametrize(
    ("start", "code", "words"),
    [
        ("0", "self.x = max(self.x, n)", "only its own"),
        ("1.0", "self.x *= 0.9", "only its own"),
        ("0", "self.x += n\nif n == 4:\n    self.x = 0", "only its own"),
        ("defaultdict(lambda: [0, 0])", "self.x[n % 2][0] += n", "only its own"),
        ("[Meter(total=0)]", "for it in self.x:\n    it.total += n", "only its own"),
        ("[torch.zeros(())]", "self.x[0] += n", "only its own"),
        ("{}", "self.x.setdefault('loss', Meter(total=0)).total += n", "only its own"),
        ("None", "self.x = n if n != 1 else None", "assigns None again"),
        ("[0, 0]", "self.x[n % 2] += n", "only its own"),
        ("deque(maxlen=2)", "self.x.append(n)", "only its own"),
        ("Meter(total=0)", "vars(self.x).update(total=n)", "only its own"),
        ("torch.zeros(())", "self.x.lerp_(torch.tensor(1.0), 0.1)", "only its own"),
        ("None", "if self.x is None:\n    self.x = n\nreturn n / self.x", "only its own"),
        ("0", "self.y = max(getattr(self, 'y', 0), n)", "only its own"),
        ("1", "self.x = self.twice + n", "only its own"),
        ("{}", "if n not in self.x:\n    self.x[n] = 1\nself.x[n] += 1", "only its own"),
        ("{'loss': Meter(total=0)}", "vars(self.x['loss']).update(total=n)", "only its own"),
        ("0", "self.x += 1\nreturn min(1, self.x / 100)", "both change and read"),
        ("[]", "self.x.append(n)\nreturn sum(self.x)", "both change and read"),
    ],
)
def test_any_other_change_is_named(said, start, code, words):
    dealt(start, code)
    (line,) = said
    assert f"`self.{'y' if 'self.y' in code else 'x'}`" in line and words in line


def test_a_new_key_may_hold_a_default_that_cannot_be_pickled(said):
    owner, _ = new_rank("defaultdict(lambda: defaultdict(lambda: 0))", "self.x['a'][n] += 1")
    watch = attributes.AttributeWatch(owner, ["step"], ())
    with watch.recording() as changes:
        owner.step(3)
    watch.replay(pickle.loads(pickle.dumps(changes)))
    owner.step(4)
    assert owner.x == {"a": {3: 1, 4: 1}} and not said


@pytest.mark.parametrize(
    "test",
    ["self.is_world_process_zero()", "self.state.is_local_process_zero", "self.x.is_global_zero"],
)
def test_a_batch_that_asks_for_the_first_rank_is_named(said, test):
    owner, _ = new_rank("0", f"return {test}")
    attributes.AttributeWatch(owner, ["step"], ()).name_tests_of_rank()
    (line,) = said
    assert test.split(".")[-1].strip("()") in line
