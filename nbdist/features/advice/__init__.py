"""Which magic to try after a cell has failed."""
