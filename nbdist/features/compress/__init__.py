"""`%dist_init --compress`."""
