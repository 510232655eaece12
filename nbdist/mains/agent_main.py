"""The agent that a worker starts for one notebook. Every release's worker calls this `main`."""

from nbdist.agent.supervised import SupervisedAgent, SupervisorPipes
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.mains.agent_features import run_with_features


def main() -> None:
    pipes = SupervisorPipes()
    launch = pipes.read()
    outbox = Outbox.of_worker(launch.notebook_key.encode(), launch.port, launch.notebook)
    for file, ticket in outbox.waiting_for_others().items():
        pipes.say(f"{ticket.name} waits for another notebook, and stays as {file}.")
    run_with_features(SupervisedAgent(launch, pipes), outbox)
