"""Python values as bytes, with their arrays and tensors."""
