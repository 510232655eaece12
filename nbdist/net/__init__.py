"""Encrypted connections, ordered delivery over them, and pairing."""
