"""The magics. Each parses its line, and calls the `Cluster` method of its name."""
