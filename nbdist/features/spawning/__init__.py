"""Letting spawned processes, such as loader workers, use what cells define."""
