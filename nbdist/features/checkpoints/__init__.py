"""`nbdist.save`: checkpoints that land beside the notebook."""
