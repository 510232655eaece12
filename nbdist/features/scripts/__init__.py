"""`%dist_run`."""
