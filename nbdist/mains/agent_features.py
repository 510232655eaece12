"""The features of an agent, whether a worker's or the notebook's own."""

from nbdist.agent.agent import Agent
from nbdist.features.checkpoints import on_agent as checkpoints
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.features.files import on_agent as files
from nbdist.features.install import on_agent as packages
from nbdist.features.map import on_agent as maps
from nbdist.features.replay import on_agent as replay
from nbdist.features.share import on_agent as share


def run_with_features(agent: Agent, outbox: Outbox) -> None:
    files.install(agent.host)
    packages.install(agent.host)
    share.install(agent.host)
    checkpoints.install(agent.host, outbox)
    maps.install(agent.host)
    replay.install(agent.host)
    agent.run()
