"""Copies that write, delete and hear of each other in any order."""

import itertools
import random

import pytest

from nbdist.features.share.rule import Version, advanced, is_laptops_own, name_aside, rule_on

PATHS = "a.pt", "b.pt", "tools.py"


class Model:
    """A copy without a disk. Like a real one, it tells another only of what changed since."""

    def __init__(self, name):
        self.name, self.held, self.log, self.heard = name, {}, [], {}

    def put(self, version):
        self.held[version.path] = version
        self.log.append(version.path)

    def write(self, path, content, modified=0):
        clock = advanced(self.held.get(path), self.name, 0)
        self.put(Version(path, clock, content, modified=modified))

    def files(self):
        return {path: it.digest for path, it in self.held.items() if it.digest is not None}

    def hear(self, other):
        news, self.heard[other] = other.log[self.heard.get(other, 0) :], len(other.log)
        for path in dict.fromkeys(news):
            mine = self.held.get(path)
            if not (ruling := rule_on(mine, other.held[path])):
                continue
            changes = ruling.version.digest != (mine and mine.digest)
            if self.name == "L" and is_laptops_own(path) and changes:
                continue
            if ruling.keep_both:
                names = (name_aside(mine, attempt) for attempt in itertools.count())
                free = next(it for it in names if self.files().get(it) in (None, mine.digest))
                self.write(free, mine.digest)
            self.put(ruling.version)
        return bool(news)


def play(seed):
    """Returns the copies once they are quiet, and what was written and not knowingly replaced."""
    chance = random.Random(seed)
    copies = [Model(name) for name in "Lxyz"[: chance.randint(2, 4)]]
    written, replaced = set(), set()
    for step in range(chance.randint(1, 60)):
        one, other = chance.sample(copies, 2)
        path = chance.choice([*PATHS, *one.files()])
        before, deed = one.files().get(path), chance.random()
        if deed < 0.5:
            one.hear(other)
        elif deed < 0.85:
            # Sometimes the same as another's. The machines' clocks disagree.
            content = other.files().get(path) if deed < 0.55 else None
            content = content or bytes([step, 0, 0])
            written.add(content)
            replaced.add(before)
            one.write(path, content, modified=chance.randrange(5))
        elif before:
            replaced.add(before)
            one.write(path, None, modified=chance.randrange(2))
    for _ in range(20):
        if not any([one.hear(other) for one, other in itertools.permutations(copies, 2)]):  # noqa: C419
            return copies, written - replaced
    raise AssertionError(f"Seed {seed} never comes to rest.")


def test_no_version_is_lost_and_all_copies_end_alike():
    for seed in range(500):
        (laptop, *workers), precious = play(seed)

        assert all(it.files() == workers[0].files() for it in workers), seed
        assert precious <= set(workers[0].files().values()), seed
        data = {path: it for path, it in workers[0].files().items() if not is_laptops_own(path)}
        assert data == {p: it for p, it in laptop.files().items() if not is_laptops_own(p)}, seed


@pytest.fixture
def pair():
    laptop, worker = Model("L"), Model("x")
    for path in PATHS:
        laptop.write(path, b"first")
    worker.hear(laptop)
    return laptop, worker


def settle(laptop, worker):
    while laptop.hear(worker) | worker.hear(laptop):
        pass


def test_a_deletion_is_carried_only_to_a_copy_that_has_not_changed(pair):
    laptop, worker = pair
    laptop.write("a.pt", None)
    laptop.write("b.pt", None)
    worker.write("b.pt", b"later")

    settle(laptop, worker)

    assert laptop.files() == worker.files() == {"b.pt": b"later", "tools.py": b"first"}


def test_the_laptops_module_keeps_its_name_though_a_ranks_is_later(pair):
    laptop, worker = pair
    laptop.write("tools.py", b"mine", modified=1)
    worker.write("tools.py", b"\0\0\0", modified=2)

    settle(laptop, worker)

    assert worker.files() == laptop.files() | {"tools.conflict-000000.py": b"\0\0\0"}
    assert laptop.files()["tools.py"] == b"mine"


@pytest.mark.parametrize(
    "path", ["a.PY", "a.pyd", "n.ipynb", ".env", ".metadata/", ".metadata/x", ".git/.metadata"]
)
def test_code_and_settings_are_the_laptops_own(path):
    assert is_laptops_own(path)


@pytest.mark.parametrize("path", ["step/.metadata", ".metadata", "rng_state.pth", "step/"])
def test_checkpoints_are_not(path):
    assert not is_laptops_own(path)
