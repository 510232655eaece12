"""`%dist_push` and `%dist_pull`."""
