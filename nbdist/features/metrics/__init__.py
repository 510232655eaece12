"""`nbdist.log`, and its live plot."""
