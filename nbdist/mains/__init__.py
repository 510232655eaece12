"""What each process that nbdist starts is put together from."""
