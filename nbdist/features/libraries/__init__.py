"""Saying where a training library would go wrong without a word."""
