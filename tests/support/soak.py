"""Random faults in DDP training on four hosts, each followed by a check that nothing was lost."""

import os
import random
import re
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import psutil

from tests.support.namespaces import network
from tests.support.notebook import Notebook
from tests.support.workers import Worker, joined

RANKS = 4
INIT = f"%dist_init --remote {RANKS} --backend "
_HANG_SECONDS = 120

_SETUP = """
import os, time
token = globals().get('token', os.urandom(8).hex())
begun = globals().get('begun', [])
layers = torch.nn.Linear(100, 400), torch.nn.BatchNorm1d(400), torch.nn.Linear(400, 100)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers), bucket_cap_mb=0.1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
if 'half' in globals(): dist.destroy_process_group(half)  # Or torch keeps it for ever.
halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]
half = halves[rank // 2]
def mark():
    print('fault at', time.time())
def step(fault=None, at=None):
    optimizer.zero_grad()
    if at == 'forward': fault()
    loss = model(torch.randn(8, 100)).square().mean()
    if at == 'backward': fault()
    loss.backward()
    if at == 'step': fault()
    optimizer.step()
def boom():
    mark(); raise ValueError('planted')
def train(until=None):
    step(); print('training')
    enough = torch.zeros(1)
    while not enough:
        step()
        enough.fill_(bool(until) and os.path.exists(until)); dist.all_reduce(enough)
print(token, os.getpid())
"""
_USABLE = """
x = torch.full((50_000,), rank + 1.0); dist.all_reduce(x)
print(rank, x.unique(), time.time())  # Two ranks can read one time, and equal lines are merged.
"""
_CHECK = """
step()
small = torch.tensor([rank]); dist.all_reduce(small, group=half)
weights = [None] * world_size
dist.all_gather_object(weights, [p.double().sum().item() for p in model.parameters()])
assert small.item() == (1, 5)[rank // 2], small
assert all(each == weights[0] for each in weights), weights
assert len(begun) == len(set(begun)), 'a cell ran twice'
print(token, os.getpid())
"""
_TRAINS_AS_ONE = """
globals().pop('half', None)  # It ended with the cluster's former size.
step()
weights = [None] * world_size
dist.all_gather_object(weights, [p.double().sum().item() for p in model.parameters()])
assert all(each == weights[0] for each in weights), weights
print(world_size)
"""
# What the victim does after a few good steps, and what the others do meanwhile.
_MISTAKES = {
    "raise in forward": ("step(boom, 'forward')", "step()"),
    "raise before backward": ("step(boom, 'backward')", "step()"),
    "raise before step": ("step(boom, 'step')", "step()"),
    "finish early": ("mark()", "step()"),
    "shape": ("mark(); dist.all_reduce(torch.ones(200))", "dist.all_reduce(torch.ones(100))"),
    "reduction": ("mark(); dist.all_reduce(x, dist.ReduceOp.MAX)", "dist.all_reduce(x)"),
    "operation": ("mark(); dist.broadcast(x, 0)", "step()"),
    "send": (
        "mark(); dist.send(x, rank ^ 1)",
        "rank ^ 1 == {victim} and dist.recv(x[:9], rank ^ 1)",
    ),
    "deadlock": ("mark(); dist.recv(x, rank ^ 1)", "dist.barrier()"),
    "unmatched async": ("mark(); dist.all_reduce(x, async_op=True)", "pass"),
    "subgroup": ("boom()", "dist.all_reduce(x, group=half)"),
}
# How often each kind comes up. Those that restart a process take seconds.
WEIGHTS = dict.fromkeys(_MISTAKES, 5) | {
    "not selected": 5,
    "stop": 15,
    "timeout": 5,
    "partition": 4,
    "partition and stop": 3,
    "laptop away": 3,
    "notebook restart": 2,
    "rank killed": 3,
    "worker killed": 2,
    "worker killed behind a firewall": 1,
    "firewall": 3,
    "removal and join": 2,
    "new address": 3,
    "slow link": 3,
}


@dataclass
class Findings:
    counts: dict = field(default_factory=lambda: defaultdict(int))
    recoveries: dict = field(default_factory=lambda: defaultdict(list))  # Seconds, by kind.
    footprints: list = field(
        default_factory=list
    )  # After each fault: {process: (MiB, threads, fds)}


class Soak:
    def __init__(self, notebook, hosts, workers, stack, backend, seed):
        self.findings = Findings()
        self._notebook, self._hosts, self._workers, self._stack = notebook, [*hosts], workers, stack
        self._init = INIT + backend
        self.dice = random.Random(seed)
        self._number = 0
        self._identities = {}
        self._set_up()

    def inject(self, kind):
        self._number += 1
        self.findings.counts[kind] += 1
        if kind in _MISTAKES:
            fault_time = self._mistake(kind)
        else:
            fault_time = getattr(self, f"_{kind.replace(' ', '_')}")()
        sums = re.findall(r"(tensor\(.*\)) (\S+)", self._run(_USABLE).text)
        assert [total for total, _ in sums] == ["tensor([10.])"] * RANKS, (kind, sums)
        if fault_time:
            self.findings.recoveries[kind].append(max(float(at) for _, at in sums) - fault_time)
        if self._diverged:
            self._notebook.run("%dist_resync model optimizer")
        assert _identities(self._run(_CHECK)) == self._identities, f"variables lost after {kind}"
        self.findings.footprints.append(self._footprint())

    def _run(self, code):
        return self._notebook.run(f"%%distributed\n{code}", _HANG_SECONDS)

    def _begin(self, code, flags=""):
        self._diverged = False
        return self._notebook.begin(f"%%distributed {flags}\nbegun.append({self._number})\n{code}")

    def _end(self, cell, error):
        assert cell.wait(_HANG_SECONDS).error == error, f"{cell.text}\n{cell.traceback}"
        self._diverged = "now differ" in cell.settle()

    def _set_up(self, replaced=None):
        before, self._identities = self._identities, _identities(self._run(_SETUP))
        assert all(self._identities[rank] == before[rank] for rank in before if rank != replaced)
        self._run(_USABLE)
        self._diverged = False

    def _training(self, until=None):
        cell = self._begin(f"train({until!r})")
        cell.wait_for_text(r"\[ranks 0-3\] training", _HANG_SECONDS)
        time.sleep(self.dice.uniform(0, 0.1))  # So that the fault lands anywhere in a step.
        return cell

    def _let_finish(self):
        (self._workers[0].folder / f"end{self._number}").touch()

    def _mistake(self, kind):
        victim = self.dice.randrange(RANKS)
        wrong, right = (code.format(victim=victim) for code in _MISTAKES[kind])
        good_steps = f"for _ in range({self.dice.randrange(3)}): step()"
        cell = self._begin(f"{good_steps}\nif rank == {victim}: {wrong}\nelse: {right}")
        self._end(cell, "RemoteError")
        return float(re.search(r"fault at (\S+)", cell.text)[1])

    def _not_selected(self):
        ranks, now = self.dice.sample(range(RANKS), RANKS - 1), time.time()
        self._end(self._begin("step()", f"--ranks {ranks}"), "RemoteError")
        return now

    def _stop(self):
        cell, now = self._training(), time.time()
        self._end(cell.stop(), "KeyboardInterrupt")
        return now

    def _timeout(self):
        limit, now = self.dice.uniform(0.05, 0.3), time.time()
        self._end(self._begin("train()", f"--timeout {limit}"), "RemoteError")
        return now + limit

    @contextmanager
    def _cut(self, host, other, seconds):
        host.cut(other)
        time.sleep(self.dice.uniform(*seconds))
        yield
        host.heal()

    def _partition(self):
        cell = self._training(f"end{self._number}")
        with self._cut(*self.dice.sample(self._hosts[1:], 2), (0.2, 2)):
            self._let_finish()
        self._end(cell, None)

    def _partition_and_stop(self):
        cell = self._training()
        with self._cut(*self.dice.sample(self._hosts[1:], 2), (0.1, 0.5)):
            self._end(cell.stop(), "KeyboardInterrupt")
        return time.time()  # No group is usable before the network is.

    def _laptop_away(self):
        cell = self._training(f"end{self._number}")
        with self._cut(self._hosts[0], None, (0.5, 7)):
            self._let_finish()
        self._end(cell, None)

    def _notebook_restart(self):
        self._training(f"end{self._number}")
        self._notebook.restart()
        assert "kept" in self._notebook.run(self._init, _HANG_SECONDS).text
        self._let_finish()
        self._notebook.run("%dist_wait", _HANG_SECONDS)

    def _rank_killed(self):
        victim, cell = self.dice.randrange(1, RANKS), self._training()
        os.kill(self._identities[victim][1], 9)
        now = time.time()
        self._end(cell, "RemoteError")
        self._set_up(victim)
        return now

    def _worker_killed_behind_a_firewall(self):
        self._worker_killed(sends_resets=False)

    def _worker_killed(self, sends_resets=True):
        victim, cell = self.dice.randrange(1, RANKS), self._training()
        folder, host = self._workers[victim].folder, self._hosts[1 + victim]
        if not sends_resets:
            host.send_no_resets()
        self._workers[victim].kill()
        self._end(cell, "RemoteError")
        host.heal()
        worker = self._stack.enter_context(Worker(folder, self._hosts[0].address, host=host))
        self._workers[victim] = worker
        worker.wait_for_text(f"Running rank {victim}")
        self._set_up(victim)

    def _firewall(self):
        """A PC drops incoming connections in silence, while the group gets over a mistake."""
        host = self.dice.choice(self._hosts[1:])
        host.block_incoming()
        self._mistake(self.dice.choice(list(_MISTAKES)))
        assert self._run(_USABLE).text.count("tensor([10.])") == RANKS
        host.heal()

    def _new_address(self):
        cell = self._training(f"end{self._number}")
        self.dice.choice(self._hosts).change_address()
        self._let_finish()
        self._end(cell, None)

    def _slow_link(self):
        host = self.dice.choice(self._hosts)
        cell = self._training(f"end{self._number}")
        host.shape(self.dice.choice([1, 5, 20]))
        self._let_finish()
        self._end(cell, None)
        host.shape(None)

    def _removal_and_join(self):
        """The worker waits for the next `%dist_init`, and comes back as the last rank."""
        victim = self.dice.randrange(1, RANKS)
        self._notebook.run(f"%dist_remove {victim}", _HANG_SECONDS)
        assert self._run(_TRAINS_AS_ONE).text.endswith(f"] {RANKS - 1}")
        self._notebook.run(self._init, _HANG_SECONDS)
        self._notebook.run("%dist_resync model optimizer step", _HANG_SECONDS)
        assert self._run(_TRAINS_AS_ONE).text.endswith(f"] {RANKS}")
        self._workers.append(self._workers.pop(victim))
        self._hosts.append(self._hosts.pop(1 + victim))
        staying = [self._identities[rank] for rank in range(RANKS) if rank != victim]
        self._identities = dict(enumerate(staying))
        self._set_up()

    def _footprint(self):
        """Of the processes that are never killed, since only they can show a leak."""
        pids = {"rank 0": self._identities[0][1], "its worker": self._workers[0].process.pid}
        processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        (processes["its agent"],) = self._workers[0].agents
        processes["notebook"] = psutil.Process(self._notebook.process.pid)
        return {
            name: (each.memory_info().rss / 2**20, each.num_threads(), each.num_fds())
            for name, each in processes.items()
        }


def _identities(cell):
    found = re.findall(r"\[rank ([0-9])\] ([0-9a-f]{16}) ([0-9]+)", cell.text)
    assert len(found) == RANKS, cell.text
    return {int(rank): (token, int(pid)) for rank, token, pid in found}


@contextmanager
def soaking(folder, backend, seed):
    with network(1 + RANKS) as hosts, ExitStack() as stack:
        notebook = stack.enter_context(Notebook(folder / "laptop", host=hosts[0]))
        options = [{"host": host} for host in hosts[1:]]
        *workers, started = stack.enter_context(joined(notebook, INIT + backend, folder, *options))
        assert started.error is None, started.traceback
        yield Soak(notebook, hosts, workers, stack, backend, seed)
