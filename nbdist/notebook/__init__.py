"""The magics, and the way a cluster looks in a notebook."""
