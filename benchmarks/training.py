"""Whether two PCs are faster than one: on hosts in namespaces, with slow links and held steps.

A contender's speed is the time that one PC needs to reach its validation loss, over its own time.
One PC's loss is measured at three budgets, each with its whole schedule, and is interpolated in
the logarithm of the budget. Its time per batch is the best of a few short runs, because noise
there would flatter every contender.
"""

import ast
import functools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.figures import at_least, at_most
from tests.support.workers import lan

_TASKS = ("transformer", "convolutional")
_SEEDS = range(3)
_BATCHES = 4000
_BUDGETS = (0.6, 0.85, 1.1)  # Of one PC, as shares of those batches.
_HOLD = 0.02
_DDP_SLOWDOWN = 20  # The link is shaped so that a step's gradients take this many steps' time.
_LOCKSTEP = ("DDP", "DDP, float16", "DDP, PowerSGD", "DDP, --compress")
_TIMED_STEPS = 23


class Lab:
    def __init__(self, notebook) -> None:
        self.notebook = notebook
        root = str(Path(__file__).parents[1])
        notebook.on_ranks(
            f"import sys; sys.path.append({root!r})\n"
            "from benchmarks.training_tasks import *\n_ = passages()"
        )
        for task in _TASKS:  # A first step imports much of torch.
            self.ask(f"together({task!r}, 0, 30, 0)", 3)

    def ask(self, expression: str, ranks: int = 2) -> list:
        """Its value on each of the first so many ranks."""
        code = f"print('found', rank, repr({expression}))"
        text = self.notebook.run(f"%%distributed --ranks 0-{ranks - 1}\n{code}", 900).text
        found = sorted(re.findall(r"found (\d) (.*)", text))
        return [ast.literal_eval(value) for _, value in found]

    def shape(self, megabits: float | None) -> None:
        for host in self.notebook.hosts[1:]:
            host.shape(megabits)

    def slow_the_link(self, task: str, hold: float = _HOLD) -> float:
        count, _ = self.ask(f"sum(it.numel() for it in TASKS[{task!r}][0]().parameters())")
        megabits = round(32e-6 * count / (_DDP_SLOWDOWN * hold), 1)
        self.shape(megabits)
        return megabits

    @functools.cache  # noqa: B019
    def lone_losses(self, task: str) -> list[list[float]]:
        """By budget, then by seed. Each rank runs one seed."""
        budgets = [round(share * _BATCHES) for share in _BUDGETS]
        by_seed = self.ask(f"[alone({task!r}, rank, it) for it in {budgets}]", len(_SEEDS))
        losses = [list(it) for it in zip(*by_seed, strict=True)]
        curve = ", ".join(f"{fmean(it):.3f} at {n}" for n, it in zip(budgets, losses, strict=True))
        print(f"  {task}, one PC's loss by batches: {curve}", flush=True)
        return losses

    @functools.cache  # noqa: B019
    def lone_pace(self, task: str, hold: float) -> float:
        runs = [self.ask(f"together({task!r}, 0, 100, {hold})", 1)[0] for _ in range(5)]
        pace = min(run["seconds"] for run in runs) / 100
        print(f"  {task}, one PC's step: {pace * 1000:.2f} ms", flush=True)
        return pace

    def speed(
        self, task: str, seeds: Sequence[int], loss: float, seconds: float, hold: float = _HOLD
    ) -> float:
        curve = [fmean(it[seed] for seed in seeds) for it in self.lone_losses(task)]
        first = 0 if loss > curve[1] else 1
        share = (curve[first] - loss) / (curve[first] - curve[first + 1])
        low, high = map(math.log, _BUDGETS[first : first + 2])
        batches = math.exp(low + share * (high - low)) * _BATCHES
        return batches * self.lone_pace(task, hold) / seconds

    @functools.cache  # noqa: B019
    def in_lockstep(self, kind: str, task: str, seed: int) -> dict[str, float]:
        """On a free link: the loss does not depend on the link."""
        self.shape(None)
        return self.ask(f"in_lockstep({kind!r}, {task!r}, {seed}, {_BATCHES // 2}, 0)")[0]


def _together(
    lab: Lab, what: str, slowness: Sequence[int], target: float, hold: float = _HOLD
) -> None:
    for task in _TASKS:
        lab.lone_losses(task)
        megabits, holds = lab.slow_the_link(task, hold), [hold * it for it in slowness]
        runs = [
            lab.ask(f"together({task!r}, {seed}, {_BATCHES}, {holds}[rank])", len(holds))[0]
            for seed in _SEEDS
        ]
        loss, seconds = (fmean(run[name] for run in runs) for name in ("loss", "seconds"))
        each = (
            lab.speed(task, [at], it["loss"], it["seconds"], hold) for at, it in enumerate(runs)
        )
        print(
            f"  {what}, {task}, {megabits} Mbit/s: loss {loss:.3f} in {seconds:.2f} s, "
            f"{at_least(target, lab.speed(task, _SEEDS, loss, seconds, hold))} "
            f"(seeds: {', '.join(f'{it:.2f}' for it in each)})",
            flush=True,
        )


def _compress(lab: Lab) -> None:
    for task in _TASKS:
        plain, packed = (
            [lab.in_lockstep(kind, task, seed) for seed in _SEEDS]
            for kind in ("DDP", "DDP, --compress")
        )
        sent, loss = (
            fmean(it[name] for it in packed) / fmean(it[name] for it in plain)
            for name in ("bytes", "loss")
        )
        print(
            f"  --compress, {task}: bytes on the wire {at_most(round(1 / 6, 3), sent)}; "
            f"loss {loss:.4f} of DDP's, off by {at_most(1, 100 * abs(loss - 1), '%')}",
            flush=True,
        )


def _contenders(lab: Lab) -> None:
    """One seed. DDP's time is estimated from 20 steps on the slow link."""
    steps = _BATCHES // 2
    for task in _TASKS:
        for kind in (*_LOCKSTEP, "post-local SGD"):
            is_estimate = kind in _LOCKSTEP
            exact = kind.removesuffix(", float16")  # That rounding is far below the noise.
            loss = lab.in_lockstep(exact, task, 0)["loss"] if is_estimate else None
            lab.slow_the_link(task)
            count = _TIMED_STEPS if is_estimate else steps
            run = lab.ask(f"in_lockstep({kind!r}, {task!r}, 0, {count}, {_HOLD})")[0]
            loss = loss or run["loss"]
            speed = lab.speed(task, [0], loss, run["seconds"] * steps)
            print(
                f"  {kind}, {task}: loss {loss:.3f}, a step takes {run['seconds'] * 1000:.0f} ms, "
                f"{speed:.2f}x one PC{' (estimated)' * is_estimate}",
                flush=True,
            )


def _size(lab: Lab) -> None:
    lab.shape(200)
    batches = 80
    for millions in (2, 20):
        hold = millions * 0.01
        run = lab.ask(f"at_size({millions}, {batches}, {hold})")[0]
        print(
            f"  {millions}M parameters, 200 Mbit/s: {run['seconds']:.2f} s, which is "
            f"{run['seconds'] / (batches * hold / 2):.2f}x its steps; "
            f"{run['bytes'] / (millions * 4e6):.1f} copies of the weights in extra memory",
            flush=True,
        )


CASES = {
    "equal": lambda lab: _together(lab, "Two equal PCs", (1, 1), 1.5),
    "slower": lambda lab: _together(lab, "A partner 3 times slower", (1, 3), 1.1),
    "slowest": lambda lab: _together(lab, "A partner 10 times slower", (1, 10), 1),
    # Two cores cannot always compute three steps within the usual hold.
    "three": lambda lab: _together(lab, "Three PCs", (1, 1, 1), 1.9, 2 * _HOLD),
    "size": _size,
    "contenders": _contenders,
    "compress": _compress,
}


def measure(folder: Path, cases: Sequence[str]) -> None:
    with lan(folder, init="%dist_init --remote 3 --device cpu", pcs=3) as notebook:
        lab = Lab(notebook)
        for case in cases:
            CASES[case](lab)
