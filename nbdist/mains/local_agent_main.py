"""The agent that a notebook starts for its own machine. It needs no pairing."""

import os
import sys
import tempfile

import msgspec

from nbdist.agent.agent import Agent
from nbdist.agent.offer import Offer, assign_gpus
from nbdist.features.checkpoints.outbox import Outbox
from nbdist.mains.agent_features import run_with_features
from nbdist.net.keys import KeyPair
from nbdist.protocol.launch import LocalAgentLaunch


def main() -> None:
    launch = msgspec.json.decode(sys.stdin.buffer.read(), type=LocalAgentLaunch)
    tempfile.tempdir = os.fsdecode(launch.scratch)
    offer = Offer(assign_gpus(launch.procs, launch.gpus, launch.device), launch.device, 0)
    keys = KeyPair.from_secret(launch.secret)
    notebook = launch.address, launch.port, launch.notebook_key
    run_with_features(Agent(offer, *notebook, keys, lambda news: None), Outbox.of_local_agent())
