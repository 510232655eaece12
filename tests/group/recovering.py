"""Plays the notebook's part in a recovery, and trains through random faults."""

import random

from nbdist.cluster.repairs import models_to_repair
from tests.group.mishaps import FAULTS

IMPORT = "from tests.group.mishaps import *\n"


def attempt(ranks, code, on=None):
    """Run a cell, then recover as the notebook would. Returns the endings and the recoveries."""
    endings = ranks.attempt(code, on)
    uses = {rank: end.report.models for rank, end in enumerate(endings)}
    failed = any(end.error or end.report.error for end in endings)
    return endings, ranks.everywhere("recover", models_to_repair(uses, failed))


def assert_trains_right(ranks, story=""):
    """For three steps, because DDP reorders its buckets in the second."""
    errors = ranks.run("result = max(trial.gradient_error(number) for number in range(3))")
    assert max(errors) < 1e-4, story


def train_through_faults(ranks, style, seed, faults=FAULTS):
    """Each fault strikes once, on random ranks at random instants. Returns how many cells failed.

    Where torch cannot reset FSDP2, the model must refuse to train, and is rebuilt as advised.
    """
    dice, failures = random.Random(f"{style} {seed}"), 0
    build = f"trial = Trial({style!r}, device); model = trial.model\n"
    ranks.run(IMPORT + build)
    for fault in dice.sample(faults, len(faults)):
        if dice.random() < 0.4:  # A model's first steps are unlike the others.
            ranks.run(build)
        victims = dice.sample(range(ranks.size), dice.randint(1, ranks.size))
        step = dice.randrange(3)
        plans = [(fault, step if at in victims else -1, dice.random()) for at in range(ranks.size)]
        endings, recoveries = attempt(ranks, f"trial.train_into(*{plans}[rank])")
        failures += any(end.error for end in endings)
        ranks.run("free_the_card()")
        story = f"{style}, seed {seed}: {plans}\n" + "\n".join(end.traceback for end in endings)
        if problems := [problem for at in recoveries for problem in at["problems"]]:
            assert all("cannot reset it" in problem for problem in problems), story
            assert all("mid-step" in end.message for end in ranks.attempt("trial.step(0)")), story
            ranks.run(f"weights = model.state_dict()\n{build}model.load_state_dict(weights)")
        if any(at["checksums"] != recoveries[0]["checksums"] for at in recoveries):
            ranks.run("from nbdist.group.models.training_state import broadcast_state")
            ranks.run("broadcast_state(model, 0)")
        assert_trains_right(ranks, story)
    return failures
