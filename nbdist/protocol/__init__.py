"""What the notebook, the agents and the ranks say to each other. Data only."""
