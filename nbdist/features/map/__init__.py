"""`%dist_map`."""
