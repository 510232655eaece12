"""The process of `nbdist worker`: it finds notebooks, and runs an agent for each."""
