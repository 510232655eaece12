"""Moving tensors between the ranks."""
