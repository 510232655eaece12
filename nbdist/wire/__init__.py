"""How the notebook, the agents and the ranks talk to each other."""
