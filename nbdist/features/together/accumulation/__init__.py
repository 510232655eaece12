"""One PC's numbers: the batches of each step are dealt, and their gradients summed."""
