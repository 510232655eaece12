"""`%dist_bench`."""
