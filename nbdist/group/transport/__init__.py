"""The encrypted mesh between the ranks, and tensors as host memory that it can carry."""
