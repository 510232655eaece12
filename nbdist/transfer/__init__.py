"""Moving bulk data between two processes, over the link or over the group."""
