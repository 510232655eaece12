"""Naming, listing and copying files, so that they arrive whole or not at all."""
