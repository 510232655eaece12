"""`%dist_output`: showing a cell's output again, even after the notebook has restarted."""
