"""`nbdist doctor`: why this machine cannot run ranks or reach the notebook, and what mends it."""
