"""A folder for each feature, with its messages and an `install(host)` for each process."""
