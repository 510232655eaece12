"""Measurements of nbdist beside its peers: `python run.py bench`."""
