"""`%dist_resync`."""
