"""`%dist_map`. The ranks share out the items among themselves, and write results to their disks."""
