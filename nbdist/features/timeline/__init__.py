"""What a cell's collectives did: `--show`, `%dist_timeline` and the explorer's pictures."""
